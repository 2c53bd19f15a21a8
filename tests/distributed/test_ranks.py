"""Tensor parallelism, with this process as rank 0 and a real one as rank 1."""

import json
import os
import re
import shutil
import signal
import subprocess
from unittest import mock

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from transformers import AutoConfig

from batchgen.cluster.gpus import Task
from batchgen.distributed.follower import start_ranks
from batchgen.distributed.sharding import Sharding, WeightShard
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.settings import SpeedSettings
from checkpoints import WIDE, busy_model, load, save_fp8, save_mxfp4
from command import DEFAULTS, SUPPORT, ids, invoke, refused, run, run_arguments, spawn, wait_for
from engines import (
    SCORING,
    assert_generates_as,
    assert_scored_as,
    assert_self_drafting_keeps_the_text,
    complete,
    engine_on,
    random_prompts,
    real_runner,
    slightly_different,
    tokens_of,
)
from families import FAMILIES, save_family
from random_models import LLAMA_3_70B, save_model, vision_model
from saved_models import save_adapter, save_somehow
from tape import Tape, fails_on_rank_1

PROMPTS = random_prompts(1, 16, 45, 40)
SPEED = {"num_speculative_tokens": 3, "max_num_batched_tokens": 24}
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
ARCHITECTURES = {
    "llama": {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "qwen2": {"num_key_value_heads": 1},
    "qwen3": {},
    "mistral": {"sliding_window": 8},
    "gemma2": MIXED | {"final_logit_softcapping": 3.0, "num_key_value_heads": 1},
    "gemma3_text": MIXED,
    "mixtral": {},
    "qwen3_moe": {},
    "gpt_oss": {},
}


def two_ranks(kernels):
    speed = SpeedSettings(device="cpu", dtype="float32", kernels=kernels, tensor_parallel_size=2)
    with start_ranks(speed, on_loss=print) as backend:
        yield backend


def sampled(models, **speed):
    engine = engine_on(real_runner(models, **speed))
    return tokens_of(complete(engine, PROMPTS, 16, temperature=0.8)), engine


class TestTwoRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def pair(cls):
        yield from two_ranks("auto")

    @pytest.mark.parametrize("name", ARCHITECTURES)
    def test_tokens_and_logprobs_match_transformers(self, pair, name, tmp_path):
        module = busy_model(name, **ARCHITECTURES[name])
        models = load(save_model(tmp_path, module), pair)
        assert models.target.cache.shapes[0][:2] == (2, 1)
        assert_generates_as(module, models, PROMPTS, **SPEED, overlap=len(name) % 2)

    @pytest.mark.parametrize(
        "seed", [pytest.param(s, marks=[pytest.mark.slow] * (s != 3)) for s in range(15)]
    )
    def test_however_a_model_is_saved_the_ranks_match_transformers(self, pair, seed, tmp_path):
        module = save_somehow(tmp_path, seed)
        assert_generates_as(module, load(tmp_path, pair), PROMPTS[1:2], 4)

    def test_prompts_are_scored_on_both_ranks(self, pair, tmp_path):
        module = busy_model()
        runner = real_runner(load(save_model(tmp_path, module), pair), rules=SCORING, **SPEED)
        assert_scored_as(module, PROMPTS, complete(engine_on(runner), PROMPTS, 4))

    @pytest.mark.slow
    def test_both_ranks_merge_an_adapter(self, pair, tmp_path):
        base = save_model(tmp_path / "base", busy_model(**ARCHITECTURES["llama"]))
        targets = ["embed_tokens", "k_proj", "o_proj", "down_proj"]
        module = save_adapter(tmp_path, base, target_modules=targets, use_dora=True, bias="all")
        assert_generates_as(module, load(tmp_path, pair), PROMPTS[:2])

    def test_a_refusal_on_either_rank_reaches_the_user(self, pair, tiny, tmp_path):
        file = shutil.copytree(tiny, tmp_path, dirs_exist_ok=True) / "model.safetensors"
        # Only the other rank, which is sent a copy of the checkpoint, gets a missing file.
        with mock.patch.object(Checkpoint, "__getstate__", autospec=True) as state:
            state.side_effect = lambda sent: vars(sent) | {"weight_files": [tmp_path / "gone"]}
            with pytest.raises(Refusal, match="Rank 1 can't load"):
                load(tmp_path, pair)
        file.write_bytes(file.read_bytes()[:-1])
        with pytest.raises(Refusal, match="Can't load the weights"):
            load(tmp_path, pair)
        assert load(tiny, pair).target.ranks.size == 2

    @pytest.mark.parametrize("name", FAMILIES)
    def test_gemma_4_qwen3_5_and_glm_match_transformers(self, pair, name, tmp_path):
        folder, module = save_family(tmp_path, name)
        # The last two share a prefix, so every rank must copy its recurrent state.
        assert_generates_as(module, load(folder, pair), PROMPTS[1:], **SPEED, overlap=len(name) % 2)

    @pytest.mark.parametrize("name", ["mtp of qwen3_next", "assistant", "dflash", "gated dspark"])
    def test_a_sharded_head_drafts_as_on_one_rank_also_in_fp8(self, pair, name, tmp_path):
        from head_oracles import load_pair, save_pair

        saved, fp8 = save_pair(tmp_path, name), {"quantization": "fp8", "kv_cache_dtype": "fp8"}
        for overlap, precision in ((False, fp8), (True, {})):
            models, kind = load_pair(*saved, pair, **precision)
            speed = SPEED | {"overlap": overlap, "speculate": kind}
            tokens, engine = sampled(models, **speed)
            expected, alone = sampled(load_pair(*saved, **precision)[0], **speed)
            assert tokens == expected and engine.counts == alone.counts and engine.counts.accepted

    def test_a_vision_tower_is_left_out(self, pair, tmp_path):
        module = vision_model()
        assert_generates_as(module, load(save_model(tmp_path, module), pair), PROMPTS)

    @pytest.mark.parametrize("form", ["tensor", "channel", "block", "mxfp4"])
    def test_quantised_checkpoints_are_sharded_with_their_scales(self, pair, form, tmp_path):
        if form == "mxfp4":
            module = save_mxfp4(tmp_path, busy_model("gpt_oss"))
        else:
            module = save_fp8(tmp_path, busy_model("qwen3_moe", **WIDE), form)
        assert_generates_as(module, load(tmp_path, pair), PROMPTS[:2])

    def test_quantising_on_load_gives_the_text_of_one_rank(self, pair, tiny):
        fp8 = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
        assert sampled(load(tiny, pair, **fp8))[0] == sampled(load(tiny, **fp8))[0]

    @pytest.mark.parametrize("overlap", [False, True])
    @pytest.mark.parametrize("kind", ["shared", "on rank 0", "eagle3"])
    def test_a_drafter_drafts_as_it_does_on_one_rank(self, pair, kind, overlap, tmp_path):
        from speculators_oracle import save_head

        module, folder = busy_model(num_hidden_layers=4), tmp_path / "drafter"
        target = save_model(tmp_path / "target", module)
        if kind == "eagle3":
            save_head(folder, target)
        else:
            odd = busy_model(num_attention_heads=3, num_key_value_heads=1, hidden_size=48)
            save_model(folder, slightly_different(module) if kind == "shared" else odd)
        models = load(target, pair, folder)
        speed = SPEED | {"overlap": overlap, "speculate": "draft"}
        assert kind == "eagle3" or models.decoders[1].ranks.size == 1 + (kind == "shared")
        tokens, engine = sampled(models, **speed)
        assert tokens == sampled(load(target), speculate="off")[0]
        assert engine.counts == sampled(load(target, drafter=folder), **speed)[1].counts
        assert engine.counts.drafts and (engine.counts.accepted or kind != "shared")

    @pytest.mark.parametrize("overlap", [False, True])
    def test_the_model_drafts_for_itself_as_it_does_on_one_rank(self, pair, tiny, overlap):
        two, one = (
            assert_self_drafting_keeps_the_text(models, overlap=overlap)
            for models in (load(tiny, pair), load(tiny))
        )
        assert two.counts == one.counts

    def test_when_one_rank_can_t_capture_all_go_on_eagerly(self, pair, tiny, caplog):
        found, _ = sampled(load(tiny, pair), overlap=True, recorder=fails_on_rank_1, **SPEED)
        assert found == sampled(load(tiny))[0] and "another rank could not capture" in caplog.text


@pytest.mark.slow
def test_graphs_replay_on_both_ranks(tmp_path, monkeypatch):
    monkeypatch.setattr("batchgen.device.graphs.CLASS_WIDTHS", ((8, 8),))
    monkeypatch.setenv("PYTHONPATH", f"{SUPPORT}:{SUPPORT / 'startup'}")
    module = busy_model("mixtral", num_hidden_layers=1, num_attention_heads=2, num_local_experts=2)
    target = save_model(tmp_path, module)
    speed = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "num_speculative_tokens": 1}
    for pair in two_ranks("triton"):
        models = load(target, pair, target)
        options = {"overlap": True, "recorder": Tape, "speculate": "draft"}
        engine = assert_generates_as(module, models, random_prompts(9, 3), 3, **speed, **options)
        graphs = engine.runner.ctx.graphs
        assert graphs.failure is None and len(graphs) >= 6 and engine.counts.accepted


@pytest.mark.slow
def test_bench_runs_on_two_ranks(tiny, prompts, tmp_path):
    flags = ("--model", tiny, "--input", prompts, *DEFAULTS)
    result = json.loads(invoke("bench", *flags, "-tp", 2, "--json").stdout)
    tokens = sum(row["completion_tokens"] for row in run(tiny, prompts, tmp_path))
    assert (result["gpus"], result["output_tokens"]) == (2, tokens)


def test_sixteen_ranks_hold_each_of_eight_kv_heads_twice():
    config, name = AutoConfig.for_model("llama", **LLAMA_3_70B), "model.layers.7.self_attn.k_proj"
    cuts = [Sharding(config, rank, 16).shard(name, 1024, 8192) for rank in range(16)]
    assert cuts == [
        WeightShard(slice(128 * head, 128 * head + 128)) for head in range(8) for _ in range(2)
    ]


@pytest.mark.parametrize(
    ("name", "reason"), [("llama", "4 heads and 2 KV heads.*-tp 1, 2, 4"), ("gpt2", "no plan")]
)
def test_a_model_that_can_t_be_sharded_is_refused(name, reason, prompts, tmp_path):
    model = save_model(tmp_path / "model", busy_model(name))
    assert re.search(reason, refused(model, prompts, tmp_path / "out", "-tp", 3))


def test_each_engine_gets_neighbouring_gpus():
    assert Task().devices("auto", 8, ranks=4) == ["cuda:0", "cuda:4"]
    assert Task(index=3, tasks=4, local_index=1, nodes=2).devices("auto", 8, 4) == ["cuda:4"]


@pytest.mark.slow
def test_a_hung_rank_ends_its_group_and_a_signal_to_all_still_saves(tiny, tmp_path):
    source, output, log = tmp_path / "in.parquet", tmp_path / "out", tmp_path / "log"
    pq.write_table(pa.table({"prompt": [f"row {row}" for row in range(400)]}), source)
    flags = ("-tp", 2, "--step-timeout=5", "--max-num-seqs=1", "--rows-per-part=2")
    with log.open("w") as file:
        arguments = run_arguments(tiny, source, output, *flags)
        process = spawn(*arguments, stderr=file, stdout=subprocess.DEVNULL, start_new_session=True)

    def parts():
        return len(list(output.glob("*.parquet")))

    try:
        wait_for(parts, process)
        (engine,) = psutil.Process(process.pid).children()
        (follower,) = engine.children()
        follower.suspend()
        wait_for(lambda: "a step took over 5 s" in log.read_text(), process)
        assert not follower.is_running() or follower.status() == psutil.STATUS_ZOMBIE
        before = parts()
        wait_for(lambda: parts() > before, process)
        os.killpg(process.pid, signal.SIGTERM)
        assert process.wait(60) == 75 and log.read_text().count("crashed") == 1
    finally:
        process.kill()
    assert ids(run(tiny, source, output)) == ids(run(tiny, source, tmp_path / "alone"))
