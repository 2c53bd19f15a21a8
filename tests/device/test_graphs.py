"""Graph capture, with a tape in place of a GPU."""

import json
from itertools import pairwise

import pytest
import torch

from batchgen.device.graphs import size_classes
from batchgen.drafters.chained import chained_spec
from batchgen.drafters.draft_model import draft_model_spec
from batchgen.drafters.eagle3 import Eagle3Head
from batchgen.drafters.eagle3_checkpoint import HeadCheckpoint
from batchgen.model.checkpoint import Checkpoint
from batchgen.runtime.builder import Models
from batchgen_kernels import triton_kernels
from engines import complete, engine_on, paged, random_prompts, real_engine, real_runner, tokens_of
from random_models import random_model, save_model
from tape import Tape

SMALL = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
SPEED = {"overlap": True, "max_num_seqs": 2, "max_num_batched_tokens": 24}
PROMPTS = random_prompts(19, 3, 18)


def eagle3_head(module, model, folder):
    from speculators_oracle import save_head

    target = save_model(folder / "target", module)
    save_head(folder, target, eagle_aux_hidden_state_layer_ids=[0])
    config = json.loads((folder / "config.json").read_text())
    return Eagle3Head(HeadCheckpoint(str(folder), config, Checkpoint(target)), model)


@pytest.mark.parametrize(
    ("name", "drafter"),
    [
        ("llama", "draft"),
        pytest.param("gemma2", "eagle3", marks=pytest.mark.exhaustive),
        ("llama", "self"),
    ],
)
@pytest.mark.slow
def test_every_phase_replays_as_it_runs_on_other_inputs_of_its_size(
    name, drafter, tmp_path, monkeypatch
):
    # The interpreter's time goes with the padded sizes.
    monkeypatch.setattr("batchgen.device.graphs.CLASS_WIDTHS", ((12, 6),))
    module, kernels, tapes, replays = random_model(name, **SMALL), triton_kernels(), [], []
    model = paged(module, kernels)
    drafters = [draft_model_spec(paged(module, kernels))] if drafter == "draft" else []
    if drafter == "eagle3":
        drafters.append(chained_spec(eagle3_head(module, model, tmp_path)))

    def record(function):
        tapes.append(tape := Tape(function))

        def checked_replay():
            if not replays:
                return tape()
            buffers = runner.ctx.buffers.watched
            before = [buffer.clone() for buffer in buffers]
            assert Tape(function).outline() == tape.outline()
            eager = [buffer.clone() for buffer in buffers]
            torch._foreach_copy_(buffers, before)
            tape()
            torch.testing.assert_close(buffers, eager, rtol=0, atol=0)
            replays.append((function.func.__name__, *function.args))

        return checked_replay

    speed = SPEED | {"max_num_batched_tokens": 12, "num_speculative_tokens": 2}
    speed["speculate"] = "auto" if drafters else "self"
    runner = real_runner(Models(model, drafters), recorder=record, **speed)
    replays.append("the warm-up is over")
    engine = engine_on(runner)
    found = complete(engine, PROMPTS, 5, temperature=0.8)

    plain = complete(real_engine(module, speculate="off"), PROMPTS, 5, temperature=0.8)
    assert tokens_of(found) == tokens_of(plain) and engine.counts.drafts
    assert {("_feed", 6), ("_feed", 12), ("_verify", 6), ("_draw", 6)} <= set(replays)
    launched = set().union(*(tape.kernels for tape in tapes))
    own = "guess_kernel" if drafters else "choose_pages_kernel"
    assert {"paged_attention_kernel", "sample_kernel", "accept_kernel", own} <= launched


@pytest.mark.parametrize(
    "phase", [lambda x: int(x[0]), lambda x: x[x > 0], lambda x: x + torch.tensor([1, 2])]
)
def test_the_tape_refuses_what_a_graph_could_not_hold(phase):
    x = torch.ones(2)
    with pytest.raises(AssertionError), torch.inference_mode():
        Tape(lambda: phase(x))


def does_nothing(function):
    return lambda: None


def fails(function):
    raise RuntimeError("operation not permitted when stream is capturing")


@pytest.mark.parametrize(("recorder", "reason"), [(does_nothing, "differs"), (fails, "permitted")])
def test_a_bad_graph_gets_a_warning_and_the_run_goes_on_eagerly(recorder, reason, caplog):
    engine = real_engine(random_model(), recorder=recorder, **SPEED)
    expected = complete(real_engine(random_model()), PROMPTS, 20)
    assert tokens_of(complete(engine, PROMPTS, 20)) == tokens_of(expected)
    assert caplog.text.count("without graphs") == 1 and reason in caplog.text


def test_size_classes_waste_little_and_end_at_the_largest_step():
    classes = size_classes(8192)
    assert max(b / a for a, b in pairwise(classes[7:])) <= 1.125
    assert (classes[-1], size_classes(40), size_classes(9)) == (2048, (16, 32, 40), (9,))
