"""The real sizes of Gemma 4 and Qwen3.5, on the meta device and in the scheduler."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from transformers import AutoConfig

from batchgen.cluster.gpus import GIB
from batchgen.device.backend import Backend
from batchgen.device.memory import plan_capacity
from batchgen.engine.cache_layout import plan_layout
from batchgen.engine.completions import Completions
from batchgen.engine.load import DraftRoom
from batchgen.engine.plan import StepResult, Timing
from batchgen.engine.request import Request
from batchgen.engine.scheduler import Scheduler
from batchgen.engine.stops import NO_STOPS
from batchgen.errors import Refusal
from batchgen.model.cache import caches_by_config
from batchgen.model.loader.load import COMPARED_TOKENS, disagreement, paged_logits
from batchgen.runtime.builder import Models
from batchgen.settings import Sampling, SpeedSettings
from batchgen_kernels import REFERENCE
from batchgen_kernels.cpu import CPU_KERNELS
from checkpoints import CPU, load
from large_models import loaded_bytes, planner
from meta_steps import META, first_step, launch_steps, meta_model, meta_weights, meta_with_head
from random_models import GEMMA_4_26B_A4B, GEMMA_4_31B, QWEN3_5_122B_A10B, QWEN3_6_27B

# Each has its type, its settings, its head, and the billions of parameters in its model card.
MODELS = {
    "Gemma 4 31B": ("gemma4_text", GEMMA_4_31B, "assistant", 30.7),
    "Gemma 4 26B-A4B": ("gemma4_text", GEMMA_4_26B_A4B, "assistant", 25.2),
    "Qwen3.6-27B": ("qwen3_5_text", QWEN3_6_27B, "mtp", 27),
    "Qwen3.5-122B": ("qwen3_5_moe_text", QWEN3_5_122B_A10B, "mtp", 122),
}


@pytest.mark.parametrize(
    ("name", "ranks", "fp8"),
    [
        ("Gemma 4 31B", 2, False),
        ("Gemma 4 26B-A4B", 1, False),
        ("Qwen3.6-27B", 2, True),
        pytest.param("Gemma 4 31B", 8, True, marks=pytest.mark.slow),
        pytest.param("Qwen3.5-122B", 4, False, marks=pytest.mark.slow),
    ],
    indirect=["ranks"],
)
def test_a_model_is_sharded_planned_and_stepped_with_its_head(name, ranks, fp8, tmp_path):
    model_type, shape, kind, billions = MODELS[name]
    plan = planner(model_type, shape | {"mtp_num_hidden_layers": 0})
    assert plan.fit(1).weight_bytes / 2e9 == pytest.approx(billions, rel=0.01)

    shape = shape | {"num_hidden_layers": 6 if kind == "assistant" else 4}
    plan = planner(
        model_type, shape | {"mtp_num_hidden_layers": 0}, quantization="fp8" if fp8 else None
    )
    module = meta_weights(model_type, shape, ranks, fp8)
    tied = module.config.tie_word_embeddings and ranks.size == 1
    held = loaded_bytes(module) - tied * module.get_input_embeddings().weight.nbytes
    assert plan.fit(ranks.size).weight_bytes == pytest.approx(held, rel=1e-5)
    models = meta_with_head(model_type, shape, kind, tmp_path, ranks, fp8)
    launch_steps(models, sizes=[256], speculate=kind)


@pytest.mark.parametrize("ranks", [1], indirect=True)
def test_a_request_s_recurrent_memory_hardly_grows_with_its_drafts(ranks):
    model = meta_model(meta_weights("qwen3_5_text", QWEN3_6_27B | {"num_hidden_layers": 4}))

    def slot_bytes(drafts):
        first_step(Models(model), num_speculative_tokens=drafts, max_num_seqs=10)
        return model.cache.state[0].untyped_storage().nbytes() / (10 + 4) / 3

    # By hand: a float32 state for each of 48 heads, and three inputs of the convolution.
    bare = 48 * 128 * 128 * 4 + 3 * (16 + 16 + 48) * 128 * 2
    assert bare < slot_bytes(0) <= slot_bytes(8) <= 1.25 * bare


def test_the_slots_of_a_recurrent_model_follow_the_memory():
    short, long = (planner("qwen3_5_text", QWEN3_6_27B, completion=n).fit(1) for n in (256, 30000))
    # 122 GiB are left, a state takes 174 MiB, and a token's KV 68 KiB with the MTP head's.
    assert short.requests == pytest.approx(122 * GIB * 2 / 3 / 174 / 2**20 - 30, rel=0.03)
    assert long.pool_tokens == pytest.approx(122 * GIB * 2 / 3 / 68 / 2**10, rel=0.03)


@pytest.mark.parametrize("size", [1, 2, 8])
def test_a_long_request_to_gemma_4_31b_holds_little_more_than_a_count_by_hand(size):
    config = AutoConfig.for_model("gemma4_text", **GEMMA_4_31B)
    specs = [
        cache.spec for cache in caches_by_config(config, size, REFERENCE, torch.bfloat16, META)
    ]
    layout = plan_layout(specs, 2**16)
    capacity = plan_capacity(SpeedSettings(), torch.device("cuda"), 2**16, False, layout.groups)
    page_bytes = 16 * layout.token_bytes
    # The prompt would take 27 GiB if every layer kept all of it.
    capacity = replace(capacity, pages=14 * GIB // size // page_bytes)
    scheduler = Scheduler(capacity, Completions(capacity.slots, capacity.drafts, NO_STOPS))
    scheduler.add(Request(0, 0, np.arange(32000, dtype=np.int32), 500, Sampling(), 0))

    ones, zeros = np.ones(capacity.slots, np.int32), np.zeros(capacity.slots, np.int32)
    tokens = np.ones((capacity.slots, capacity.drafts + 1), np.int32)
    for _ in range(200):
        scheduler.schedule(DraftRoom(0, 16, 4, 2))
        scheduler.update(StepResult(ones, tokens, zeros, zeros, zeros, zeros, Timing(0)))
    held = (capacity.pages - 1 - scheduler.tables.pool.free) * page_bytes
    # Keys and values of two bytes: 50 layers keep a window, and 10 keep everything.
    by_hand = 2 * 2 * (50 * 1024 * 16 // size * 256 + 10 * 32200 * max(4 // size, 1) * 512)
    assert by_hand <= held <= 1.1 * by_hand


def save_narrow(folder, name, config):
    narrow = {"hidden_size": 256, "intermediate_size": 512, "num_attention_heads": 4}
    AutoConfig.for_model(name, **config | narrow | {"vocab_size": 2000}).save_pretrained(folder)
    return folder


@pytest.mark.slow
def test_rounding_through_all_64_layers_is_no_reason_to_refuse_but_a_wrong_kernel_is(tmp_path):
    heads = {"num_key_value_heads": 1, "linear_num_key_heads": 1, "linear_num_value_heads": 2}
    save_narrow(tmp_path, "qwen3_5_text", QWEN3_6_27B | heads | {"mtp_num_hidden_layers": 0})
    backend = Backend(CPU, torch.bfloat16, CPU_KERNELS)
    assert load(tmp_path, backend, dummy=True).target.config.num_hidden_layers == 64

    wrong = replace(CPU_KERNELS, delta_rule=lambda *a, **k: -CPU_KERNELS.delta_rule(*a, **k))
    with pytest.raises(Refusal, match="differ from its stock forward pass"):
        load(tmp_path, Backend(CPU, torch.bfloat16, wrong), dummy=True)


@pytest.mark.slow
def test_random_weights_for_all_60_layers_of_gemma_4_do_not_amplify_rounding(tmp_path):
    heads = {"num_key_value_heads": 2, "num_global_key_value_heads": 1}
    save_narrow(tmp_path, "gemma4_text", GEMMA_4_31B | heads)
    tokens = torch.randint(2000, (2, COMPARED_TOKENS), generator=torch.Generator().manual_seed(0))
    models = [
        load(tmp_path, Backend(CPU, torch.bfloat16, kernels), dummy=True).target
        for kernels in (CPU_KERNELS, REFERENCE)
    ]
    assert disagreement(*(paged_logits(model, tokens) for model in models)) < 0.1
