"""Models and heads trained here on a simple pattern, through the real command.

A prompt's first letter chooses one of four cycles through twelve letters, and the text follows it.
So a head must use both the last token and what the model knows of the context. It is trained on
three of the cycles, and goes wrong on the fourth.
"""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from torch.nn.functional import cross_entropy

from command import ids, run, status
from families import FULL, LINEAR, SLIDING, add_tensors, save_family
from head_oracles import DFLASH, DSPARK, Assistant, Mtp
from random_models import START, byte_tokenizer

pytestmark = pytest.mark.slow

KEYS, LETTERS, DRAFTS, LENGTH = "WXYZ", "abcdefghijkl", 4, 26
TARGETS = {
    "qwen3_5": {"num_hidden_layers": 2, "layer_types": [LINEAR, FULL], "mtp_num_hidden_layers": 1},
    "gemma4": {
        "num_hidden_layers": 2,
        "layer_types": [SLIDING, FULL],
        "final_logit_softcapping": 30.0,
    },
}
HEADS = {
    "mtp": ("qwen3_5", Mtp),
    "assistant": ("gemma4", Assistant),
    "dflash": (
        "qwen3_5",
        lambda *given: DFLASH(*given, block_size=DRAFTS + 1, aux_hidden_state_layer_ids=[0, 1]),
    ),
    "dspark": (
        "qwen3_5",
        lambda *given: DSPARK(*given, block_size=DRAFTS, aux_hidden_state_layer_ids=[0, 1]),
    ),
}


def tokens_of(text):
    return torch.tensor(byte_tokenizer().encode(text, add_special_tokens=False))


KEY_TOKENS, LETTER_TOKENS = tokens_of(KEYS), tokens_of(LETTERS)
CYCLES = torch.rand((4, 12), generator=torch.Generator().manual_seed(0)).argsort(1)


def texts(keys, phases, length):
    letters = CYCLES[keys[:, None], (phases[:, None] + torch.arange(length - 2)) % 12]
    return torch.cat([0 * keys[:, None] + START, KEY_TOKENS[keys, None], LETTER_TOKENS[letters]], 1)


def train(parameters, loss_on, keys, steps):
    """`loss_on` is given a batch of texts."""
    torch.manual_seed(0)
    optimizer = torch.optim.Adam(parameters := list(parameters), 1e-2)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, steps, pct_start=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        loss_on(texts(torch.randint(keys, (16,)), torch.randint(12, (16,)), LENGTH)).backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        schedule.step()


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    made = {}

    def target(family):
        if family not in made:
            folder, module = save_family(tmp_path_factory.mktemp(family), family, **TARGETS[family])
            train(module.parameters(), lambda batch: module(batch, labels=batch).loss, 4, 80)
            prefix = "model.language_model." if family == "qwen3_5" else "model."
            weights = module.requires_grad_(False).state_dict().items()
            add_tensors(folder, {name.replace("model.", prefix, 1): w for name, w in weights})
            made[family] = folder, module
        return made[family]

    return target


@pytest.mark.parametrize("kind", HEADS)
def test_a_trained_head_gives_three_tokens_a_step_and_changes_none(trained, kind, tmp_path):
    family, make_head = HEADS[kind]
    folder, target = trained(family)
    head = make_head(tmp_path / "head", folder, target)

    def loss_on(batch):
        known = int(torch.randint(4, LENGTH - DRAFTS + 1, ()))
        logits = head.logits(batch[:, :known], batch[:, known : known + DRAFTS - 1])
        return cross_entropy(logits.flatten(0, 1), batch[:, known : known + DRAFTS].flatten())

    shared = ("embed_tokens", "lm_head", "verifier") if kind.startswith("d") else ()
    own = (w for name, w in head.module.named_parameters() if not name.startswith(shared))
    train(own, loss_on, 3, 200)
    head.save()

    expected = texts(torch.tensor([0, 1, 2] * 4 + [3]), torch.arange(13), LENGTH)
    prompts = byte_tokenizer().batch_decode(expected[:, 1:5])
    pq.write_table(pa.table({"prompt": prompts}), source := tmp_path / "in.parquet")
    flags = ("--no-chat-template", "--temperature=0", f"--max-tokens={LENGTH - 5}", *head.flags)
    rows = run(folder, source, tmp_path / "out", *flags, f"--num-speculative-tokens={DRAFTS}")
    assert ids(rows) == expected[:, 5:].tolist()
    summary = status(tmp_path / "out")["speculation"]
    counts = summary["by_drafter"][kind]
    assert summary["tokens_per_step"] >= 3 and counts["accepted_tokens"] < counts["draft_tokens"]
    print(kind, summary["tokens_per_step"], counts)
