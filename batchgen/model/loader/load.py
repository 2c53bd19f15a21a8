"""Loads a model, gives it a paged cache, and compares its logits with transformers' own."""

import logging
from contextlib import ExitStack
from copy import deepcopy

import torch
from safetensors import SafetensorError
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.utils import logging as transformers_logging

from batchgen.distributed.group import SINGLE_RANK, Ranks
from batchgen.errors import Refusal
from batchgen.model.attention import ATTENTION_NAME, Batch
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.families import EXPERT_TYPES, FUSED_ONLY
from batchgen.model.linear import Projection
from batchgen.model.loader.check import check_weights
from batchgen.model.loader.edition_one import reads_every_file
from batchgen.model.loader.formats import stored_format
from batchgen.model.loader.matrices import MatrixReader
from batchgen.model.loader.skeleton import build_skeleton
from batchgen.model.loader.streaming import fill
from batchgen.model.loader.tensors import RandomTensors, StoredTensors, Tensors
from batchgen.model.paged import PagedModel
from batchgen.model.support import check_config, freeze_rotary, trying_out, unsupported
from batchgen_kernels import Kernels
from batchgen_kernels.attention import PAGE_SIZE

log = logging.getLogger(__name__)


# The load-time comparison with transformers feeds two requests over three steps.
COMPARED_CHUNKS = ((18, 7), (1, 12), (5, 5))
COMPARED_TOKENS = 24
COMPARED_PAGES = ((3, 1), (2, 4))

# The error allowed, as a share of the logits' spread. Rounding alone stays well below it.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
# For models in which rounding can pick another expert, or another FP8 number for an activation.
ROUGH_TOLERANCE = 0.5
# A deep model can amplify rounding beyond both. It is allowed this many times its own noise.
NOISE_FACTOR = 2
# Unrelated logits differ by 1.41, so no model is allowed more than this.
MAX_TOLERANCE = 1.0


def check_quantization(checkpoint: Checkpoint, quantize: bool) -> None:
    if quantize and checkpoint.dequantized:
        raise Refusal(
            f"The base of {checkpoint.name} is stored in FP8, so --quantization would round most "
            "of the adapter away. Leave the flag out, or name an unquantised base."
        )


def load_checked(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    kernels: Kernels,
    ranks: Ranks,
    quantize: bool,
    whole_embedding: bool,
) -> PreTrainedModel:
    """Load this rank's weights and compare them with the files. If one rank refuses, all do."""
    try:
        with trying_out(checkpoint.config):
            where = (dtype, device, kernels, ranks)
            module = load_weights(checkpoint, *where, quantize, whole_embedding)
        if checkpoint.dummy:
            soften_attention(module)
        elif not reads_every_file(checkpoint, quantize):
            check_weights(module, checkpoint, ranks)
    except Refusal as refusal:
        if ranks.least(ranks.rank) == ranks.rank > 0:
            log.error("%s", refusal)
        raise
    if (failed := ranks.least(ranks.size)) < ranks.size:
        raise Refusal(f"Rank {failed} can't load {checkpoint.name}, and has logged the cause.")
    return module


@torch.no_grad()
def soften_attention(module: PreTrainedModel) -> None:
    """Scale the scores of random weights in a model that leaves that to its key norms.

    Otherwise each token attends to one key, and rounding decides which.
    """
    for layer in module.modules():
        norm = getattr(layer, "k_norm", None)
        if norm is not None and getattr(layer, "scaling", None) == 1:
            norm.weight.mul_(len(norm.weight) ** -0.5)


def load_weights(
    checkpoint: Checkpoint,
    dtype: torch.dtype,
    device: torch.device,
    kernels: Kernels,
    ranks: Ranks = SINGLE_RANK,
    quantize: bool = False,
    whole_embedding: bool = False,
) -> PreTrainedModel:
    """transformers fills a whole dense model. `fill` does shards, FP8, and `EXPERT_TYPES`.

    Both take their tensors from `StoredTensors`.
    """
    config, stored = checkpoint.config, stored_format(checkpoint.config)
    if ranks.size == 1 and not (quantize or stored or config.model_type in EXPERT_TYPES):
        return _load_whole(checkpoint, dtype, device)
    module = build_skeleton(config, dtype)
    tensors: Tensors
    if checkpoint.dummy:
        # A tied weight is listed once.
        tensors = RandomTensors(set(dict(module.named_parameters())), dtype, device)
        quantize |= stored == "fp8"
    else:
        check_quantization(checkpoint, quantize)
        tensors = StoredTensors(checkpoint, dtype, device, quantize)
        # If an FP8 checkpoint has unquantised layers, they were left so on purpose.
        quantize &= stored != "fp8"
    reader = MatrixReader(tensors, device, dtype, kernels.fp8_dtype(device), quantize)
    fill(module, reader, kernels, ranks, whole_embedding)
    if quantize and not any(isinstance(m, Projection) for m in module.base_model.modules()):
        raise unsupported(config, "it has no layers that --quantization applies to")
    return module


def _load_whole(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    if checkpoint.dummy:
        torch.manual_seed(0)
        with device:
            return AutoModelForCausalLM.from_config(deepcopy(checkpoint.config), dtype=dtype)
    folder, tensors = checkpoint.base.folder, StoredTensors(checkpoint, dtype, device, False)
    # The auto class needs a folder, and a skeleton shows which class it would choose.
    kind, config = type(checkpoint.names.skeleton), checkpoint.names.skeleton.config
    options = {"dtype": dtype, "attn_implementation": "eager", "output_loading_info": True}
    try:
        weights = tensors.state_dict()
        module, report = kind.from_pretrained(None, config=config, state_dict=weights, **options)
    except (OSError, RuntimeError, SafetensorError) as error:
        raise Refusal(f"Can't load the weights in {folder}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise Refusal(
            f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "Download or save it again."
        )
    # transformers would load the FP8 weights without their scales.
    scales = sorted(key for key in report["unexpected_keys"] if "weight_scale" in key)
    if scales and not checkpoint.dequantized:
        raise Refusal(f"{folder} has {scales[0]}, but its config.json has no quantization_config.")
    return module.to(device)


def make_paged(
    module: PreTrainedModel, kernels: Kernels, vocab: int, ranks: Ranks = SINGLE_RANK
) -> PagedModel:
    """Give a transformers model a paged cache. Refuse it unless its logits stay the same."""
    check_config(module.config)
    module.eval().requires_grad_(False).set_attn_implementation("eager")
    rows = min(vocab, module.get_input_embeddings().num_embeddings)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(rows, (2, COMPARED_TOKENS), generator=generator).to(module.device)
    with trying_out(module.config):
        expected = stock_logits(module, tokens)
        noise = disagreement(jittered_logits(module, tokens), expected)
        if module.config.model_type not in FUSED_ONLY:
            module.set_attn_implementation(ATTENTION_NAME)
        freeze_rotary(module)
        model = PagedModel(module, kernels, vocab, ranks)
        error = disagreement(paged_logits(model, tokens), expected)
    log.debug("Paged logits differ from the stock ones by %.2g of their spread", error)
    log.debug("Rounding moves the stock logits by %.2g of their spread", noise)
    if not error <= max(tolerance(model), min(NOISE_FACTOR * noise, MAX_TOLERANCE)):
        raise unsupported(
            module.config,
            f"in {model.dtype} with the {kernels.name} kernels, its logits differ from its stock "
            f"forward pass by {error:.1%} of their spread",
        )
    return model


@torch.inference_mode()
def stock_logits(
    module: PreTrainedModel,
    tokens: Tensor,  # [2, COMPARED_TOKENS]
) -> Tensor:  # [2, COMPARED_TOKENS, vocab]
    mask, verbosity = torch.ones_like(tokens), transformers_logging.get_verbosity()
    # It would advise installing faster kernels, for code that runs only here.
    transformers_logging.set_verbosity_error()
    try:
        return module(input_ids=tokens, attention_mask=mask, use_cache=False).logits.float()
    finally:
        transformers_logging.set_verbosity(verbosity)


def jittered_logits(module: PreTrainedModel, tokens: Tensor) -> Tensor:
    """As `stock_logits`, with the output of every norm off by about one rounding."""
    generator = torch.Generator(module.device).manual_seed(0)

    def jitter(norm: nn.Module, inputs: object, output: object) -> object:
        if not isinstance(output, Tensor):
            return output
        error = torch.empty_like(output).uniform_(-1, 1, generator=generator)
        return output.addcmul(output, error, value=torch.finfo(output.dtype).eps)

    with ExitStack() as hooks:
        for norm in module.modules():
            if type(norm).__name__.endswith("Norm"):
                hooks.enter_context(norm.register_forward_hook(jitter))
        return stock_logits(module, tokens)


@torch.inference_mode()
def paged_logits(model: PagedModel, tokens: Tensor) -> Tensor:
    """As `stock_logits`, but with the requests side by side in ragged steps."""
    model.cache.allocate(pages=5, slots=2)
    table = tokens.new_tensor(COMPARED_PAGES)
    logits = tokens.new_zeros((*tokens.shape, model.vocab), dtype=torch.float32)
    indices = torch.arange(COMPARED_TOKENS, device=tokens.device)
    context = tokens.new_zeros(2)
    for chunk in COMPARED_CHUNKS:
        cached, context = context, context + tokens.new_tensor(chunk)
        slots, positions = ((indices >= cached[:, None]) & (indices < context[:, None])).nonzero().T
        batch = Batch(
            tokens=tokens[slots, positions].int(),
            positions=positions,
            slot_mapping=[table[slots, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE],
            page_tables=[table.int()],
            query_start=tokens.new_tensor([0, chunk[0], sum(chunk)]).int(),
            context=context.int(),
        )
        logits[slots, positions] = model.head(model.body(batch)[0]).float()
    return logits


def disagreement(paged: Tensor, stock: Tensor) -> float:
    """The root mean square error over the logits' spread, leaving out shifts of a whole row."""
    stock = stock[..., : paged.shape[-1]]
    return float(((paged - stock).var(-1).mean() / stock.var(-1).mean()).sqrt())


def tolerance(model: PagedModel) -> float:
    routed = model.weights.expert_share and model.dtype != torch.float32
    return ROUGH_TOLERANCE if routed or model.weights.quantizes_inputs else TOLERANCE[model.dtype]
