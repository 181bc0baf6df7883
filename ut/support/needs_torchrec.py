"""torchrec is an extra, so its tests skip without it. In CI they fail instead."""

import importlib
import os

import pytest


def require_torchrec():
    for name in ("fbgemm_gpu", "torchrec"):
        if os.environ.get("CI"):
            importlib.import_module(name)
        else:
            pytest.importorskip(name)
