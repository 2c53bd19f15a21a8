"""The start-up check of the kernels against their twins, at the shapes that a job will use."""

from batchgen.engine.capacity import Capacity
from batchgen.errors import Failure
from batchgen.model.paged import PagedModel
from batchgen_kernels.checks import Checks
from batchgen_kernels.matmul_configs import tuning_tokens


def check_kernels(model: PagedModel, capacity: Capacity, shaped: bool = True) -> None:
    """A fault in the kernels for penalties and masks only stops a job that is `shaped` by them."""
    checks = Checks(model.kernels, model.device, model.dtype, model.cache.is_fp8)
    try:
        for shape in dict.fromkeys(model.cache.shapes):
            sizes = (shape.heads, shape.kv_heads, shape.head_dim)
            features = (shape.window, shape.softcap, shape.has_sinks)
            checks.attention_paths(*sizes, *features, slots=capacity.slots)
        checks.layers(20, model.decoder.widths[-1], 1000, *sizes)
        for matmul in (shape for shape in model.matmuls if not shape.is_library):
            # The number of tokens decides the tile.
            for tokens in tuning_tokens(matmul, capacity.step_tokens):
                checks.matmul(matmul, tokens)
                checks.around_matmul(matmul, tokens)
        # Rows of logits are as long as the model's embedding table, of which some may be unused.
        stride = model.embedding.num_embeddings
        checks.sampling(200, model.vocab, stride)
        checks.logprobs(16, model.vocab, stride)
        if shaped:
            checks.shaping(rows=8, vocab=model.vocab, width=600)
        if capacity.drafts:
            checks.draft_sampling(200, model.vocab)
        checks.step(capacity.slots, capacity.drafts)
    except AssertionError as error:
        raise Failure(
            f"A {model.kernels.name} kernel differs from its twin on this device: {error}\n"
            "Please report this. Meanwhile, --kernels torch is slow but needs no Triton."
        ) from error
