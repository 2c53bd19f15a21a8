"""Random EAGLE-3 heads that the `speculators` package builds, saves and runs."""

import importlib
import os

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from random_models import TINY, VOCAB

# Its forward pass would otherwise be compiled.
os.environ["TORCHDYNAMO_DISABLE"] = "1"
if not os.environ.get("CI"):
    pytest.importorskip("speculators", reason="`make test` installs speculators")
speculators = importlib.import_module("speculators")


def save_head(folder, target, family="llama", draft_vocab_size=40, **settings):
    from speculators.models.eagle3 import Eagle3DraftModel, Eagle3SpeculatorConfig
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    layer = TINY | {"num_hidden_layers": 1, "vocab_size": VOCAB, "attn_implementation": "eager"}
    config = Eagle3SpeculatorConfig(
        transformer_layer_config=AutoConfig.for_model(family, **layer),
        draft_vocab_size=draft_vocab_size,
        speculators_config=speculators.SpeculatorsConfig(
            algorithm="eagle3",
            proposal_methods=[GreedyTokenProposalConfig()],
            default_proposal_method="greedy",
            verifier=speculators.VerifierConfig.from_pretrained(target),
        ),
        **settings,
    )
    head, generator = Eagle3DraftModel(config).eval(), torch.Generator().manual_seed(0)
    for name, weight in head.named_parameters():
        weight.data = 0.15 * torch.randn(weight.shape, generator=generator) + ("norm" in name)
    embedding = AutoModelForCausalLM.from_pretrained(target).get_input_embeddings()
    head.embed_tokens.weight.data = embedding.weight.data.clone()
    if draft_vocab_size < VOCAB:
        ids = torch.arange(draft_vocab_size) ** 2 // 40 + torch.arange(draft_vocab_size) + 3
        head.d2t.copy_(ids - torch.arange(draft_vocab_size))
        head.t2d[ids] = True
    head.save_pretrained(folder)
    return head


@torch.no_grad()
def oracle_logits(head, target, tokens, depth):
    """For each depth, [positions, vocab]: row p has read the tokens up to p + 1 + that depth."""
    layers = target.config.num_hidden_layers
    aux_layers = head.config.eagle_aux_hidden_state_layer_ids or (2, layers // 2, layers - 3)
    states = target(tokens[None, :-1].long(), output_hidden_states=True).hidden_states
    found, following = [], tokens[None, 1:].long()
    hook = head.lm_head.register_forward_hook(lambda _, inputs, logits: found.append(logits[0]))
    head(
        torch.cat([states[aux_layer] for aux_layer in aux_layers], 2),
        following,
        0 * following,
        ttt_steps=depth,
    )
    hook.remove()
    ids = torch.arange(found[0].shape[1]) + (0 if head.d2t is None else head.d2t)
    nothing = torch.full((len(found[0]), VOCAB), -torch.inf)
    return [nothing.index_copy(1, ids, logits) for logits in found]
