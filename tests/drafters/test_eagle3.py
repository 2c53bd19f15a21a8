"""EAGLE-3 heads: their logits, their two formats, and their drafts."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from batchgen.drafters.chained import chained_spec
from batchgen.drafters.eagle3 import Eagle3Head
from batchgen.drafters.eagle3_checkpoint import HeadCheckpoint
from batchgen.model.attention import Batch
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.loader.load import make_paged
from batchgen.runtime.builder import Models
from batchgen_kernels.cpu import CPU_KERNELS
from checkpoints import load
from command import ids, refused, run, status
from engines import (
    complete,
    engine_on,
    paged,
    random_prompts,
    real_engine,
    real_runner,
    tokens_of,
)
from fake_runner import allow_preemption
from random_models import VOCAB, random_model, save_model
from speculators_oracle import oracle_logits, save_head

LAYERS = 6
VARIANTS = {
    "llama": {},
    "normed": {"norm_before_residual": True, "norm_before_fc": True, "norm_output": True},
    "qwen3": {"family": "qwen3", "fc_norm": True, "eagle_aux_hidden_state_layer_ids": [0, 5]},
    "whole vocabulary": {"draft_vocab_size": VOCAB},
}


def target_module(name="llama", **settings):
    """It writes two different tokens, so that even a random head is often right."""
    module = random_model(name, num_hidden_layers=LAYERS, tie_word_embeddings=False, **settings)
    weight = module.lm_head.weight.data
    weight[:3] = weight[5:] = 0
    weight[3], weight[4] = 20 * weight[3], -20 * weight[3]
    return module


@pytest.fixture(scope="module")
def target(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("target"), target_module())


@pytest.fixture(scope="module")
def head(target, tmp_path_factory):
    folder = tmp_path_factory.mktemp("head")
    save_head(folder, target, draft_vocab_size=2)
    return folder


def load_head(folder, target, model):
    config = json.loads((folder / "config.json").read_text())
    return Eagle3Head(HeadCheckpoint(str(folder), config, Checkpoint(target)), model)


def rewritten(head, folder, config=lambda config: config, weights=lambda weights: weights):
    folder.mkdir()
    changed = config(json.loads((head / "config.json").read_text()))
    (folder / "config.json").write_text(json.dumps(changed))
    save_file(weights(load_file(head / "model.safetensors")), folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("variant", VARIANTS)
@torch.inference_mode()
def test_logits_match_the_speculators_package_at_every_depth(target, tmp_path, variant):
    reference, length = save_head(tmp_path, target, **VARIANTS[variant]), 20
    tokens = torch.randint(VOCAB, (length + 3,), generator=torch.Generator().manual_seed(0))
    expected = oracle_logits(reference, target_module(), tokens, depth=3)

    model = paged(target_module())
    head = load_head(tmp_path, target, model)
    model.cache.allocate(3, slots=1)
    head.cache.allocate(3, slots=1)

    def batch(first, end, shift):
        places, table = torch.arange(first, end), torch.tensor([[1, 2]]).int()
        sizes = torch.tensor([0, end - first, end]).int()
        return Batch(tokens[places + shift], places, [places + 16], [table], sizes[:2], sizes[2:])

    hidden = head.mix(model.body(batch(0, length, 0), head.aux_layers)[1])
    head.store(batch(0, length, 1), hidden)
    hidden = hidden[-1:]
    for depth in range(3):
        logits, hidden = head.forward(batch(length - 1 + depth, length + depth, 1), hidden)
        spread = logits[0]
        if head.ids is not None:
            spread = torch.full((VOCAB,), -torch.inf).index_copy_(0, head.ids.long(), logits[0])
        torch.testing.assert_close(spread, expected[depth][length - 1], rtol=0, atol=1e-4)


@torch.inference_mode()
def test_a_head_s_columns_are_its_different_real_tokens_in_rising_order(target, tmp_path):
    save_head(tmp_path / "head", target, draft_vocab_size=6)
    # The tokenizer ends at 200, and the embedding table is padded beyond.
    model = make_paged(target_module(), CPU_KERNELS, 200)

    def logits_with(name, tokens):
        d2t = {"d2t": torch.tensor(tokens) - torch.arange(6)}
        folder = rewritten(tmp_path / "head", tmp_path / name, weights=lambda w: w | d2t)
        head, zero, one = load_head(folder, target, model), torch.tensor([0]), torch.tensor([1])
        head.cache.allocate(1, slots=1)
        table, start = zero[None].int(), torch.tensor([0, 1]).int()
        batch = Batch(one, zero, [zero], [table], start, one.int())
        return head.ids, head.forward(batch, torch.ones(1, head.width))[0][0]

    tokens, rows = logits_with("in order", [0, 1, 2, 3, 4, 5])
    assert tokens is None and len(rows.unique()) == 6
    tokens, logits = logits_with("shuffled", [90, 200, 7, 199, 90, 8])
    assert tokens.tolist() == [7, 8, 90, 199]
    torch.testing.assert_close(logits, rows[[2, 5, 4, 3]])


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2"])
def test_every_draft_is_the_one_that_speculators_would_make(tmp_path, name, overlap):
    """So the head's cache is right across prompt chunks, shared pages and rejected drafts."""
    module = target_module(name)
    target = save_model(tmp_path / "target", module)
    reference = save_head(tmp_path / "head", target, draft_vocab_size=2)
    model = paged(module)
    models = Models(model, [chained_spec(load_head(tmp_path / "head", target, model))])
    settings = {"speculate": "eagle3", "num_speculative_tokens": 3, "max_num_batched_tokens": 24}
    runner = real_runner(models, overlap=overlap, max_num_seqs=3, **settings)
    launch, state, seen = runner.launch, runner.ctx.slots, set()

    def watched(plan):
        launch(plan)
        for slot in (state.chosen.confidence[:, -1] > 0).nonzero()[:, 0].tolist():
            seen.add(tuple(state.tokens[slot, : state.length[slot] + 3].tolist()))

    runner.launch = watched
    # The last two prompts part at a page border, so that page must not be shared.
    prompts = random_prompts(3, 40, 33, 30, 30)
    prompts[-1][16] = 99
    samples = complete(engine_on(runner), prompts, 14, temperature=0)
    assert [sample.cached_tokens for sample in samples] == [0, 0, 16, 16, 0]
    assert len(seen) > 20 and sum(sample.accepted_tokens for sample in samples) > 0
    for tokens in seen:
        logits = oracle_logits(reference, module, torch.tensor(tokens), depth=3)
        assert tuple(int(each[len(tokens) - 5].argmax()) for each in logits) == tokens[-3:]


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize(("speculate", "drafts"), [("eagle3", 3), ("auto", None)])
def test_a_head_never_changes_the_tokens(target, head, speculate, drafts, temperature, overlap):
    prompts, model = random_prompts(1, 15, 16, 17, 33, 60, 21, 5, 9), paged(target_module())
    plain = real_engine(target_module(), speculate="off")
    runner = real_runner(
        Models(model, [chained_spec(load_head(head, target, model))]),
        overlap=overlap,
        speculate=speculate,
        num_speculative_tokens=drafts,
        kv_cache_memory_bytes=9 * 4096 * (LAYERS + 1),
    )
    engine = allow_preemption(engine_on(runner))
    found, expected = (complete(e, prompts, 50, temperature=temperature) for e in (engine, plain))
    assert tokens_of(found) == tokens_of(expected)
    assert engine.preemptions and engine.counts.accepted


def test_the_authors_format_gives_the_same_drafts(target, head, prompts, tmp_path):
    def flat(config):
        named = {"architectures": ["LlamaForCausalLM"], "draft_vocab_size": 2}
        return config["transformer_layer_config"] | named

    authors = rewritten(head, tmp_path / "authors", flat)
    weights = load_file(authors / "model.safetensors")
    del weights["embed_tokens.weight"]
    renamed = {name.replace("layers.0.", "midlayer."): w for name, w in weights.items()}
    torch.save(renamed, authors / "pytorch_model.bin")
    (authors / "model.safetensors").unlink()

    flags = ("--temperature=0", "--speculate=eagle3", "--num-speculative-tokens=3")
    first, second = (
        run(target, prompts, tmp_path / f"from-{folder.name}", *flags, "--draft-model", folder)
        for folder in (head, authors)
    )
    assert [row["accepted_tokens"] for row in first] == [row["accepted_tokens"] for row in second]
    plain = run(target, prompts, tmp_path / "plain", "--temperature=0", "--speculate=off")
    assert ids(first) == ids(second) == ids(plain)
    summary = status(tmp_path / "from-authors")["speculation"]
    assert summary["by_drafter"]["eagle3"]["accepted_tokens"] > 0


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"hidden_size": 32}, "hidden size of 64, and the model's is 32"),
        ({"vocab_size": 300}, "vocabulary of 259, and the model's is 300"),
        ({"num_hidden_layers": 2}, "and the model has 2"),
        ({"model_type": "qwen3"}, "it is for LlamaForCausalLM"),
        ({"seed": 1}, "token embeddings"),
    ],
)
def test_a_head_made_for_another_target_is_refused(head, prompts, tmp_path, settings, message):
    other = save_model(tmp_path / "other", random_model(**{"num_hidden_layers": LAYERS} | settings))
    error = refused(other, prompts, tmp_path / "out", "--draft-model", head)
    assert "made for another model" in error and message in error


@pytest.mark.parametrize(
    ("config", "weights", "message"),
    [
        ({"speculators_model_type": "peagle"}, {}, "a peagle drafter"),
        ({"fc_norm": True}, {}, "fc_norm.0.weight is absent"),
        ({}, {"layers.1.mlp.up_proj.weight": torch.ones(2)}, "should be absent"),
        ({}, {"d2t": torch.full((2,), VOCAB)}, "outside the vocabulary"),
    ],
)
def test_a_head_that_would_be_misread_is_refused(
    target, head, prompts, tmp_path, config, weights, message
):
    odd = rewritten(head, tmp_path / "odd", lambda c: c | config, lambda w: w | weights)
    assert message in refused(target, prompts, tmp_path / "out", "--draft-model", odd)


def test_the_kind_of_drafter_must_be_the_one_asked_for(target, head, prompts, tmp_path):
    for kind, drafter, advice in (("draft", head, "eagle3"), ("eagle3", target, "draft")):
        error = refused(target, prompts, tmp_path, "--speculate", kind, "--draft-model", drafter)
        assert f"Use --speculate {advice}" in error


def test_a_head_from_speculators_0_3_fits_a_model_that_is_no_llama(head, tmp_path):
    qwen = Checkpoint(save_model(tmp_path, target_module("qwen3")))
    config = json.loads((head / "config.json").read_text()) | {"speculators_version": "0.3.0"}
    assert config["speculators_config"]["verifier"]["architectures"] == ["LlamaForCausalLM"]
    assert HeadCheckpoint(str(head), config, qwen).aux_layers == (2, 3, 3)


@pytest.mark.parametrize(
    ("stated", "inputs_of"),
    [([1, 2, 4], (2, 3, 5)), ([2, 3, 5], (2, 3, 5)), ([4, 5, 6], (4, 5, 6))],
)
def test_specforge_s_layers_are_named_for_their_outputs(head, target, stated, inputs_of):
    layer = json.loads((head / "config.json").read_text())["transformer_layer_config"]
    config = layer | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": stated}}
    assert HeadCheckpoint(str(head), config, Checkpoint(target)).aux_layers == inputs_of


@pytest.mark.parametrize("name", ["llama", "olmo"], ids=["fused", "stock"])
@torch.inference_mode()
def test_a_head_may_read_the_last_layer_s_output_before_the_final_norm(name, tmp_path):
    module, outputs, tokens = target_module(name), [], torch.arange(3, 13)
    folder = save_model(tmp_path / "target", module)
    save_head(tmp_path / "head", folder, eagle_aux_hidden_state_layer_ids=[4, 5, LAYERS])
    models = load(folder, drafter=tmp_path / "head")
    module.model.layers[-1].register_forward_hook(lambda _, inputs, output: outputs.append(output))
    expected = module(tokens[None]).logits[0]

    model, sizes = models.target, torch.tensor([0, 10, 10]).int()
    model.cache.allocate(2, slots=1)
    places, table = torch.arange(10), torch.tensor([[1]]).int()
    batch = Batch(tokens, places, [places + 16], [table], sizes[:2], sizes[2:])
    hidden, (last,) = model.body(batch, [LAYERS])
    torch.testing.assert_close(last, outputs[0][0], rtol=0, atol=1e-4)
    torch.testing.assert_close(model.head(hidden), expected, rtol=1e-4, atol=1e-3)
