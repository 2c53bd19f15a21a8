"""Models at production size on the meta device, and real engine steps on them.

That device holds no values, so a step fails if it reads a tensor on the host or has a shape that
depends on data.
"""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import torch
from transformers import AutoConfig

from batchgen.device.context import Launching
from batchgen.device.logprobs import with_prompt_scores
from batchgen.device.memory import fit_layout, plan_capacity
from batchgen.device.sampler import SamplingRules
from batchgen.distributed.group import SINGLE_RANK
from batchgen.distributed.orders import Allocate
from batchgen.drafters.chained import chained_spec
from batchgen.drafters.eagle3 import Eagle3Head
from batchgen.drafters.registry import count_kept_pages, open_drafters
from batchgen.engine.cache_layout import plan_layout
from batchgen.engine.completions import Completions
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Scheduler
from batchgen.engine.speculation.budget import Budget
from batchgen.engine.stops import NO_STOPS
from batchgen.model.attention import ATTENTION_NAME
from batchgen.model.loader.load import load_weights
from batchgen.model.paged import PagedModel
from batchgen.runtime.builder import Models, build_runner
from batchgen.settings import Penalties, Precision, Sampling, SpeedSettings
from batchgen_kernels import triton_kernels

META = torch.device("meta")
RULES = SamplingRules(
    (1, 2), 4, Penalties(repetition_penalty=1.1, frequency_penalty=0.1), logprobs=True
)
ASSISTANT_LAYERS = {
    "hidden_size": 1024,
    "intermediate_size": 8192,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
    "hidden_size_per_layer_input": 0,
    "vocab_size_per_layer_input": 0,
}
DFLASH = {
    "block_size": 16,
    "dflash_config": {"mask_token_id": 5, "target_layer_ids": [0]},
    "intermediate_size": 17408,
    "num_hidden_layers": 5,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}


def meta_weights(name, settings, ranks=SINGLE_RANK, fp8=False, kernels=None):
    checkpoint = SimpleNamespace(config=AutoConfig.for_model(name, **settings), dummy=True)
    kernels = kernels or triton_kernels()
    return load_weights(checkpoint, torch.bfloat16, META, kernels, ranks, fp8).eval()


def meta_with_head(name, settings, kind, folder, ranks=SINGLE_RANK, fp8=False, kernels=None):
    """A model with its "mtp" head, or an "assistant" or "dflash" head of a published size."""
    config = AutoConfig.for_model(name, **settings)
    target = SimpleNamespace(config=config, dummy=True, name=name)
    if kind == "assistant":
        heads = {key: value for key, value in settings.items() if "heads" in key or "_eq_" in key}
        text = ASSISTANT_LAYERS | heads | {"model_type": "gemma4_text"}
        own = {"text_config": text, "backbone_hidden_size": config.hidden_size}
        AutoConfig.for_model("gemma4_assistant", **own).save_pretrained(folder)
    elif kind == "dflash":
        own = {"hidden_size": config.hidden_size, "vocab_size": config.vocab_size}
        (folder / "config.json").write_text(json.dumps(DFLASH | own))
    speed = SpeedSettings(speculate=kind, draft_model=None if kind == "mtp" else str(folder))
    (drafter,) = open_drafters(speed, target, weights=False)
    module = meta_weights(name, settings, ranks, fp8, kernels)
    model = meta_model(module, ranks, fp8, kernels)
    if kind != "dflash":
        model.decoder.finish_in_body()
    precision = Precision(quantization="fp8" if fp8 else None)
    loader = SimpleNamespace(head=lambda source: source.load(model, source.precision(precision)))
    return Models(model, [drafter.load(model, loader)])


def meta_model(module, ranks=SINGLE_RANK, fp8_cache=False, kernels=None):
    module.set_attn_implementation(ATTENTION_NAME)
    model = PagedModel(module, kernels or triton_kernels(), module.config.vocab_size, ranks)
    if fp8_cache:
        model.cache.use_fp8()
    return model


def meta_head(target, draft_vocab=32000):
    """An EAGLE-3 head of the target's width, which reads the input of its first layer thrice."""
    layer = target.config
    width, inner = layer.hidden_size, layer.intermediate_size
    keys = layer.num_key_value_heads * layer.head_dim
    norms = ("norm", "hidden_norm", "input_layernorm", "post_attention_layernorm")
    shapes = dict.fromkeys(norms, (width,)) | {
        "fc": (width, 3 * width),
        "lm_head": (draft_vocab, width),
        "self_attn.q_proj": (width, 2 * width),
        "self_attn.k_proj": (keys, 2 * width),
        "self_attn.v_proj": (keys, 2 * width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    weights = {f"{name}.weight": torch.empty(shape, device=META) for name, shape in shapes.items()}
    checkpoint = SimpleNamespace(
        layer=layer,
        aux_layers=(0, 0, 0),
        target_width=width,
        draft_vocab=draft_vocab,
        read_weights=lambda device: weights | {"d2t": torch.arange(draft_vocab)},
        **dict.fromkeys(("norm_before_fc", "fc_norm", "norm_before_residual", "norm_output")),
    )
    return chained_spec(Eagle3Head(checkpoint, target))


def first_step(models, rules=RULES, pages=24000, **speed):
    """A runner, and a plan that admits a request and has every drafter at work."""
    speed, layout = SpeedSettings(**speed), plan_layout(models.target.cache.specs, 8192)
    capacity = fit_layout(
        plan_capacity(speed, torch.device("cuda"), 8192, True, layout.groups), layout
    )
    capacity = replace(capacity, pages=pages, fixed_drafts=True)
    capacity = replace(capacity, kept_pages=count_kept_pages(speed, models.target.cache, capacity))
    capacity = with_prompt_scores(capacity) if rules.prompt_logprobs else capacity
    runner = build_runner(models, speed, rules, Allocate(capacity, pages, Launching(overlap=True)))
    budget = Budget(capacity, runner.drafters, steps_ahead=1)
    scheduler = Scheduler(capacity, Completions(capacity.slots, capacity.drafts, NO_STOPS))
    scheduler.add(Request(0, 0, np.ones(5, np.int32), 99, Sampling(), 0))
    return runner, budget.add_drafts(scheduler.schedule(budget.begin_step(scheduler.progress)))


def with_depth(plan, depth):
    passes = {index: passes._replace(depth=depth) for index, passes in plan.passes.items()}
    return replace(plan, passes=passes if depth else {})


def launch_steps(models, sizes=None, pages=24000, **speed):
    """A step with every drafter at work, padded to each of a GPU's sizes."""
    runner, plan = first_step(models, pages=pages, **speed)
    capacity = runner.ctx.capacity
    for size in sizes or (*capacity.size_classes[:10], 2048, capacity.step_tokens):
        runner.ctx.least_size = size
        runner.launch(with_depth(plan, min(plan.max_draft_len, 2)))
