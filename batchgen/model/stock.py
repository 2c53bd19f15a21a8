"""Any other decoder: transformers' own layers, with batchgen's attention."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from batchgen.model.attention import AttentionCall, Batch
from batchgen.model.cache import KVCache
from batchgen.model.linear import pack_linear_layers
from batchgen.model.weights import matmul_shapes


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
    """The head is the whole model with its layers bypassed, so it keeps any scale or soft cap."""

    def __init__(self, module: PreTrainedModel, cache: KVCache) -> None:
        self.widths: tuple[int, ...] = (module.get_output_embeddings().in_features,)
        self._cache, self._head = cache, module
        self._body = getattr(module.base_model, "decoder", module.base_model)
        self.matmuls = matmul_shapes(module)
        pack_linear_layers(module)
        name = next(name for name, child in module.named_modules() if child is self._body)
        module.set_submodule(name, Bypass())

    def body(self, batch: Batch, taps: Sequence[int]) -> tuple[list[Tensor], list[Tensor]]:
        cache = self._cache

        def attend(call: AttentionCall) -> Tensor:
            cache.kernels.write_kv(call.key, call.value, *cache.destination(call.layer, batch))
            sinks = None if call.sinks is None else call.sinks.float()
            return cache.attend(call.layer, call.query, batch, sinks)

        output = self._body(
            input_ids=batch.tokens.long()[None],
            position_ids=batch.positions[None],
            use_cache=False,
            output_hidden_states=bool(taps),
            attend=attend,
        )
        return [output.last_hidden_state[0]], [output.hidden_states[tap][0] for tap in taps]

    def head(self, carried: Sequence[Tensor]) -> Tensor:
        return self._head(inputs_embeds=carried[0][None], use_cache=False).logits[0]
