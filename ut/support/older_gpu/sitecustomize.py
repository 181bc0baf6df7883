"""Makes this process's H100 pose as an older card: Triton emits that card's PTX, and only ptxas targets sm_90.

Python imports this file at start-up in every process that has its folder on PYTHONPATH. It imports neither torch nor
Triton, since some tests check who does, and patches each of their modules as it is loaded.
"""

import os
import re
import sys
from importlib.machinery import PathFinder

CARD_VARIABLE, LOG_VARIABLE = "HSTU_OPS_TEST_AS_GPU", "HSTU_OPS_TEST_AS_GPU_LOG"
SHARED_BYTES = {"sm_80": 166_912, "sm_89": 101_376}
REAL_CAPABILITY = 90


def _capability():
    return int(os.environ[CARD_VARIABLE].removeprefix("sm_"))


def _report_the_cards_capability(cuda):
    """Triton's driver, Inductor and the package all ask this function."""
    capability = divmod(_capability(), 10)
    cuda.get_device_capability = lambda device=None: capability


def _report_the_cards_shared_memory(driver):
    initialise, limit = driver.CudaUtils.__init__, {"max_shared_mem": SHARED_BYTES[os.environ[CARD_VARIABLE]]}

    def initialise_with_the_limit(self):
        initialise(self)
        properties = self.get_device_properties
        self.get_device_properties = lambda device: properties(device) | limit

    driver.CudaUtils.__init__ = initialise_with_the_limit


def _assemble_for_the_real_gpu(compiler):
    backend, posed = compiler.CUDABackend, _capability()
    assemble, key = backend.make_cubin, backend.hash

    def make_cubin(self, ptx, metadata, options, capability):
        return assemble(self, ptx, metadata, options, REAL_CAPABILITY if capability == posed else capability)

    backend.make_cubin = make_cubin
    # A child that drops PYTHONPATH still shares the cache folder, and must not share its entries.
    backend.hash = lambda self: f"{key(self)}-assembled-for-{REAL_CAPABILITY}"


def _log_each_loaded_kernel(compiler):
    """On loading and not on compiling, so that kernels from the disk cache count too."""
    load, log = compiler.CompiledKernel._init_handles, os.environ[LOG_VARIABLE]

    def load_and_log(self):
        is_new = self.module is None
        load(self)
        if is_new:
            target = re.search(r"^\.target (\w+)", self.asm["ptx"], re.MULTILINE)[1]
            with open(log, "a") as file:
                file.write(f"{sys.modules['triton'].__version__} {target} {self.hash}\n")

    compiler.CompiledKernel._init_handles = load_and_log


_PATCHES = {
    "torch.cuda": _report_the_cards_capability,
    "triton.backends.nvidia.driver": _report_the_cards_shared_memory,
    "triton.backends.nvidia.compiler": _assemble_for_the_real_gpu,
    "triton.compiler.compiler": _log_each_loaded_kernel,
}


class _PatchOnImport:
    def find_spec(self, name, path, target=None):
        if name not in _PATCHES:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_patch(module):
                execute(module)
                _PATCHES[name](module)

            spec.loader.exec_module = execute_and_patch
        return spec


def install():
    for name in _PATCHES.keys() & sys.modules.keys():
        _PATCHES[name](sys.modules[name])
    sys.meta_path.insert(0, _PatchOnImport())


if __name__ == "sitecustomize" and CARD_VARIABLE in os.environ:
    install()
