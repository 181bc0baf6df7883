"""A built wheel holds everything, and runs the main job outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from ut.support.paths import ROOT


def files_of(package):
    return {path.relative_to(package) for path in package.rglob("*.*") if "__pycache__" not in path.parts}


def test_the_wheel_runs_the_main_job(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "hstu_ops", source / "hstu_ops")
    for name in ("pyproject.toml", "setup.py", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--no-compile", "--quiet"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", site, source], check=True)
    installed = files_of(site / "hstu_ops")
    assert installed == files_of(ROOT / "hstu_ops") and Path("py.typed") in installed

    code = "from hstu_ops import __main__ as demo; print(demo.__file__); demo.main('--batch 4 --max-len 200'.split())"
    environment = os.environ | {"PYTHONPATH": str(site)}
    lines = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, env=environment, text=True).splitlines()
    assert Path(lines[0]).is_relative_to(site) and lines[-1] == "OK"
