"""Sizes that can't be allocated are refused by the name of their flag."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from batchgen.cluster.gpus import GPUS
from batchgen.device.memory import free_bytes
from batchgen.errors import Refusal
from batchgen.runtime.fit import Planner, Samples
from batchgen.settings import Precision, SpeedSettings
from command import refused, run
from engines import real_engine
from random_models import LLAMA_3_8B, random_model, save_model

TOO_LARGE = {
    "ngram_table_bytes": "1T",
    "kv_cache_memory_bytes": "9T",
    "max_num_batched_tokens": "1T",
    "max_num_seqs": 65536,
}


@pytest.fixture(scope="module")
def long_model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("long"), random_model(max_position_embeddings=2**20))


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_cpu_run_names_the_flag(name, long_model, prompts, tmp_path, monkeypatch):
    flag = "--" + name.replace("_", "-")
    flags = {"--max-num-seqs": 64} | {flag: TOO_LARGE[name]}
    given = [f"{key}={value}" for key, value in flags.items()]
    memory = SimpleNamespace(total=2**34, available=2**33)
    monkeypatch.setattr("psutil.virtual_memory", lambda: memory)
    assert refused(long_model, prompts, tmp_path / "out", *given).startswith(f"Error: {flag} ")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("name", TOO_LARGE)
def test_a_gpu_s_plan_names_the_flag_before_any_download(name):
    target = SimpleNamespace(
        config=AutoConfig.for_model("llama", **LLAMA_3_8B | {"num_hidden_layers": 2})
    )
    speed, samples = SpeedSettings(**{name: TOO_LARGE[name]}), Samples(512, 512, 1024, 2**20)
    with pytest.raises(Refusal, match=f"^--{name.replace('_', '-')} .*asks for"):
        Planner(target, speed, Precision(), GPUS["mi250x"], samples).check()


def test_a_size_that_is_never_allocated_still_runs(tiny, prompts, tmp_path):
    flags = ("--kv-cache-memory-bytes=1T", "--ngram-table-bytes=1T", "--speculate=off")
    assert len(run(tiny, prompts, tmp_path, *flags, "--max-examples=1")) == 1


def test_a_gpu_s_room_includes_what_torch_has_cached(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (10, 64))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda device: 50)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda device: 45)
    assert free_bytes(torch.device("cuda")) == 15


def test_an_allocation_that_fails_anyway_is_refused(monkeypatch):
    monkeypatch.setattr("batchgen.runtime.builder.free_bytes", lambda device: 2**70)
    with pytest.raises(Refusal, match=r"don't fit .*--ngram-table-bytes"):
        real_engine(random_model(), ngram_table_bytes=2**60)
