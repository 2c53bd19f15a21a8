"""The start-up check of the kernels against their twins, at the shapes that a job will use."""

from batchgen.engine.capacity import Capacity
from batchgen.errors import Failure
from batchgen.model.paged import PagedModel
from batchgen_kernels.checks import Checks


def check_kernels(model: PagedModel, capacity: Capacity, shaped: bool = True) -> None:
    """A fault in the kernels for penalties and masks only stops a job that is `shaped` by them."""
    checks = Checks(model.kernels, model.device, model.dtype, model.cache.is_fp8)
    try:
        for shape in dict.fromkeys(model.cache.shapes):
            heads, kv_heads, head_dim, window, softcap, _, has_sinks = shape
            # A prompt chunk, verification past the window, and decoding, over several key blocks.
            # Without the chunk, the contexts are split.
            requests = [(140, 270), (5, 200 + min(window, 8192)), (1, 600)]
            requests += [(0, 0)] * (capacity.slots - len(requests))
            for some in (requests, [*requests[1:], (0, 0)]):
                checks.attention(*shape[:3], some[: capacity.slots], window, softcap, 0, has_sinks)
        checks.layers(20, model.decoder.widths[-1], 1000, heads, kv_heads, head_dim)
        for groups, stacked in model.weights.kinds:
            # A row's tile depends on the number of tokens. Fewer outputs keep the twin quick.
            for tokens in (5, 150, 1100):
                checks.products(tokens, 256, 512, 4 if groups > 1 else groups, 6 * stacked)
        checks.sampling(rows=200, vocab=model.vocab)
        if shaped:
            checks.shaping(rows=8, vocab=model.vocab, width=600)
        checks.acceptance(slots=64, most=capacity.drafts + 1)
        if capacity.drafts:
            checks.lookup(slots=16, width=1500, count=capacity.drafts)
            checks.ngram_table(slots=6, length=60, count=capacity.drafts)
    except AssertionError as error:
        raise Failure(
            f"A {model.kernels.name} kernel differs from its twin on this device: {error}\n"
            "Please report this. Meanwhile, --kernels torch is slow but needs no Triton."
        ) from error
