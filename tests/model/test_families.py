"""Gemma 4, Qwen3.5 and GLM, from checkpoints like the published ones, against transformers."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from batchgen.device.backend import Backend
from batchgen.device.graphs import Graphs
from batchgen.engine.cache_layout import Groups
from batchgen.errors import Refusal
from batchgen.model.fused.decoder import FusedDecoder
from batchgen_kernels import REFERENCE, triton_kernels
from batchgen_kernels.cpu import CPU_KERNELS
from batchgen_kernels.delta_rule import LOG
from checkpoints import CPU, load, rewrite_in_fp8
from engines import (
    assert_generates_as,
    assert_logits_as,
    complete,
    engine_on,
    greedy,
    random_prompts,
    real_runner,
    tokens_of,
)
from fake_runner import allow_preemption
from families import FAMILIES, save_family
from tape import Tape


@pytest.fixture(scope="module", params=FAMILIES)
def saved(request, tmp_path_factory):
    return save_family(tmp_path_factory.mktemp("family"), request.param)


def test_the_fused_layers_give_transformers_logits(saved):
    folder, module = saved
    model = load(folder, Backend(CPU, torch.float32, REFERENCE)).target
    assert isinstance(model.decoder, FusedDecoder)
    assert_logits_as(module, model)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemma4 with experts", "qwen3_5_moe", "glm4_moe"])
def test_the_triton_kernels_pass_the_comparison_at_load(name, tmp_path):
    backend = Backend(CPU, torch.float32, triton_kernels())
    assert load(save_family(tmp_path, name)[0], backend).target.kernels.name == "triton"


def test_bfloat16_passes_the_comparison_at_load(saved):
    assert load(saved[0], Backend(CPU, torch.bfloat16, CPU_KERNELS)).target.dtype == torch.bfloat16


def test_mixed_lengths_cut_prompts_and_shared_prefixes_give_transformers_tokens(saved):
    folder, module = saved
    prompts = random_prompts(1, 16, 45, 70, 33)
    prompts += [prompts[3], np.r_[prompts[3][:50], prompts[2]]]
    speed = {"max_num_batched_tokens": 28, "speculate": "ngram", "num_speculative_tokens": 3}
    engine = assert_generates_as(module, load(folder), prompts, 20, **speed)
    assert engine.counts.drafts > engine.counts.accepted


def test_preemption_and_graphs_change_no_token(saved):
    folder, module = saved
    models, prompts = load(folder), random_prompts(10, 30, 5, 15)
    speed = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "speculate": "off"}
    specs = models.target.cache.specs
    memory = sum(9 * 16 * spec.token_bytes + 8 * spec.slot_bytes for spec in specs)
    runner = real_runner(models, 96, True, Tape, kv_cache_memory_bytes=memory, **speed)
    engine = allow_preemption(engine_on(runner))
    expected = [greedy(module, prompt, 50) for prompt in prompts]
    assert tokens_of(complete(engine, prompts, 50, temperature=0)) == expected
    assert engine.preemptions and len(runner.ctx.graphs) and runner.ctx.graphs.failure is None


@pytest.mark.parametrize("overlap", [False, True])
def test_a_recurrent_model_reads_a_shared_prefix_and_a_row_s_prompt_once(tmp_path, overlap):
    folder, module = save_family(tmp_path, "qwen3_5")
    rng = np.random.default_rng(0)
    instructions, rows = rng.integers(3, 99, 40), rng.integers(3, 99, (3, 30))
    prompts = [np.r_[instructions, row].astype(np.int32) for row in rows for _ in range(3)]
    engine = engine_on(real_runner(load(folder), overlap=overlap, speculate="off"))
    samples = complete(engine, prompts, 8, temperature=0)
    assert tokens_of(samples) == [greedy(module, prompt, 8) for prompt in prompts]
    # The instructions fill two pages, and a row's prompt four.
    assert [sample.cached_tokens for sample in samples] == [0, 64, 64] + [32, 64, 64] * 2


def test_gemma_s_layers_of_two_sizes_share_a_pool_and_shared_kv_is_stored_once(tmp_path):
    def engine(name):
        models = load(save_family(tmp_path / name, name)[0])
        capacity = real_runner(models, speculate="off").ctx.capacity
        page_bytes = sum(tensor.nbytes for tensor in models.target.cache.pages) // capacity.pages
        return capacity.groups, page_bytes // (16 * 2 * 4)

    # Two sliding layers of 4 heads of 16, and two full ones of 1 head of 32.
    assert engine("gemma4") == (Groups(1, 2, 20), 64)
    # One sliding layer of 2 heads of 16 and one full one of 2 of 32, which two more layers read.
    assert engine("gemma4 with shared KV")[1] <= 32 + 64


def test_glm_with_groups_of_experts_runs_on_transformers_router(tmp_path):
    folder, module = save_family(tmp_path, "glm4_moe", n_group=3, topk_group=1)
    assert_logits_as(module, load(folder).target)


def test_a_recurrent_model_is_refused_as_a_draft_model(tmp_path):
    folder, _ = save_family(tmp_path, "qwen3_5")
    with pytest.raises(Refusal, match=r"has recurrent layers.*MTP head"):
        load(folder, drafter=folder)


@pytest.mark.parametrize("name", ["gemma4", "qwen3_5_moe", "qwen3_next", "glm4_moe"])
def test_a_checkpoint_in_fp8_blocks_gives_the_logits_of_its_weights(name, tmp_path):
    folder, _ = save_family(tmp_path, name, intermediate_size=128)
    assert_logits_as(rewrite_in_fp8(folder, "block"), load(folder).target)


def test_qwen_s_experts_may_be_stored_stacked(tmp_path):
    folder, module = save_family(tmp_path, "qwen3_5_moe")
    weights = {
        n.replace("model.", "model.language_model."): w for n, w in module.state_dict().items()
    }
    assert "model.language_model.layers.0.mlp.experts.gate_up_proj" in weights
    save_file(weights, tmp_path / "model.safetensors", {"format": "pt"})
    assert_logits_as(module, load(folder).target)


def test_the_warm_up_checks_the_graphs_on_a_prompt_that_bypasses_the_log(tmp_path, monkeypatch):
    fed, check = [], Graphs._check

    def watch(graphs, replay, function, agree):
        check(graphs, replay, function, agree)
        if function.func.__name__ == "_feed":
            fed.append(int(function.func.__self__.ctx.slots.work.fed.max()))

    monkeypatch.setattr(Graphs, "_check", watch)
    models = load(save_family(tmp_path, "qwen3_5")[0])
    runner = real_runner(models, 96, True, Tape, max_num_batched_tokens=32)
    assert max(fed) > LOG and runner.ctx.graphs.failure is None
