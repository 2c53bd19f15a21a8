"""Tiny checkpoints in the formats that large models are published in."""

import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from batchgen.device.backend import Backend
from batchgen.drafters.registry import open_drafters
from batchgen.model.checkpoint import Checkpoint
from batchgen.runtime.builder import load_models
from batchgen.settings import Precision, SpeedSettings
from batchgen_kernels.cpu import CPU_KERNELS
from random_models import random_model, save_model

CPU = torch.device("cpu")
BACKEND = Backend(CPU, torch.float32, CPU_KERNELS)
WIDE = {"hidden_size": 128, "intermediate_size": 128, "head_dim": 32, "initializer_range": 0.1}
EXPERTS = {
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {
        "num_experts": 6,
        "num_experts_per_tok": 3,
        "moe_intermediate_size": 64,
        "norm_topk_prob": True,
        "mlp_only_layers": [0],
    },
    # A low limit, so that the clamps matter.
    "gpt_oss": {
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "sliding_window": 8,
        "swiglu_limit": 1.0,
    },
}
COMPRESSED = {"quant_method": "compressed-tensors", "format": "float-quantized"}
QUARK = {"quant_method": "quark", "global_quant_config": {"weight": {"dtype": "fp8_e4m3"}}}
# The config, the scales' name, the rows and columns under one scale, and the scales' dimensions.
FP8_FORMATS = {
    "tensor": ({"quant_method": "fp8"}, "weight_scale", (2**20, 2**20), 0),
    "channel": (COMPRESSED, "weight_scale", (1, 2**20), 2),
    "fbgemm": ({"quant_method": "fbgemm_fp8"}, "weight_scale", (1, 2**20), 2),
    "quark": (QUARK, "weight_scale", (1, 2**20), 1),
    "block": (
        {"quant_method": "fp8", "weight_block_size": [64, 64]},
        "weight_scale_inv",
        (64, 64),
        2,
    ),
}


def busy_model(name="llama", **settings):
    """With no weight left at 0 or 1, so that a bias or norm that is dropped would show."""
    module = random_model(name, **EXPERTS.get(name, {}) | settings)
    for key, weight in module.named_parameters():
        if weight.dim() == 1 or key.endswith("bias"):
            weight.data += (1 if "sinks" in key else 0.1) * torch.randn_like(weight)
    return module


def load(folder, backend=BACKEND, drafter=None, dummy=False, **precision):
    target = Checkpoint(str(folder), dummy=dummy)
    drafters = open_drafters(SpeedSettings(draft_model=drafter), target)
    return load_models(target, drafters, backend, Precision(**precision))


def save_fp8(folder, module, form):
    """Return transformers' model with the weights that the checkpoint stands for."""
    return rewrite_in_fp8(save_model(folder, module), form)


def rewrite_in_fp8(folder, form):
    settings, scale_name, (height, width), dimensions = FP8_FORMATS[form]
    file = Path(folder, "model.safetensors")
    plain, stored = load_file(file), {}
    for name, weight in plain.items():
        if re.search(r"(_proj|_qkvz?|_proj_z|\.w\d)\.weight", name) and "vis" not in name:
            blocks = [
                [b.abs().max() for b in rows.split(width, 1)] for rows in weight.split(height)
            ]
            scale = torch.tensor(blocks) / 448
            rows, columns = (torch.arange(length) for length in weight.shape)
            spread = scale[rows // height][:, columns // width]
            stored[name] = (weight / spread).to(torch.float8_e4m3fn)
            stored[name.removesuffix("weight") + scale_name] = scale.view(
                [(), -1, scale.shape][dimensions]
            )
            stored[name.removesuffix("weight") + "input_scale"] = torch.ones(())
            plain[name] = stored[name].float() * spread
    return _rewrite(file, plain, plain | stored, settings)


def save_mxfp4(folder, module):
    """Random experts for a gpt-oss, and transformers' model with its own reading of them."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    file = Path(save_model(folder, module), "model.safetensors")
    plain, stored = load_file(file), load_file(file)
    for name in [name for name in plain if name.endswith("_proj")]:
        experts, inputs, outputs = stored.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        scales = torch.randint(120, 123, blocks.shape[:3], dtype=torch.uint8)
        stored |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        plain[name] = convert_moe_packed_tensors(blocks, scales).float()
    return _rewrite(file, plain, stored, {"quant_method": "mxfp4"})


def _rewrite(file, plain, stored, settings):
    plain, stored = ({name: t.clone() for name, t in each.items()} for each in (plain, stored))
    save_file(plain, file, {"format": "pt"})
    module = AutoModelForCausalLM.from_pretrained(file.parent, attn_implementation="eager")
    for weight in module.parameters():
        weight.data = weight.data.clone()
    save_file(stored, file)
    config = json.loads(file.with_name("config.json").read_text())
    file.with_name("config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return module
