"""generation_config.json's suppress_tokens and begin_suppress_tokens."""

import shutil
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from transformers import AutoTokenizer

from batchgen.runtime.builder import Models
from batchgen_kernels import triton_kernels
from command import PROMPTS, ids, refused, run
from engines import RULES, complete, engine_on, paged, random_prompts, real_runner, tokens_of
from meta_steps import launch_steps, meta_model, meta_weights
from random_models import END, LLAMA_3_8B, random_model
from saved_models import by_transformers, edit_json
from tape import Tape


def suppressing(tiny, folder, **keys):
    edit_json(shutil.copytree(tiny, folder) / "generation_config.json", **keys)
    return folder


def test_tokens_and_logprobs_match_transformers_with_drafts(tiny, prompts, tmp_path):
    plain = ids(run(tiny, prompts, tmp_path / "plain", "--temperature=0"))
    never = [token for token, _ in Counter(t for row in plain for t in row[1:]).most_common(9)]
    first = [row[0] for row in plain]
    model = suppressing(tiny, tmp_path / "m", suppress_tokens=never, begin_suppress_tokens=first)
    # The draft model proposes the suppressed tokens.
    flags = ("--temperature=0", "--logprobs", "--draft-model", tiny, "--num-speculative-tokens=3")
    rows = run(model, prompts, tmp_path / "out", *flags)
    module, tokenizer = by_transformers(model), AutoTokenizer.from_pretrained(model)
    for text, row in zip(PROMPTS, rows, strict=True):
        chat = [{"role": "user", "content": text}]
        given = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
        output = module.generate(
            **given, max_new_tokens=24, output_logits=True, return_dict_in_generate=True
        )
        tokens = output.sequences[0, -len(output.logits) :]
        assert row["completion_token_ids"] == tokens.tolist()
        expected = torch.cat(output.logits).log_softmax(1).gather(1, tokens[:, None])[:, 0]
        assert row["completion_logprobs"] == pytest.approx(expected.tolist(), abs=2e-4)
    assert any(token in first for row in ids(rows) for token in row[1:])
    edit_json(model / "generation_config.json", suppress_tokens=[])
    assert "suppress_tokens was" in refused(model, prompts, tmp_path / "out", *flags)


def test_a_grammar_chooses_among_the_other_tokens(tiny, prompts, tmp_path):
    a, b = AutoTokenizer.from_pretrained(tiny).convert_tokens_to_ids(["a", "b"])
    model = suppressing(tiny, tmp_path / "m", suppress_tokens=[a], begin_suppress_tokens=[b])
    rows = run(model, prompts, tmp_path / "out", "--regex=[abc]{2}", "--n=9", "--temperature=9")
    assert {row["completion"] for row in rows} == {"cb", "cc"}
    rows = run(model, prompts, tmp_path / "stuck", "--regex=ca", "--max-error-share=1")
    assert {row["finish_reason"] for row in rows} == {"error"}
    edit_json(model / "generation_config.json", suppress_tokens=[END])
    assert "could never end" in refused(model, prompts, tmp_path / "endless", "--regex=c")


SUPPRESSING = replace(RULES, suppress_tokens=tuple(range(3, 200)), begin_suppress_tokens=(200, 201))


def test_nothing_is_read_on_the_host(monkeypatch):
    """The meta device has no values, so any read would fail."""
    monkeypatch.setattr("triton.runtime.interpreter.InterpretedFunction.run", lambda *a, **k: None)
    monkeypatch.setattr("batchgen_kernels.chips.chip_name", lambda: "gfx942")
    model = meta_model(meta_weights("llama", LLAMA_3_8B | {"num_hidden_layers": 1}))
    with mock.patch.object(torch.Tensor, "index_fill_") as fill:
        launch_steps(Models(model), sizes=[16], rules=SUPPRESSING)
    assert any(call.args[2] == -torch.inf for call in fill.call_args_list)


@pytest.mark.slow
def test_graphs_replay_them(monkeypatch):
    monkeypatch.setattr("batchgen.device.graphs.CLASS_WIDTHS", ((8, 8),))
    module, prompts = random_model(num_hidden_layers=1, num_attention_heads=2), random_prompts(3, 4)
    speed = {"max_num_seqs": 2, "max_num_batched_tokens": 8, "speculate": "off"}
    eager = real_runner(Models(paged(module)), rules=SUPPRESSING, **speed)
    models = Models(paged(module, triton_kernels()))
    replayed = real_runner(models, overlap=True, recorder=Tape, rules=SUPPRESSING, **speed)
    found, expected = (tokens_of(complete(engine_on(r), prompts, 4)) for r in (replayed, eager))
    assert found == expected and not {*found[0], *found[1]} & set(SUPPRESSING.suppress_tokens)
    assert replayed.ctx.graphs.failure is None and len(replayed.ctx.graphs)
