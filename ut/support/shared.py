"""Work that one of xdist's workers does for all."""

import os

from filelock import FileLock


def folder_filled_once(tmp_path_factory, name, fill):
    """A folder of this run, after `fill(folder)`. If that raises, the next to ask tries again in the same folder."""
    own = tmp_path_factory.getbasetemp()
    folder = (own.parent if "PYTEST_XDIST_WORKER" in os.environ else own) / name
    folder.mkdir(exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / "filled").exists():
            fill(folder)
            (folder / "filled").touch()
    return folder
