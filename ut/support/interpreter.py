"""Sets up Triton's interpreter, and spares it work that changes no result but takes most of its time."""

import dataclasses
import os
from importlib.util import find_spec

# CPython keeps frames in 16 KiB blocks, and maps and unmaps one each time a call crosses the end of the last. The
# interpreter's deep calls do so without end, unless one outsized frame has claimed a block with room for them all.
_OUTSIZED_FRAME_WORDS = 2**16


def use_interpreter():
    """Call before the kernels are imported."""
    if os.environ.setdefault("TRITON_INTERPRET", "1") != "1" or not find_spec("triton"):
        return
    from triton.runtime import interpreter

    # Without `debug`, it computes an overflow check for each integer operation and then discards it.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)

    # It patches all of triton.language again on each call of a helper, though once for each module and launch will do.
    patch_language, launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
    patched_modules = {}

    def patch_language_once(function):
        if function.__module__ not in patched_modules:
            patched_modules[function.__module__] = patch_language(function)
        return patched_modules[function.__module__]

    def launch_afresh(self, *args, **kwargs):
        patched_modules.clear()
        return launch(self, *args, **kwargs)

    launch_afresh.__code__ = launch_afresh.__code__.replace(co_stacksize=_OUTSIZED_FRAME_WORDS)
    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_language_once, launch_afresh
