"""Batch sizes, lengths, windows and contexts do not select new kernels. A fresh process counts, and needs no GPU."""

import json
import os
import subprocess
import sys

import pytest

from ut.support.backends import KERNELS, needs_triton
from ut.support.paths import ROOT
from ut.support.shared import folder_filled_once

pytestmark = needs_triton


def count_into(folder):
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, "-m", "ut.support.count_compiles"]
    (folder / "report.json").write_bytes(subprocess.check_output(command, cwd=ROOT, env=environment).splitlines()[-1])


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return json.loads((folder_filled_once(tmp_path_factory, "compiles", count_into) / "report.json").read_bytes())


@pytest.fixture(params=[backend.name for backend in KERNELS])
def compiles(report, request):
    """For each series of calls, how often each kernel was compiled."""
    if request.param not in report:
        pytest.skip("this Triton release lacks that backend")
    return report[request.param]


def test_the_counter_sees_both_passes_compile(compiles):
    assert sum(compiles["first_call"].values()) >= 2 and sum(compiles["another_dtype"].values()) >= 2


def test_windows_and_contexts_take_no_compiles(compiles):
    assert compiles["first_call"] and compiles["windows_and_contexts"] == {}


def test_slices_of_the_offsets_and_targets_take_no_compiles(compiles):
    assert compiles["first_call"] and compiles["sliced_indices"] == {}


def test_a_post_compile_hook_sees_both_passes(compiles):
    """Triton writes a kernel's constants as JSON for it. vLLM sets one."""
    passes = [name for name in compiles["first_call"] if name != "hstu_prologue"]
    assert len(passes) == 2 and set(passes) <= set(compiles["hooked"])


def test_batch_sizes_and_lengths_take_a_handful_of_compiles(compiles):
    counts = compiles["batch_sizes_and_lengths"]
    assert compiles["first_call"] and max(counts.values(), default=0) <= 3, counts  # tile sizes may follow the lengths


def test_lengths_and_table_sizes_take_a_handful_of_compiles(compiles):
    counts = compiles["lengths_and_table_sizes"]
    assert 1 <= max(counts.values()) <= 5, counts
