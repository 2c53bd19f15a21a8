"""The load-time comparison of a paged run with the model's stock forward pass."""

import torch
from torch import Tensor
from transformers import PreTrainedModel

from batchgen.model.attention import Batch
from batchgen.model.paged import PagedModel
from batchgen_kernels.attention import PAGE_SIZE

# Two requests, each fed over three steps: a prompt chunk, a single token, and a few more.
CHUNKS = ((18, 7), (1, 12), (5, 5))
LENGTH = 24
PAGE_TABLE = ((3, 1), (2, 4))

# The error allowed, as a share of the logits' spread. Rounding alone stays well below it.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 0.05, torch.bfloat16: 0.25}
# For models in which rounding can pick another expert, or another FP8 number for an activation.
ROUGH_TOLERANCE = 0.5


@torch.inference_mode()
def stock_logits(
    module: PreTrainedModel,
    tokens: Tensor,  # [2, LENGTH]
) -> Tensor:  # [2, LENGTH, vocab]
    mask = torch.ones_like(tokens)
    return module(input_ids=tokens, attention_mask=mask, use_cache=False).logits.float()


@torch.inference_mode()
def paged_logits(model: PagedModel, tokens: Tensor) -> Tensor:
    """As `stock_logits`, but with the requests side by side in ragged steps."""
    model.cache.allocate(pages=5, slots=2)
    table = tokens.new_tensor(PAGE_TABLE)
    logits = tokens.new_zeros((*tokens.shape, model.vocab), dtype=torch.float32)
    indices = torch.arange(LENGTH, device=tokens.device)
    context = tokens.new_zeros(2)
    for chunk in CHUNKS:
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
