"""`--as-gpu` has Triton emit the older card's PTX for this GPU, and fails a run that loaded any other."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from hstu_ops import hstu_mha, record_backends
from ut.support import older_gpu
from ut.support.backends import DEVICE, needs_triton
from ut.support.older_gpu.sitecustomize import CARD_VARIABLE, LOG_VARIABLE, SHARED_BYTES
from ut.support.paths import ROOT

# A child of the posing process compiles and loads a kernel. Only the calls into CUDA are stand-ins.
CHILD = """
import json, sys
assert "torch" not in sys.modules and "triton" not in sys.modules
from unittest.mock import MagicMock
import torch, triton, triton.language as tl
from triton.backends.nvidia import driver as nvidia

cuda = MagicMock(get_device_properties=lambda device: {"max_shared_mem": 232448})
cuda.load_binary.return_value = 1, 1, 0, 0, 1024
nvidia.compile_module_from_src = nvidia.compile_module_from_file = lambda *args, **kwargs: cuda
nvidia.library_dirs = list
driver = nvidia.CudaDriver()
driver.get_current_device, driver.get_current_stream, driver.launcher_cls = int, int, MagicMock()
triton.runtime.driver.set_active(driver)

@triton.jit
def fill(x):
    tl.store(x, 1.0)

kernel = fill[(1,)](torch.zeros(1))
limit = driver.utils.get_device_properties(0)["max_shared_mem"]
is_sm_90 = 90 in kernel.asm["cubin"][48:50]  # ELF's flags name the architecture, in a byte that varies with the ABI
print(json.dumps([limit, is_sm_90, triton.knobs.cache.dir]))
"""
PARENT = """
import subprocess, sys
from ut.support import older_gpu
older_gpu.pose_as(sys.argv[1])
subprocess.run([sys.executable, sys.argv[2]], check=True)
print(older_gpu.verdict())
"""


@pytest.mark.slow
@needs_triton
@pytest.mark.skipif(bool(older_gpu.posed_card()), reason="this run poses already")
@pytest.mark.parametrize(
    ("card", "release"), [("sm_80", None), ("sm_89", "3.4.0"), ("sm_89", "3.6.0"), ("sm_80", "3.9.0")]
)
def test_a_child_process_loads_the_cards_ptx_assembled_for_sm_90(card, release, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    if release:
        if "HSTU_OPS_TEST_TRITONS" not in os.environ:
            pytest.skip("HSTU_OPS_TEST_TRITONS is not set")
        environment["PYTHONPATH"] = str(Path(os.environ["HSTU_OPS_TEST_TRITONS"], release).resolve())
    (tmp_path / "child.py").write_text(CHILD)
    command = [sys.executable, "-c", PARENT, card, tmp_path / "child.py"]
    *_, seen, verdict = subprocess.check_output(command, cwd=ROOT, env=environment, text=True).splitlines()
    assert json.loads(seen) == [SHARED_BYTES[card], True, str(tmp_path.resolve() / f"as_{card}")]
    assert verdict.startswith("(True") and f"1 from {card} PTX on Triton {release or ''}" in verdict


@pytest.mark.parametrize(("log", "named"), [("", "none"), ("3.6.0 sm_80 a\n3.6.0 sm_90a b\n", "1 from sm_90a")])
def test_a_run_with_no_kernel_or_with_other_ptx_fails(log, named, tmp_path, monkeypatch):
    (tmp_path / "log").write_text(log)
    monkeypatch.setenv(CARD_VARIABLE, "sm_80")
    monkeypatch.setenv(LOG_VARIABLE, str(tmp_path / "log"))
    is_proved, line = older_gpu.verdict()
    assert not is_proved and named in line


@pytest.mark.skipif(not older_gpu.posed_card(), reason="needs --as-gpu")
def test_the_package_takes_the_gpu_for_the_older_card():
    x, offsets = torch.ones(4, 1, 128, dtype=torch.bfloat16, device=DEVICE), torch.tensor([0, 4], device=DEVICE)
    with record_backends() as served:
        hstu_mha(4, 1.0, x, x, x, offsets)
    assert served == [("forward", "triton")]
    with pytest.raises(ValueError, match="kernel='hopper' cannot run"):
        hstu_mha(4, 1.0, x, x, x, offsets, kernel="hopper")
