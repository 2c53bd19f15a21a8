"""The start-up check of the kernels against their twins, at the shapes that a job will use."""

from batchgen.config import Capacity
from batchgen.errors import Failure
from batchgen.model.paged import PagedModel
from batchgen_kernels.checks import Checks


def check_kernels(model: PagedModel, capacity: Capacity) -> None:
    checks = Checks(model.kernels, model.device, model.dtype)
    try:
        for heads, kv_heads, head_dim, window, softcap in dict.fromkeys(model.layers):
            # A prompt chunk, verification past the window, and decoding, over several key blocks.
            requests = [(140, 270), (5, 200 + min(window, 8192)), (1, 150)]
            requests += [(0, 0)] * (capacity.slots - len(requests))
            checks.attention(heads, kv_heads, head_dim, requests[: capacity.slots], window, softcap)
        checks.sampling(rows=200, vocab=model.vocab)
        checks.acceptance(slots=64, most=capacity.drafts + 1)
        if capacity.drafts:
            checks.lookup(slots=16, width=1500, count=capacity.drafts)
    except AssertionError as error:
        raise Failure(
            f"A {model.kernels.name} kernel differs from its twin on this device: {error}\n"
            "Please report this. Meanwhile, --kernels torch is slow but needs no Triton."
        ) from error
