"""MTP heads, Gemma 4's assistant, DFlash and DSpark, against transformers and `speculators`."""

import pytest
import torch

from batchgen.drafters.draft_model import Chain
from batchgen.drafters.registry import open_drafters
from batchgen.errors import Refusal
from batchgen.model.checkpoint import Checkpoint
from batchgen.runtime.builder import load_models
from batchgen.settings import SpeedSettings
from checkpoints import BACKEND
from command import ids, invoke, run, status
from engines import complete, engine_on, random_prompts, real_runner, tokens_of
from families import add_tensors, edit_config, save_family
from head_oracles import HEADS, Mtp, load_pair, save_pair
from random_models import VOCAB
from tape import Tape


def assert_drafts_as(head, models, kind, monkeypatch):
    """Compare every pass of a request whose prompt is cut, and begins with another's pages."""
    depth, passes, extend = getattr(head, "depth", 3), [], Chain.extend

    def watch(chain, logits, ids=None, chance=None):
        slots, values = chain._ctx.slots, logits.values[0]
        if ids is not None:
            values = torch.full((VOCAB,), -torch.inf).index_copy(0, ids.long(), values)
        slot = int(logits.rows.slots[0])
        length, done = int(slots.length[slot]), int(chain.state.depth[slot])
        # Near the limit, a block is cut short.
        if length + depth < slots.limit[slot]:
            tokens = slots.tokens[None, slot, : length + done].clone()
            passes.append((tokens.tensor_split([length], 1), values.clone(), chance))
        extend(chain, logits, ids, chance)

    speed = {"speculate": kind, "num_speculative_tokens": depth, "max_num_batched_tokens": 24}
    engine, (first, second) = engine_on(real_runner(models, **speed)), random_prompts(19, 50)
    complete(engine, [first], 1)
    complete(engine, [first[:18]], 1)
    monkeypatch.setattr(Chain, "extend", watch)
    (sample,) = complete(engine, [second], depth + 9, temperature=1.0)
    assert sample.cached_tokens == 16 and len(passes) >= 2 * depth
    for (known, drafts), logits, chance in passes:
        with torch.no_grad():
            expected = head.logits(known, drafts)[0, -1]
        torch.testing.assert_close(logits, expected, rtol=0, atol=2e-4)
        if kind == "dspark":
            torch.testing.assert_close(chance[0], head.chances[0, -1], rtol=0, atol=1e-4)


@pytest.fixture(scope="module", params=HEADS)
def pair(request, tmp_path_factory):
    target_folder, head = save_pair(tmp_path_factory.mktemp("pair"), request.param)
    return head, *load_pair(target_folder, head)


def test_a_head_s_logits_are_its_oracle_s(pair, monkeypatch):
    assert_drafts_as(*pair, monkeypatch)


def test_a_head_changes_no_token_and_runs_in_graphs(pair):
    _, models, kind = pair
    prompts, sampling = random_prompts(3, 21, 40, 40), {"temperature": 2.0, "top_k": 0}
    speed = {"max_num_seqs": 4, "max_num_batched_tokens": 16}
    plain = engine_on(real_runner(models, speculate="off", **speed))
    expected = tokens_of(complete(plain, prompts, 20, **sampling))
    runner = real_runner(models, 256, True, Tape, speculate=kind, num_speculative_tokens=2, **speed)
    engine = engine_on(runner)
    assert tokens_of(complete(engine, prompts, 20, **sampling)) == expected
    # A random head is right only because it draws with the target's noise.
    assert 0 < engine.counts.accepted < engine.counts.drafts
    captured = {key[0].__name__ for key in runner.ctx.graphs._replays}
    assert "_draw" in captured and runner.ctx.graphs.failure is None


@pytest.mark.parametrize("name", ["dflash", "dspark"])
def test_a_block_head_loads_in_its_authors_format(name, tmp_path, monkeypatch):
    target_folder, head = save_pair(tmp_path, name)
    head.save_as_its_authors_do()
    assert_drafts_as(head, *load_pair(target_folder, head), monkeypatch)


def test_auto_uses_an_mtp_head_only_if_its_weights_are_there(tmp_path):
    folder, target = save_family(tmp_path / "target", "qwen3_5", mtp_num_hidden_layers=1)
    assert open_drafters(SpeedSettings(), Checkpoint(folder)) == []
    with pytest.raises(Refusal, match="has no MTP head"):
        open_drafters(SpeedSettings(speculate="mtp"), Checkpoint(folder))
    Mtp(tmp_path / "head", folder, target)
    models = load_models(
        Checkpoint(folder), open_drafters(SpeedSettings(), Checkpoint(folder)), BACKEND
    )
    assert [drafter.name for drafter in real_runner(models).drafters] == ["ngram", "mtp"]
    assert open_drafters(SpeedSettings(speculate="ngram"), Checkpoint(folder)) == []


@pytest.mark.parametrize(
    ("name", "family", "settings", "message"),
    [
        ("assistant", "qwen3_5", {}, "it is for Gemma 4"),
        ("assistant", "gemma4", {"hidden_size": 32}, "hidden size of 64, and the model's is 32"),
        ("assistant", "gemma4 with shared KV", {}, "reads 4 KV heads of 16, and the model has 2"),
        ("dflash", "glm4_moe", {}, "it is for Qwen3_5"),
        ("dspark", "qwen3_5", {"vocab_size": 300}, "vocabulary of 259"),
    ],
)
def test_a_head_for_another_model_is_refused(name, family, settings, message, tmp_path):
    _, head = save_pair(tmp_path, name)
    with pytest.raises(Refusal, match=f"made for another model.*{message}"):
        load_pair(save_family(tmp_path / "other", family, **settings)[0], head)


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        ({"mask_token_id": None}, {}, "has no mask_token_id"),
        ({"markov_rank": 4}, {}, r"markov_w1.weight is \[259, 8\]"),
        ({"markov_head_type": "lstm"}, {}, "of the type lstm"),
        ({}, {"layers.0.conv.weight": torch.ones(2)}, "it has layers.0.conv.weight"),
    ],
)
def test_a_block_head_that_would_be_misread_is_refused(config, weights, message, tmp_path):
    target_folder, head = save_pair(tmp_path, "dspark")
    edit_config(head.folder, **config)
    add_tensors(head.folder, weights)
    with pytest.raises(Refusal, match=f"not a DSpark head that batchgen can run.*{message}"):
        load_pair(target_folder, head)


@pytest.mark.parametrize("name", ["mtp of qwen3_5", "assistant", "dspark"])
def test_the_budget_prices_a_head_beside_n_grams_and_a_grammar(name, prompts, tmp_path):
    target, head = save_pair(tmp_path, name)
    flags = ("--regex=[ab]{6}-forced-[a-d]{30}", "--max-tokens=48", "--n=4", "--max-num-seqs=2")
    expected = run(target, prompts, tmp_path / "off", *flags, "--speculate=off")
    assert ids(run(target, prompts, tmp_path / "auto", *flags, *head.flags[1:])) == ids(expected)
    used = status(tmp_path / "auto")["speculation"]["by_drafter"]
    assert head.flags[0].partition("=")[2] in used and used["grammar"]["accepted_tokens"]
    report = invoke("plan", "--input", prompts, "--model", target, "--gpu=mi300x", *head.flags[1:])
    assert "-tp" in report.stdout
