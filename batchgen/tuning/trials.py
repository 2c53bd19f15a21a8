"""The workloads on which a model's kernels are tuned and checked at start-up, at its own shapes."""

from collections.abc import Iterator
from functools import partial

import torch

from batchgen.engine.capacity import Capacity
from batchgen.errors import Failure
from batchgen.model.paged import PagedModel
from batchgen.tuning.search import Launch, Trial
from batchgen_kernels.checks import Checks
from batchgen_kernels.matmul_configs import tuning_tokens
from batchgen_kernels.sampling import SamplingTable

MEAN_CONTEXT, PROMPT, MOST_REQUESTS = 1024, 2048, 1024
MOST_KV_BYTES = 2**31
SAMPLER_ROWS = 64  # logit rows on which a candidate is checked


def list_trials(model: PagedModel, capacity: Capacity) -> Iterator[Trial]:
    """The kernels to tune, with those that take most of a step's time first."""
    checks = Checks(model.kernels, model.device, model.dtype, model.cache.is_fp8)
    dtype = str(model.dtype).removeprefix("torch.")
    requests, prefills = min(capacity.slots, MOST_REQUESTS), []
    for shape in dict.fromkeys(model.cache.shapes):
        sizes = (shape.heads, shape.kv_heads, shape.head_dim)
        features = (shape.window, shape.softcap, shape.has_sinks)
        name = "{}/{} heads of {}, ".format(*sizes) + dtype + ", FP8 KV" * model.cache.is_fp8
        name += f", window {shape.window}" * bool(shape.window)
        check = partial(checks.attention_paths, *sizes, *features)

        token_bytes = next(c.spec.token_bytes for c in model.cache.layers if c.shape == shape)
        count = min(requests, MOST_KV_BYTES // (token_bytes * MEAN_CONTEXT))
        # Contexts vary, and one request in four has four drafts.
        contexts = torch.linspace(0.5 * MEAN_CONTEXT, 1.5 * MEAN_CONTEXT, count).int().tolist()
        batch = [(1 if i % 4 else 5, context) for i, context in enumerate(contexts)]
        build = partial(checks.attention_launcher, *sizes, batch, *features)
        yield Trial(f"decode attention, {name}, {count} requests", "decode", build, check)

        prompt = min(PROMPT, capacity.step_tokens)
        batch = [(prompt, prompt)] * min(capacity.step_tokens // prompt, 4)
        build = partial(checks.attention_launcher, *sizes, batch, *features)
        title = f"prefill attention, {name}, {len(batch)} prompts of {prompt}"
        prefills.append(Trial(title, "prefill", build, check))

    matmuls = [
        (abs(tokens - requests), shape, tokens)
        for shape in model.matmuls
        if not shape.is_library
        for tokens in tuning_tokens(shape, capacity.step_tokens)
    ]
    trials = [
        Trial(
            f"matmul, {shape}, {dtype}, {tokens} tokens",
            "matmul",
            partial(checks.matmul_launcher, shape, tokens),
            partial(checks.matmul, shape, tokens),
        )
        for _, shape, tokens in sorted(matmuls, key=lambda matmul: matmul[0])
    ]
    # Each matmul has up to three token counts. The third nearest a full batch are tuned first.
    yield from (*trials[: len(trials) // 3], *prefills)
    yield Trial(
        f"sampler, vocabulary {model.vocab}, {dtype}, {requests} rows",
        "sampler",
        partial(_sampler_launcher, model, requests),
        partial(checks.sampling, SAMPLER_ROWS, model.vocab),
    )
    yield from trials[len(trials) // 3 :]


def _sampler_launcher(model: PagedModel, rows: int) -> Launch:
    """A third of the logit rows are unrestricted, a third use top-p, and a third top-k too."""
    device, width = model.device, model.embedding.num_embeddings
    logits = torch.empty((rows, width), dtype=model.dtype, device=device).normal_(0, 2)
    # A model puts most of its probability on a few tokens.
    logits[:, :: max(width // 8, 1)] += 14
    slots = torch.arange(rows, device=device)
    table = SamplingTable(
        key=slots,
        temperature=torch.full((rows,), 0.7, device=device),
        top_k=20 * (slots % 3 == 2).int(),
        top_p=torch.where(slots % 3 > 0, 0.9, 1.0),
        min_p=torch.zeros(rows, device=device),
    )
    return partial(model.kernels.sample, logits[:, : model.vocab], slots, slots, table)


def check_kernels(model: PagedModel, capacity: Capacity, with_processors: bool = True) -> None:
    """Compare the job's kernels with their references. The logits processors' are optional."""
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
        if with_processors:
            checks.logits_processors(rows=8, vocab=model.vocab, width=600)
        if capacity.drafts:
            checks.draft_sampling(200, model.vocab)
        checks.step(capacity.slots, capacity.drafts)
    except AssertionError as error:
        raise Failure(
            f"A {model.kernels.name} kernel differs from its reference on this device: {error}\n"
            "Please report this. Meanwhile, --kernels torch is slow but needs no Triton."
        ) from error
