"""The README and the docs: their Python runs, their commands are ones that the programs take, and their links lead."""

import argparse
import re
import runpy
import shlex
import sys

import pytest

from ut.support.backends import ON_GPU
from ut.support.needs_torchrec import require_torchrec
from ut.support.paths import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks_of(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.compiles
@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page, "python")], ids=lambda page: page.name)
def test_a_page_runs_from_top_to_bottom(page, tmp_path, monkeypatch):
    """A block that names CUDA runs only on a GPU."""
    code = "\n".join(block for block in blocks_of(page, "python") if ON_GPU or "cuda()" not in block)
    if "torchrec" in code:
        require_torchrec()
    monkeypatch.chdir(tmp_path)
    assert code
    exec(compile(code, page.name, "exec"), {"__name__": "snippet"})


def commands():
    """The words after `-m` of each command that runs one of the project's modules."""
    text = "\n".join(page.read_text() for page in PAGES)
    found = re.findall(r"(?:python|torchrun [^\n`]*?) -m ((?:hstu_ops|bench|examples|ut)\b[^\n`#]*)", text)
    return sorted({command.strip() for command in found} - {"examples.serving"})  # which has no options


class Parsed(Exception):
    pass


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
@pytest.mark.parametrize("command", commands())
def test_a_command_is_accepted(command, monkeypatch):
    """Most take minutes and a GPU, so this stops each one once it has read its options."""
    module, *options = shlex.split(command)
    if module.startswith("examples"):
        require_torchrec()
    if module == "bench.tune":
        pytest.importorskip("triton")
    parse = argparse.ArgumentParser.parse_known_args

    def parse_and_stop(*args, **kwargs):
        raise Parsed(parse(*args, **kwargs)[1])

    monkeypatch.setattr(argparse.ArgumentParser, "parse_known_args", parse_and_stop)
    monkeypatch.setattr(sys, "argv", [module, *options])
    with pytest.raises(Parsed) as stop:
        runpy.run_module(module, run_name="__main__")
    assert stop.value.args == ([],)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_make_targets_exist(page):
    text = page.read_text()
    for name, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings], anchor
    for goal in re.findall(r"(?:^|`)make (\w+)", text, re.MULTILINE):
        assert f"\n{goal}:" in (ROOT / "Makefile").read_text(), goal
