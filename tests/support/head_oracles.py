"""MTP heads, assistants and block heads as transformers and `speculators` build and run them.

Each class saves a random head for a target. Its `logits` takes known tokens [batch, length] and
drafts [batch, depth], and gives [batch, depth + 1, vocab]: those for each draft, and for one more.
"""

import copy
import json
import re
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from batchgen.drafters.registry import open_drafters
from batchgen.model.checkpoint import Checkpoint
from batchgen.runtime.builder import load_models
from batchgen.settings import Precision, SpeedSettings
from checkpoints import BACKEND
from families import FULL, SLIDING, WITH_MTP, add_tensors, edit_config, save_family, stir
from random_models import TINY, VOCAB
from speculators_oracle import speculators

MASK_TOKEN = 258


@torch.no_grad()
def target_pass(target, tokens, **options):
    return target(tokens.long(), output_hidden_states=True, use_cache=False, **options)


def randomize(module):
    generator = torch.Generator().manual_seed(0)
    for name, weight in module.named_parameters():
        weight.data = 0.15 * torch.randn(weight.shape, generator=generator) + ("norm" in name)
    return module.eval()


class Mtp:
    """It is saved in the target's file. `speculators` runs Qwen's, and transformers GLM's."""

    flags = ("--speculate=mtp",)

    def __init__(self, folder, target_folder, target):
        self.folder, self._target_folder, self._target = None, target_folder, target
        self._is_glm, config = target.config.model_type == "glm4_moe", copy.deepcopy(target.config)
        config.num_hidden_layers, config.first_k_dense_replace = 1, 0
        config.layer_types = [FULL]
        torch.manual_seed(1)
        stir(AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
        layer = {
            name.partition("layers.0.")[2]: weight
            for name, weight in load_file(Path(folder, "model.safetensors")).items()
            if "layers.0." in name
        }
        norms, fc = 0.1 * torch.randn(3, 64) + self._is_glm, 0.1 * torch.randn(64, 128)
        if self._is_glm:
            own = dict(zip(("enorm", "hnorm", "shared_head.norm"), norms, strict=True))
            layer |= {f"{name}.weight": w for name, w in (own | {"eh_proj": fc}).items()}
            add_tensors(target_folder, {f"model.layers.2.{name}": w for name, w in layer.items()})
            # Its class lists the head's layer only for the published sizes.
            target._keys_to_ignore_on_load_unexpected = {r"model\.layers\.2.*"}
            self._model = MtpModel.from_pretrained(target)
            self.module = self._model.layers[0]
        else:
            from speculators.convert.mtp.converter import MTPConverter
            from speculators.models.mtp.model_definitions import mtp_model_classes

            names = ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")
            own = {f"mtp.{n}.weight": w for n, w in zip(names, (*norms, fc), strict=True)}
            add_tensors(target_folder, own | {f"mtp.layers.0.{n}": w for n, w in layer.items()})
            self.module = mtp_model_classes[config.model_type].first_layer_class(target.config)
            weights = MTPConverter().convert_to_state_dict(target_folder)
            self.module.load_state_dict({n.partition(".0.")[2]: w for n, w in weights.items()})

    def save(self):
        """Only for a dense Qwen."""
        from speculators.convert.mtp.converter import MTP_EXACT_REMAP, MTP_PREFIX_REMAP

        renamings, weights = [*MTP_EXACT_REMAP.items(), *MTP_PREFIX_REMAP], {}
        for name, weight in self.module.state_dict(prefix="mtp_layers.0.").items():
            stored, own = next(pair for pair in renamings if name.startswith(pair[1]))
            weights[name.replace(own, stored)] = weight
        add_tensors(self._target_folder, weights)

    def logits(self, known, drafts):
        target, tokens = self._target, torch.cat([known, drafts], 1)[:, 1:].long()
        hidden, found = target_pass(target, known[:, :-1]).hidden_states[-1], []
        for length in range(hidden.shape[1], tokens.shape[1] + 1):
            embedded = target.get_input_embeddings()(tokens[:, :length])
            positions = torch.arange(length).expand(len(tokens), -1)
            inputs = {
                "position_embeddings": target.model.rotary_emb(hidden, positions),
                "attention_mask": torch.full((1, 1, length, length), -torch.inf).triu(1),
                "position_ids": positions,
            }
            if self._is_glm:
                output = self.module(embedded, hidden, cache=None, **inputs)
            else:
                output = self.module(hidden, embedded, **inputs)
            hidden = torch.cat([hidden, output[:, -1:]], 1)
            found.append(target.lm_head(output[:, -1]))
        return torch.stack(found, 1)


class Assistant:
    def __init__(self, folder, target_folder, target, **settings):
        self.folder, self._target, text = str(folder), target, target.config.text_config
        full = text.per_layer_config[1]
        layers = {
            "num_hidden_layers": 2,
            "layer_types": [SLIDING, FULL],
            "hidden_size": 32,
            "num_key_value_heads": text.per_layer_config[0].num_key_value_heads,
            "num_global_key_value_heads": full.num_key_value_heads,
            "global_head_dim": full.head_dim,
            "attention_k_eq_v": True,
            "sliding_window": text.sliding_window,
            "vocab_size": text.vocab_size,
            "model_type": text.model_type,
            "hidden_size_per_layer_input": 0,
            "vocab_size_per_layer_input": 0,
        }
        config = AutoConfig.for_model(
            f"{target.config.model_type}_assistant",
            text_config=TINY | layers,
            backbone_hidden_size=text.hidden_size,
            **settings,
        )
        torch.manual_seed(1)
        self.module = stir(randomize(AutoModelForCausalLM.from_config(config)))
        if config.use_ordered_embeddings:
            self.module.masked_embedding.token_ordering.copy_(torch.randperm(text.vocab_size))
        self.flags = ("--speculate=assistant", f"--draft-model={folder}")
        self.save()

    def save(self):
        self.module.save_pretrained(self.folder)

    def logits(self, known, drafts):
        """As transformers' `SinglePositionMultiTokenCandidateGenerator` calls it."""
        output = target_pass(self._target, known[:, :-1], return_shared_kv_states=True)
        shared, window = (
            dict(output.shared_kv_states),
            self.module.config.text_config.sliding_window,
        )
        shared[SLIDING] = tuple(tensor[:, :, -window:] for tensor in shared[SLIDING])
        hidden, found = output.hidden_states[-1][:, -1:], []
        position = torch.full((len(known), 1), known.shape[1] - 1)
        for token in torch.cat([known[:, -1:], drafts], 1).long().split(1, 1):
            inputs = torch.cat([self._target.get_input_embeddings()(token), hidden], 2)
            step = self.module(inputs_embeds=inputs, position_ids=position, shared_kv_states=shared)
            hidden, logits = step.last_hidden_state, step.logits
            if self.module.config.use_ordered_embeddings:
                logits = logits.masked_fill(logits == logits.min(), -torch.inf)
            found.append(logits)
        return torch.cat(found, 1)


class Block:
    def __init__(self, folder, target_folder, target, kind, layer=None, **settings):
        from speculators.proposals.greedy import GreedyTokenProposalConfig

        self.folder, self._target, self.kind = str(folder), target, kind
        layer = TINY | {"vocab_size": VOCAB, "attn_implementation": "eager"} | (layer or {})
        defaults = {
            "draft_vocab_size": VOCAB,
            "block_size": 4,
            "aux_hidden_state_layer_ids": [1, 2],
        }
        model_class = speculators.SpeculatorModel.registry[kind]
        config = model_class.config_class(
            transformer_layer_config=AutoConfig.for_model("qwen3", **layer),
            mask_token_id=MASK_TOKEN,
            speculators_config=speculators.SpeculatorsConfig(
                algorithm=kind,
                proposal_methods=[GreedyTokenProposalConfig()],
                default_proposal_method="greedy",
                verifier=speculators.VerifierConfig.from_pretrained(target_folder),
            ),
            **defaults | ({"markov_rank": 8} if kind == "dspark" else {}) | settings,
        )
        self.module = head = randomize(model_class(config))
        self.ids = torch.arange(config.draft_vocab_size)
        if head.use_draft_vocab:
            self.ids = 3 + 2 * self.ids
            head.d2t.copy_(self.ids - torch.arange(len(self.ids)))
            head.t2d[self.ids] = True
        head.embed_tokens.weight.data = target.get_input_embeddings().weight.data.clone()
        head.lm_head.weight.data = target.lm_head.weight.data[self.ids]
        self.depth = config.block_size - (not config.sample_from_anchor)
        self.flags = (f"--speculate={kind}", f"--draft-model={folder}")
        self.save()

    def save(self):
        self.module.save_pretrained(self.folder)

    def logits(self, known, drafts):
        """The batch is packed into one sequence. `chances` gets what DSpark forecasts."""
        head, (batch, length), size = self.module, known.shape, self.module.block_size
        states = target_pass(self._target, known).hidden_states
        aux = torch.cat([states[layer] for layer in head.target_layer_ids], 2)
        anchors = torch.zeros_like(known)
        anchors[:, -1] = 1
        documents = torch.arange(batch)[:, None].expand(-1, length + size)

        def packed(tensor):
            padding = tensor.new_zeros((batch, size, *tensor.shape[2:]))
            return torch.cat([tensor, padding], 1).flatten(0, 1)[None]

        hidden, logits, *_, indices = head._backbone_forward(
            *map(packed, (aux, known.long(), anchors, states[-1])),
            documents.flatten()[None],
            torch.arange(length + size).repeat(batch)[None],
            max_anchors=batch,
        )
        order = indices[::size].argsort()
        wanted = slice(size - self.depth, size - self.depth + drafts.shape[1] + 1)
        hidden, logits = (t.view(batch, size, -1)[order, wanted] for t in (hidden, logits))
        if self.kind == "dspark":
            previous = torch.cat([known[:, -1:], drafts], 1)
            logits = logits + head.markov_head.block_bias(
                prev_token_ids=previous, hidden_states=hidden
            )
            features = torch.cat([hidden, head.markov_head.prev_embeddings(previous)], 2)
            self.chances = head.confidence_head(features).sigmoid()
        return logits.new_full((*logits.shape[:2], VOCAB), -torch.inf).index_copy(
            2, self.ids, logits
        )

    def save_as_its_authors_do(self):
        """z-lab's format for DFlash, and DeepSpec's for DSpark."""
        stated = json.loads(Path(self.folder, "config.json").read_text())
        own = {"mask_token_id": MASK_TOKEN}
        own["target_layer_ids"] = [layer - 1 for layer in stated["aux_hidden_state_layer_ids"]]
        layers = self._target.config.get_text_config().num_hidden_layers
        config = {"block_size": stated["block_size"], "num_target_layers": layers}
        if self.kind == "dflash":
            config |= {"architectures": ["DFlashDraftModel"], "dflash_config": own}
        else:
            config |= own | {"architectures": ["Qwen3DSparkModel"]}
            config |= {k: v for k, v in stated.items() if re.search("markov|confidence", k)}
            copies = {name: getattr(self.module, name) for name in ("embed_tokens", "lm_head")}
            add_tensors(self.folder, {f"{name}.weight": m.weight for name, m in copies.items()})
        Path(self.folder, "config.json").write_text(json.dumps(stated["transformer_layer_config"]))
        edit_config(self.folder, **config)


DFLASH, DSPARK = partial(Block, kind="dflash"), partial(Block, kind="dspark")
WINDOWS = {"layer_types": [SLIDING, FULL], "sliding_window": 8, "use_sliding_window": True}
HEADS = {f"mtp of {name}": (name, Mtp) for name in WITH_MTP} | {
    "assistant": ("gemma4", Assistant),
    "assistant with clusters": (
        "gemma4 with shared KV",
        partial(
            Assistant, use_ordered_embeddings=True, num_centroids=7, centroid_intermediate_top_k=2
        ),
    ),
    "unified assistant": ("gemma4_unified", Assistant),
    "dflash": ("qwen3_5", DFLASH),
    "dflash with windows": ("gemma4", partial(DFLASH, layer=WINDOWS, draft_vocab_size=100)),
    "dflash with two-way windows": (
        "glm4_moe",
        partial(
            DFLASH, layer=WINDOWS, sliding_window_non_causal=True, aux_hidden_state_layer_ids=[0, 1]
        ),
    ),
    "dspark": ("qwen3_5", DSPARK),
    "gated dspark": ("qwen3_5", partial(DSPARK, markov_head_type="gated", draft_vocab_size=100)),
    "recurrent dspark": ("qwen3_5", partial(DSPARK, markov_head_type="rnn")),
}


def save_pair(folder, name):
    family, make_head = HEADS[name]
    target_folder, target = save_family(folder / "target", family)
    return target_folder, make_head(folder / "head", target_folder, target)


def load_pair(target_folder, head, backend=BACKEND, **precision):
    """Return the models, and the setting that runs this head alone."""
    kind, target = head.flags[0].partition("=")[2], Checkpoint(target_folder)
    drafters = open_drafters(SpeedSettings(speculate=kind, draft_model=head.folder), target)
    return load_models(target, drafters, backend, Precision(**precision)), kind
