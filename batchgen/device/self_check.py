"""The start-up check of the kernels against their twins, at the shapes that a job will use."""

from batchgen.engine.capacity import Capacity
from batchgen.errors import Failure
from batchgen.model.paged import PagedModel
from batchgen_kernels.checks import Checks


def check_kernels(model: PagedModel, capacity: Capacity) -> None:
    checks = Checks(model.kernels, model.device, model.dtype)
    try:
        for heads, kv_heads, head_dim, window, softcap, _ in dict.fromkeys(model.cache.shapes):
            # A prompt chunk, verification past the window, and decoding, over several key blocks.
            # Without the chunk, the contexts are split.
            requests = [(140, 270), (5, 200 + min(window, 8192)), (1, 600)]
            requests += [(0, 0)] * (capacity.slots - len(requests))
            for some in (requests, [*requests[1:], (0, 0)]):
                checks.attention(heads, kv_heads, head_dim, some[: capacity.slots], window, softcap)
        checks.layers(20, model.decoder.widths[-1], 1000, heads, kv_heads, head_dim)
        checks.sampling(rows=200, vocab=model.vocab)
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
