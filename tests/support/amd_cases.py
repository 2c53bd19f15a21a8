"""What test_amd_code.py runs in the emulator, in a process without Triton's interpreter."""

from dataclasses import replace

from amd_counts import attention_work, checks_for
from batchgen_kernels.attention import Mask
from batchgen_kernels.delta_rule import DeltaShape
from batchgen_kernels.emulator import Emulator, without_barriers
from batchgen_kernels.layers import HeadLayout
from batchgen_kernels.matmul import MatmulShape

# (fed, context) of each slot: decoding, an idle slot, verification, and a prompt chunk.
REQUESTS = [(1, 1), (0, 7), (1, 70), (5, 100), (36, 50)]
# (fed, kept) of each slot: a prompt across tiles, rejected drafts, and a log that is folded.
DELTA_STEPS = (((3, 3), (34, 34)), ((9, 6), (1, 1)), ((8, 8), (0, 0)))
ROUTED = {"has_bias": True, "experts": 3, "choices": 2}
# The edges cut tiles, and the loop over inputs ends in a partial round.
MATMULS = (
    MatmulShape(40, 160, "mxfp4", **ROUTED),
    MatmulShape(40, 160, **ROUTED, split=True),
    MatmulShape(40, 288, "fp8", (1, 288), split=True),
    MatmulShape(96, 128, "fp8", (32, 64), **ROUTED),
    MatmulShape(128, 128, "fp8", (64, 64)),
)


def check_attention(target, fp8_cache):
    # A chip this small gives the prompt chunk prefill tiles, and a real one splits the context.
    for units, requests in ((0, REQUESTS), (None, [(1, 530), (3, 9)])):
        replace(checks_for(target, units), fp8_cache=fp8_cache).attention(4, 1, 128, requests)


def check_current_layers(checks):
    """Those of Gemma 4, Qwen3.5 and block drafters."""
    checks.delta_rule(DeltaShape(1, 1, 32, 64, 4), DELTA_STEPS)
    checks.gates_and_sandwiches(2, 72, 2, 32)
    checks.head_layout(2, 2, 1, 64, 16, HeadLayout(gated=True))
    checks.head_layout(2, 2, 1, 32, 32, HeadLayout(values_are_keys=True, norms_values=True))
    replace(checks, page_spacing=2).attention(2, 1, 32, [(5, 70)], window=40, mask=Mask.BLOCK)


def check_long_contexts(checks):
    """A prefix that is read once, in splits, and what a sparse pass needs."""
    requests = [(1, 290), (3, 260), (1, 20), (1, 257), (2, 300)]
    checks.attention(2, 1, 32, requests, prefixes=[((0, 1, 3, 4), 16)], scored=True)
    checks.chosen_pages(3, 1, layers=1)
    checks.sparse_attention(2, 2, 32)


def check_every_kernel(target):
    """Returns the names of the kernels that ran. A mismatch is an AssertionError."""
    checks = checks_for(target)
    with Emulator(target, backwards=True) as emulator:
        for fp8_cache in (False, True):
            check_attention(target, fp8_cache)
            replace(checks, fp8_cache=fp8_cache).layers(3, 72, 200, 4, 2, 32)
        checks.attention(2, 1, 64, [(1, 70), (20, 60)], window=40, softcap=5.0, has_sinks=True)
        check_current_layers(checks)
        check_long_contexts(checks)
        for shape in MATMULS:
            checks.matmul(shape, 5)
            checks.around_matmul(shape, 8 if shape.format == "mxfp4" else 2)
        checks.sampling(14, 700)
        checks.draft_sampling(3, 700, 300)
        checks.logprobs(3, 700)
        checks.logits_processors(2, 700, 40)
        checks.step(4, 2)
    return set(emulator.launches)


def count_attention(target):
    """Each case's work for 64 keys, and the kernels compiled. It also checks the results."""
    with Emulator(target) as emulator:
        work = {
            (fed, fp8, far): attention_work(emulator, fed, fp8, far)
            for fed in (1, 5)
            for fp8 in (False, True)
            for far in (False, True)
        }
    return work, emulator.compiled


def run_without_barriers(check, *arguments):
    with Emulator("gfx942", edit=without_barriers):
        getattr(checks_for("gfx942", 0), check)(*arguments)
