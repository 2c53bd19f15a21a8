"""Which rows and columns of a model's weights belong to a rank."""

import re
from typing import NamedTuple

from transformers import PreTrainedConfig

from batchgen.errors import Refusal
from batchgen.model.cache import delta_shape
from batchgen.model.families import EXPERT_TYPES, QWEN3_5, count_kv_heads

ALL = slice(None)
# transformers shards its MoE families by expert, so their TP plan may lack these entries.
ATTENTION_PLAN = {f"self_attn.{name}_proj": "colwise" for name in "qkv"} | {
    "self_attn.o_proj": "rowwise"
}
# transformers would run all of a Gated DeltaNet's heads on every rank.
DELTA_PLAN = {
    f"linear_attn.in_proj_{name}": "colwise" for name in ("qkv", "z", "a", "b", "qkvz", "ba")
} | {"linear_attn.out_proj": "rowwise"}
MLP_PLAN = {
    f"{mlp}.{name}_proj": "rowwise" if name == "down" else "colwise"
    for mlp in ("mlp", "mlp.shared_expert", "mlp.shared_experts")
    for name in ("gate", "up", "down")
}
WIDTHS = ("hidden_size", "intermediate_size", "moe_intermediate_size")


class WeightShard(NamedTuple):
    """A rank's slice of an [outputs, inputs] matrix. Slicing columns needs an all-reduce."""

    rows: slice = ALL
    columns: slice = ALL
    more_rows: tuple[slice, ...] = ()  # of a matrix that joins several, each of which is sharded

    def size(self, outputs: int, inputs: int) -> tuple[int, int]:
        rows = sum(len(range(outputs)[rows]) for rows in (self.rows, *self.more_rows))
        return rows, len(range(inputs)[self.columns])


def _plan(config: PreTrainedConfig) -> dict[str, str]:
    """Map each matrix's name within a layer to its TP style, such as "colwise" or "rowwise"."""
    text = config.get_text_config()
    if text.model_type in EXPERT_TYPES:
        return ATTENTION_PLAN | MLP_PLAN | DELTA_PLAN
    styles = (getattr(text, "base_model_tp_plan", None) or {}).items()
    return {
        name.removeprefix("layers.*."): style
        for name, style in styles
        if name.startswith("layers.*.") and "experts" not in name and "replicated" not in style
    }


def why_not_sharded(config: PreTrainedConfig, size: int) -> str | None:
    """What keeps `size` ranks from sharding the model, if anything."""
    text, plan = config.get_text_config(), _plan(config)
    if size == 1:
        return None
    if not ATTENTION_PLAN.items() <= plan.items() or set(plan.values()) - {"colwise", "rowwise"}:
        return "its class in transformers has no plan that splits attention by heads"
    heads = text.num_attention_heads
    for kv_heads in {count_kv_heads(text, layer) for layer in range(text.num_hidden_layers)}:
        if heads % size or (kv_heads % size and size % kv_heads):
            return f"{size} ranks can't share its {heads} heads and {kv_heads} KV heads evenly"
    delta = ("linear_num_key_heads", "shared_expert_intermediate_size")
    for name in WIDTHS + delta * (text.model_type in QWEN3_5):
        if (getattr(text, name, None) or 0) % size:
            return f"{size} does not divide its {name} of {getattr(text, name)}"
    return None


def drafter_ranks(config: PreTrainedConfig, size: int) -> int:
    """How many ranks hold a draft model: all, or only rank 0 if it can't be sharded evenly."""
    return 1 if why_not_sharded(config, size) else size


def check_sharded(config: PreTrainedConfig, size: int) -> None:
    if reason := why_not_sharded(config, size):
        others = ", ".join(str(n) for n in range(1, 17) if not why_not_sharded(config, n))
        raise Refusal(f"-tp {size} does not suit this model: {reason}. It allows -tp {others}.")


class Sharding:
    """Computes one rank's slices of a model that is sharded over `size` ranks."""

    def __init__(self, config: PreTrainedConfig, rank: int, size: int) -> None:
        check_sharded(config, size)
        self._rank, self._size, self._plan = rank, size, _plan(config)
        self._text = config.get_text_config()

    def group(self, name: str) -> int:
        """The query heads for each KV head on this rank, in the layer that has this module."""
        kv_heads = max(self._kv_heads(name) // self._size, 1)
        return self._text.num_attention_heads // self._size // kv_heads

    def channels(self) -> list[slice]:
        """This rank's parts of a Gated DeltaNet's queries, keys and values, laid end to end."""
        parts, first = [], 0
        for length in delta_shape(self._text).sections:
            own = self.span(length)
            parts.append(slice(first + own.start, first + own.stop))
            first += length
        return parts

    def span(self, length: int) -> slice:
        """This rank's slice of `length`. The last rank's is short if the ranks don't divide it."""
        each = -(-length // self._size)
        return slice(self._rank * each, min((self._rank + 1) * each, length))

    def blocks(self, length: int, block: int) -> slice:
        """This rank's slice, in whole blocks. All ranks get as many, even past the end."""
        each = -(-length // (block * self._size))
        return slice(self._rank * each, (self._rank + 1) * each)

    def splits_inputs(self, name: str) -> bool:
        """Whether this linear layer is row-parallel whenever there are several ranks."""
        return self._plan.get(_within_layer(name)) == "rowwise"

    def shard(self, name: str, outputs: int, inputs: int) -> WeightShard:
        if self._size == 1 or (within := _within_layer(name)) not in self._plan:
            return WeightShard()
        if self.splits_inputs(name):
            return WeightShard(columns=self.span(inputs))
        if within.endswith("in_proj_qkv"):
            queries, *others = self.channels()
            return WeightShard(queries, more_rows=tuple(others))
        if within.endswith(("k_proj", "v_proj")) and self._size > (heads := self._kv_heads(name)):
            # A KV head is replicated on every rank that has one of its query heads.
            head, each = self._rank * heads // self._size, outputs // heads
            return WeightShard(slice(head * each, (head + 1) * each))
        return WeightShard(self.span(outputs))

    def _kv_heads(self, name: str) -> int:
        layers = re.findall(r"layers\.(\d+)\.", name)
        return count_kv_heads(self._text, int(layers[-1]) if layers else 0)


def _within_layer(name: str) -> str:
    return re.sub(r".*layers\.\d+\.", "", name)
