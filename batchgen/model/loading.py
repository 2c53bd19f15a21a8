"""Loads a model's weights, gives it paged attention, and checks the result."""

import logging
from copy import deepcopy

import torch
from safetensors import SafetensorError
from transformers import AutoModelForCausalLM, PreTrainedModel

from batchgen.errors import Refusal
from batchgen.model import comparison
from batchgen.model.attention import ATTENTION_NAME
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.paged import PagedModel
from batchgen.model.support import check_config, freeze_rotary, unsupported
from batchgen_kernels import Kernels

log = logging.getLogger(__name__)


def load_weights(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device
) -> PreTrainedModel:
    if checkpoint.dummy:
        torch.manual_seed(0)
        with device:
            return AutoModelForCausalLM.from_config(deepcopy(checkpoint.config), dtype=dtype)
    folder = checkpoint.folder
    try:
        module, report = AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager", output_loading_info=True
        )
    except (OSError, RuntimeError, SafetensorError) as error:
        raise Refusal(f"Can't load the weights in {folder}: {error}") from error
    if missing := sorted(report["missing_keys"]):
        raise Refusal(
            f"{folder} lacks {len(missing)} of the model's weights, such as {missing[0]}. "
            "Download or save it again."
        )
    return module.to(device)


def make_paged(module: PreTrainedModel, kernels: Kernels, vocab: int) -> PagedModel:
    """Take a stock model apart, and refuse it unless the result gives the same logits."""
    check_config(module.config)
    module.eval().requires_grad_(False).set_attn_implementation("eager")
    rows = min(vocab, module.get_input_embeddings().num_embeddings)
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(rows, (2, comparison.LENGTH), generator=generator).to(module.device)
    expected = comparison.stock_logits(module, tokens)

    module.set_attn_implementation(ATTENTION_NAME)
    freeze_rotary(module)
    model = PagedModel(module, kernels, vocab)
    error = comparison.disagreement(comparison.paged_logits(model, tokens), expected)
    log.debug("Paged logits differ from the stock ones by %.2g of their spread", error)
    if not error <= comparison.TOLERANCE[model.dtype]:
        raise unsupported(
            module.config,
            f"in {model.dtype} with the {kernels.name} kernels, its logits differ from its stock "
            f"forward pass by {error:.1%} of their spread",
        )
    return model
