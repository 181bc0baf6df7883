"""A captured call replays with other offsets, targets and values."""

from ut.support.backends import KERNELS, needs_gpu, on_variants
from ut.support.harness import capture, run
from ut.support.inputs import Case, make_inputs
from ut.support.tolerance import assert_nearly_equal, assert_within_bounds, expect
from ut.support.variants import CAUSAL, WINDOW

pytestmark = needs_gpu


@on_variants([CAUSAL, WINDOW], KERNELS)
def test_replay_with_other_offsets_and_nan_padding(backend, variant):
    mask = {"context": 3, "window": 40} if variant.masks == "window" else {}
    captured = make_inputs(Case(variant, (100, 100, 56), targets=(5, 0, 9), **mask))
    graph, results = capture(lambda: run(backend, captured))

    for lengths, targets in (((50, 70, 0), (1, 20, 0)), ((0, 255, 1), (0, 130, 1))):
        inputs = make_inputs(Case(variant, lengths, targets, padding=(0, 256 - sum(lengths)), seed=1, **mask))
        for name in ("q", "k", "v", "dout", "seq_offsets", "num_targets"):
            captured[name].copy_(inputs[name])
        graph.replay()
        assert_within_bounds(results, expect(inputs), lengths)
        assert_nearly_equal(results["out"], run(backend, inputs)["out"])
