"""The workloads on which a model's kernels are tuned and checked at start-up, at its own shapes."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, pairwise
from typing import Any

import torch

from batchgen.engine.capacity import Capacity
from batchgen.errors import Failure
from batchgen.model.attention import LayerShape
from batchgen.model.paged import PagedModel
from batchgen.tuning.search import Launch, Trial
from batchgen_kernels.attention import PAGE_SIZE
from batchgen_kernels.checks import Checks
from batchgen_kernels.delta_rule import DeltaShape
from batchgen_kernels.matmul_configs import tuning_tokens
from batchgen_kernels.sampling import SamplingTable

MEAN_CONTEXT, PROMPT, MOST_REQUESTS = 1024, 2048, 1024
MOST_KV_BYTES = 2**31
# The sizes of the groups in the trial of shared prefixes, repeated to fill a batch.
GROUPS = (16, 8, 8, 4, 4, 4, 4, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1, 1, 1)
SAMPLER_ROWS = 64  # logit rows on which a candidate is checked


def list_trials(
    model: PagedModel, capacity: Capacity, head_shapes: Sequence[LayerShape] = ()
) -> Iterator[Trial]:
    """The kernels to tune, with those that take most of a step's time first."""
    checks = Checks(model.kernels, model.device, model.dtype, model.cache.is_fp8)
    dtype = str(model.dtype).removeprefix("torch.")
    requests = min(capacity.slots, MOST_REQUESTS)
    pairs = [
        _delta_trials(checks, delta, capacity) for delta in dict.fromkeys(model.cache.delta_shapes)
    ]
    for shape in dict.fromkeys([*model.cache.shapes, *head_shapes]):
        pairs.append(_attention_trials(checks, shape, capacity))
    yield from (decode for decode, _ in pairs)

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
    yield from (*trials[: len(trials) // 3], *(prefill for _, prefill in pairs))
    full = (
        shape for shape in dict.fromkeys(model.cache.shapes) if shape.reads_all(capacity.context)
    )
    yield from (_prefix_trial(checks, shape, capacity) for shape in full)
    yield Trial(
        f"sampler, vocabulary {model.vocab}, {dtype}, {requests} rows",
        "sampler",
        partial(_sampler_launcher, model, requests),
        partial(checks.sampling, SAMPLER_ROWS, model.vocab),
    )
    yield from trials[len(trials) // 3 :]


def _attention_trials(checks: Checks, shape: LayerShape, capacity: Capacity) -> tuple[Trial, Trial]:
    """For decoding, and for prompts."""
    sizes, features = (shape.heads, shape.kv_heads, shape.head_dim), _features(shape, capacity)
    name, count = _name(checks, shape, capacity), _count_requests(checks, shape, capacity)
    check = partial(checks.attention_paths, *sizes, **features)

    # Contexts vary, and one request in four has four drafts.
    contexts = torch.linspace(0.5 * MEAN_CONTEXT, 1.5 * MEAN_CONTEXT, count).int().tolist()
    batch = [(1 if i % 4 else 5, context) for i, context in enumerate(contexts)]
    build = partial(checks.attention_launcher, *sizes, batch, **features)
    decode = Trial(f"decode attention, {name}, {count} requests", "decode", build, check)

    prompt = min(PROMPT, capacity.step_tokens)
    batch = [(prompt, prompt)] * min(capacity.step_tokens // prompt, 4)
    build = partial(checks.attention_launcher, *sizes, batch, **features)
    title = f"prefill attention, {name}, {len(batch)} prompts of {prompt}"
    return decode, Trial(title, "prefill", build, check)


def _prefix_trial(checks: Checks, shape: LayerShape, capacity: Capacity) -> Trial:
    """It finds the smallest group for which reading a prefix once pays, if there is any."""
    sizes, features = (shape.heads, shape.kv_heads, shape.head_dim), _features(shape, capacity)
    count = _count_requests(checks, shape, capacity)
    ends = accumulate(GROUPS * count, initial=0)
    groups = [range(start, min(stop, count)) for start, stop in pairwise(ends) if start < count]
    prefixes = [(group, MEAN_CONTEXT // PAGE_SIZE) for group in groups]
    batch = [(1 if i % 4 else 5, MEAN_CONTEXT + 16 + i % 256) for i in range(count)]
    return Trial(
        f"prefix attention, {_name(checks, shape, capacity)}, {count} requests",
        "prefix",
        partial(checks.attention_launcher, *sizes, batch, **features, prefixes=prefixes),
        partial(checks.shared_prefixes, *sizes, **features),
    )


def _name(checks: Checks, shape: LayerShape, capacity: Capacity) -> str:
    name = f"{shape.heads}/{shape.kv_heads} heads of {shape.head_dim}, "
    name += str(checks.dtype).removeprefix("torch.") + ", FP8 KV" * checks.fp8_cache
    name += ", page scores" * _features(shape, capacity)["scored"]
    return name + f", window {shape.window}" * bool(shape.window) + ", blocks" * bool(shape.mask)


def _count_requests(checks: Checks, shape: LayerShape, capacity: Capacity) -> int:
    itemsize = 1 if checks.fp8_cache else checks.dtype.itemsize
    request_bytes = 2 * shape.kv_heads * shape.head_dim * itemsize * MEAN_CONTEXT
    return min(capacity.slots, MOST_REQUESTS, MOST_KV_BYTES // request_bytes)


def _features(shape: LayerShape, capacity: Capacity) -> dict[str, Any]:
    own = {name: getattr(shape, name) for name in ("window", "softcap", "has_sinks", "mask")}
    return own | {"scored": capacity.kept_pages > 0 and shape.reads_all(capacity.context)}


def _delta_trials(checks: Checks, shape: DeltaShape, capacity: Capacity) -> tuple[Trial, Trial]:
    """For decoding with up to three drafts, and for a long prompt beside shorter ones."""
    name = f"delta rule, {shape}, {str(checks.dtype).removeprefix('torch.')}"
    state_bytes = shape.value_heads * shape.key_dim * shape.value_dim * torch.float32.itemsize
    count = min(capacity.slots, MOST_REQUESTS, MOST_KV_BYTES // state_bytes)
    prompt, check = min(PROMPT, capacity.step_tokens), partial(checks.delta_rule, shape)
    decode = partial(checks.delta_launcher, shape, [1 + i % 4 for i in range(count)])
    prefill = partial(checks.delta_launcher, shape, [prompt] + [prompt // 4] * 4)
    return (
        Trial(f"decode {name}, {count} requests", "decode", decode, check),
        Trial(f"prefill {name}, {prompt} tokens", "prefill", prefill, check),
    )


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


def check_kernels(
    model: PagedModel,
    capacity: Capacity,
    with_processors: bool = True,
    head_shapes: Sequence[LayerShape] = (),
) -> None:
    """Compare the job's kernels with their references. The logits processors' are optional."""
    checks = Checks(model.kernels, model.device, model.dtype, model.cache.is_fp8)
    try:
        width = model.config.get_text_config().hidden_size
        for shape in dict.fromkeys([*model.cache.shapes, *head_shapes]):
            sizes = (shape.heads, shape.kv_heads, shape.head_dim)
            features = _features(shape, capacity)
            checks.attention_paths(*sizes, **features, slots=capacity.slots)
            if shape.reads_all(capacity.context):
                checks.shared_prefixes(*sizes, **features, slots=capacity.slots)
            if features["scored"]:
                checks.chosen_pages(*sizes[:2])
                checks.sparse_attention(*sizes, shape.window, shape.softcap, shape.has_sinks)
            checks.layers(20, width, 1000, *sizes)
        for delta in dict.fromkeys(model.cache.delta_shapes):
            checks.delta_rule(delta)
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
