"""`--as-gpu`: runs an older card's code on an H100, in this process and all that it starts."""

import os
import tempfile
from collections import Counter
from pathlib import Path

from ut.support.older_gpu.sitecustomize import CARD_VARIABLE, LOG_VARIABLE, SHARED_BYTES, install

OPTION = {"choices": list(SHARED_BYTES), "help": "on an H100, run the PTX of this card, within its shared memory"}


def posed_card():
    return os.environ.get(CARD_VARIABLE)


def pose_as(card):
    """Call it before anything has asked what the GPU is."""
    cache = Path(os.environ.get("TRITON_CACHE_DIR") or Path.home() / ".triton" / "cache", f"as_{card}").resolve()
    descriptor, log = tempfile.mkstemp(prefix=f"as_{card}_", suffix=".log")
    os.close(descriptor)
    os.environ |= {
        CARD_VARIABLE: card,
        LOG_VARIABLE: log,
        "TRITON_CACHE_DIR": str(cache),
        "TORCHINDUCTOR_CACHE_DIR": str(cache / "inductor"),  # it keeps cubins too
        "PYTHONPATH": os.pathsep.join(filter(None, [str(Path(__file__).parent), os.environ.get("PYTHONPATH")])),
    }
    install()


def verdict():
    """Whether the run loaded kernels, and only from the posed card's PTX; and a line that says what it loaded."""
    card, log = posed_card(), Path(os.environ[LOG_VARIABLE])
    counts = Counter(tuple(line.split()[:2]) for line in set(log.read_text().splitlines()))
    log.unlink()
    loaded = ", ".join(f"{count} from {target} PTX on Triton {release}" for (release, target), count in counts.items())
    if {target for _, target in counts} == {card}:
        return True, f"--as-gpu {card}: kernels loaded: {loaded}"
    return False, f"--as-gpu {card} FAILED: it must load kernels from {card} PTX alone, and loaded {loaded or 'none'}"
