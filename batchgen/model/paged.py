"""A model as the engine sees it: a body that runs on every fed token, and a head on a few."""

from collections.abc import Sequence
from typing import Any, Protocol

from torch import Tensor, nn
from transformers import PreTrainedModel

from batchgen.distributed.group import SINGLE_RANK, Ranks
from batchgen.model.attention import FINAL_NORM, AttentionCall, Batch
from batchgen.model.cache import CACHE_KINDS, KVCache, caches_by_config
from batchgen.model.families import FUSED_ONLY, layer_types
from batchgen.model.footprint import count_weights, matmul_shapes
from batchgen.model.fused.decoder import FusedDecoder, can_fuse
from batchgen.model.linear import pack_linear_layers
from batchgen.model.support import survey_layers, unsupported
from batchgen_kernels import Kernels
from batchgen_kernels.matmul import MatmulShape


class GivenStates:
    """A decoder's output that holds only hidden states."""

    def __init__(self, states: Tensor) -> None:
        self.last_hidden_state = states

    def __getitem__(self, index: int) -> Tensor:
        return (self.last_hidden_state,)[index]

    def __getattr__(self, name: str) -> None:
        return None


class Bypass(nn.Module):
    def forward(self, *_: Any, inputs_embeds: Tensor, **__: Any) -> GivenStates:
        return GivenStates(inputs_embeds)


class StockDecoder:
    """Runs transformers' own layers, with batchgen's attention.

    Its head is the whole model with the layers bypassed, which keeps any logit scale or soft cap.
    """

    def __init__(self, module: PreTrainedModel, cache: KVCache) -> None:
        self.widths: tuple[int, ...] = (module.get_output_embeddings().in_features,)
        self._cache, self._head = cache, module
        self._body = getattr(module.base_model, "decoder", module.base_model)
        self.matmuls = matmul_shapes(module)
        pack_linear_layers(module)
        name = next(name for name, child in module.named_modules() if child is self._body)
        module.set_submodule(name, Bypass())
        self._layers: int = module.config.get_text_config().num_hidden_layers
        self._last_output: list[Tensor] = []

    def finish_in_body(self) -> None:
        """transformers' list of hidden states has the last layer's only after the final norm."""
        lists = (child for child in self._body.modules() if isinstance(child, nn.ModuleList))
        last = next(layers for layers in lists if len(layers) == self._layers)[-1]

        def keep(layer: nn.Module, inputs: object, output: Tensor | tuple[Tensor]) -> None:
            self._last_output[:] = [output[0] if isinstance(output, tuple) else output]

        last.register_forward_hook(keep)

    def body(self, batch: Batch, aux_layers: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        def attend(call: AttentionCall) -> Tensor:
            return self._cache.layers[call.layer].forward(call, batch)

        output = self._body(
            input_ids=batch.tokens.long()[None],
            position_ids=batch.positions[None],
            use_cache=False,
            output_hidden_states=bool(aux_layers),
            attend=attend,
        )
        states = dict(enumerate(output.hidden_states or ())) | {
            FINAL_NORM: output.last_hidden_state
        }
        if self._last_output:
            states[self._layers] = self._last_output.pop()
        return [output.last_hidden_state[0]], [states[aux_layer][0] for aux_layer in aux_layers]

    def head(self, hidden: Sequence[Tensor]) -> Tensor:
        return self._head(inputs_embeds=hidden[0][None], use_cache=False).logits[0]

    def logits(self, normed: Tensor) -> Tensor:
        return self._head.get_output_embeddings()(normed)


class Decoder(Protocol):
    widths: tuple[int, ...]  # of the tensors that pass from the body to the head
    matmuls: list[MatmulShape]  # all that a step launches

    def body(self, batch: Batch, aux_layers: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        """The head's inputs, and the inputs of `aux_layers`. Each is [tokens, width]."""

    def head(self, hidden: Sequence[Tensor]) -> Tensor:
        """[logit rows, vocab] from the body's outputs for the tokens that are sampled."""

    def finish_in_body(self) -> None:
        """Run the last layer on every token, so that its output can be an aux hidden state."""

    def logits(self, normed: Tensor) -> Tensor:
        """The output matrix alone, without any soft cap, for a drafter that shares it."""


class PagedModel:
    """It takes over `module`'s weights. Logits past `vocab`, the real tokens, are dropped."""

    def __init__(
        self, module: PreTrainedModel, kernels: Kernels, vocab: int, ranks: Ranks = SINGLE_RANK
    ) -> None:
        self.config = module.config
        self.kernels, self.ranks = kernels, ranks
        self.device, self.dtype = module.device, module.dtype
        self.embedding = module.get_input_embeddings()
        self.vocab: int = min(vocab, self.embedding.num_embeddings)
        self.index = 0  # by which the other ranks know it; the target's is 0
        where = (kernels, self.dtype, self.device)
        if self.config.model_type not in FUSED_ONLY:
            layers = zip(layer_types(self.config), survey_layers(module), strict=True)
            self.cache = KVCache([CACHE_KINDS[kind](shape, *where) for kind, shape in layers])
        elif can_fuse(module):
            self.cache = KVCache(caches_by_config(self.config, ranks.size, *where))
        else:
            raise unsupported(self.config, "its experts were not loaded by batchgen")
        self.weights = count_weights(module)
        fused = FusedDecoder(module, self.cache, ranks) if can_fuse(module) else None
        self.decoder: Decoder = fused or StockDecoder(module, self.cache)
        self.matmuls = tuple(dict.fromkeys(self.decoder.matmuls))

    def body(
        self, batch: Batch, aux_layers: Sequence[int] = ()
    ) -> tuple[list[Tensor], list[Tensor]]:
        self.cache.commit(batch)
        # A draft model's embedding table may lack the target's last few tokens.
        tokens = batch.tokens.clamp(max=self.embedding.num_embeddings - 1)
        return self.decoder.body(batch._replace(tokens=tokens), aux_layers)

    def embed(self, tokens: Tensor) -> Tensor:  # [tokens, width]
        """For a drafter, whose tokens may be anything where nothing uses the result."""
        return self.embedding(tokens.clamp(0, self.embedding.num_embeddings - 1))

    def head(self, hidden: Sequence[Tensor]) -> Tensor:  # [rows, vocab]
        return self.decoder.head(hidden)[:, : self.vocab]
