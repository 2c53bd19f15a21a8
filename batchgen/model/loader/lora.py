"""What a LoRA adapter does to each of its base's weights, as PEFT's forward pass has it.

That differs from PEFT's own merge for tied embeddings: a LoRA on one side leaves the other alone.
"""

import logging
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.pytorch_utils import Conv1D

from batchgen.model.adapter import Adapter
from batchgen.model.loader.files import Location, open_tensors
from batchgen.model.loader.skeleton import ModelNames

log = logging.getLogger(__name__)

# Weights are merged in float32, this many at a time.
BLOCK_WEIGHTS = 2**24
# A key is a module, the wrapper that PEFT put around it if any, and a part of that module.
KEY = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)"
    r"(?:\.token_adapter)?(?:\.(?P<wrapper>base_layer|original_module|modules_to_save))?"
    r"\.(?P<part>lora_[AB]\.(?:weight|bias)|lora_magnitude_vector(?:\.weight)?|[^.]+)"
)
TOKEN_ROWS = "trainable_tokens_delta"

ReadRows = Callable[[slice], Tensor]


@dataclass
class Update:
    """The change to one weight, in the orientation in which that is stored."""

    shape: tuple[int, ...]
    scaling: float = 1.0
    factors: tuple[Tensor, Tensor] | None = None  # [rows, rank] and [rank, columns]
    magnitude: Tensor | None = None  # DoRA's length for each output
    transposed: bool = False  # whether outputs are columns, as in an embedding or GPT-2's layers
    tokens: tuple[Tensor, Tensor] | None = None  # [count] row numbers, and their new values
    shift: Tensor | None = None  # added to a bias
    _column_norms: Tensor | None = None

    def merge(self, read: ReadRows, dtype: torch.dtype, device: torch.device) -> Tensor:
        merged = torch.empty(self.shape, dtype=dtype, device=device)
        for rows in row_blocks(self.shape):
            merged[rows] = self.apply(read, rows)
        return merged

    def apply(self, read: ReadRows, rows: slice) -> Tensor:
        """Some rows of the new weight in float32. `read` gives rows of the old one."""
        block = self._add(read, rows)
        if self.magnitude is None:
            return block
        magnitude = self.magnitude.to(block)
        if not self.transposed:
            return block.mul_((magnitude[rows] / block.norm(dim=1))[:, None])
        if self._column_norms is None:
            squares = [self._add(read, part).square_().sum(0) for part in row_blocks(self.shape)]
            self._column_norms = torch.stack(squares).sum(0).sqrt()
        return block.mul_(magnitude / self._column_norms)

    def _add(self, read: ReadRows, rows: slice) -> Tensor:
        block = read(rows).to(torch.float32, copy=True)
        if self.tokens is not None:
            ids, values = self.tokens
            inside = (ids >= rows.start) & (ids < rows.stop)
            block[ids[inside] - rows.start] = values[inside].to(block)
        if self.factors is not None:
            left, right = self.factors
            block.addmm_(left[rows].to(block), right.to(block), alpha=self.scaling)
        if self.shift is not None:
            block.add_(self.shift[rows].to(block), alpha=self.scaling)
        return block


def row_blocks(shape: tuple[int, ...]) -> Iterator[slice]:
    height = max(BLOCK_WEIGHTS // torch.Size(shape[1:]).numel(), 1)
    return (slice(start, min(start + height, shape[0])) for start in range(0, shape[0], height))


class Changes(NamedTuple):
    """By the model's names. A replacement comes first, if a weight has both."""

    replacements: dict[str, Location]
    updates: dict[str, Update]


def resize_vocabulary(config: PreTrainedConfig, adapter: Adapter) -> None:
    """An adapter that was trained with added tokens holds the whole resized embedding."""
    names = ModelNames(config)
    for key, shape in adapter.shapes.items():
        found = KEY.fullmatch(key)
        if (
            found
            and shape
            and names.rename(f"{found['module']}.{found['part']}") == names.embedding
        ):
            config.get_text_config().vocab_size = shape[0]


class ChangeFinder:
    """Gives every tensor of an adapter its place, or refuses the adapter.

    `base` has the names of the base's stored tensors.
    """

    def __init__(self, adapter: Adapter, names: ModelNames, base: Collection[str]) -> None:
        self._adapter, self._names = adapter, names
        self._tensors, self._updates = open_tensors(adapter.file), dict[str, Update]()
        pair = (names.embedding, names.head) if names.tied else ()
        self._known = {*base, *pair}
        # Both sides of a tie are one parameter, unless the base stores them apart.
        self._shared = () if all(name in base for name in pair) else pair

    def find(self) -> Changes:
        adapter, in_base, in_copy = self._adapter, dict[str, Location](), dict[str, Location]()
        parts: dict[str, dict[str, str]] = defaultdict(dict)
        for key in sorted(adapter.shapes):
            if (found := KEY.fullmatch(key)) is None:
                raise adapter.unusable(f"{key} belongs to no part of its base")
            module, wrapper, part = found.group("module", "wrapper", "part")
            if part.startswith("lora_") or part == TOKEN_ROWS:
                parts[module][part.removesuffix(".weight")] = key
                continue
            name, location = self._name(module, part, key), Location(adapter.file, key)
            self._expect(key, self._shape(name))
            if wrapper == "modules_to_save" or (wrapper is None and adapter.saves(module)):
                in_copy[name] = location
            else:
                in_base |= dict.fromkeys(self._shared if name in self._shared else [name], location)
        for module, keys in parts.items():
            if TOKEN_ROWS in keys:
                self._add_tokens(module, keys.pop(TOKEN_ROWS))
            if keys:
                self._add_lora(module, keys)
        names, updates = self._names, self._updates
        # Trained tokens reach a tied output layer too, unless it has its own or is a copy.
        if names.tied and names.head not in in_copy and names.embedding in updates:
            tokens = updates[names.embedding].tokens
            if tokens is not None and self._update(names.head).tokens is None:
                updates[names.head].tokens = tokens
        return Changes(in_base | in_copy, updates)

    def _add_lora(self, module: str, keys: dict[str, str]) -> None:
        adapter, options, first = self._adapter, self._adapter.options, min(keys.values())
        name = self._name(module, "weight", first)
        own_name, shape = name.removesuffix(".weight"), self._shape(name)
        aliases = [module, own_name]
        if options["ensure_weight_tying"] and name == self._names.head:
            aliases.append(self._names.embedding.removesuffix(".weight"))
        if len(shape) != 2 or not any(map(adapter.targets, aliases)):
            raise adapter.unusable(f"it holds {first}, though that is no matrix that it targets")
        layer = self._names.modules.get(own_name)
        transposed, rank = isinstance(layer, nn.Embedding | Conv1D), adapter.rank(module)
        outputs, inputs = shape[::-1] if transposed else shape
        a, b = (f"lora_{'embedding_' * isinstance(layer, nn.Embedding)}{side}" for side in "AB")
        shapes: dict[str, tuple[int, ...]] = {a: (rank, inputs), b: (outputs, rank)}
        for option, part in (("use_dora", "lora_magnitude_vector"), ("lora_bias", "lora_B.bias")):
            if options[option]:
                shapes[part] = (outputs,)
        if missing := shapes.keys() - keys.keys():
            raise adapter.unusable(f"it lacks {min(missing)} for {module}")
        if spare := keys.keys() - shapes.keys():
            raise adapter.unusable(f"it holds {keys[min(spare)]}, which its settings don't use")
        if rank < 1:
            raise adapter.unusable(f"its rank for {module} is {rank}")
        found = {part: self._expect(keys[part], wanted) for part, wanted in shapes.items()}
        update = self._update(name)
        update.factors = (found[a].T, found[b].T) if transposed else (found[b], found[a])
        update.scaling, update.transposed = adapter.scaling(module), transposed
        update.magnitude = found.get("lora_magnitude_vector")
        if options["lora_bias"]:
            bias = self._update(self._name(module, "bias", keys["lora_B.bias"]))
            bias.scaling, bias.shift = update.scaling, found["lora_B.bias"]

    def _add_tokens(self, module: str, key: str) -> None:
        ids = self._adapter.options["trainable_token_indices"]
        update = self._update(name := self._name(module, "weight", key))
        if isinstance(ids, dict):
            owners = (name.removesuffix(".weight"), self._names.embedding.removesuffix(".weight"))
            ids = next((v for o in owners for end, v in ids.items() if o.endswith(end)), None)
        if not isinstance(ids, list) or not all(i in range(update.shape[0]) for i in ids):
            raise self._adapter.unusable(
                f"its trainable_token_indices name no rows among the {update.shape[0]} of {module}"
            )
        values = self._expect(key, (len(ids), *update.shape[1:]))
        update.tokens = (torch.tensor(ids, dtype=torch.int64), values)

    def _name(self, module: str, part: str, key: str) -> str:
        name = self._names.rename(f"{module}.{part}")
        if name not in self._known or not self._shape(name):
            raise self._adapter.unusable(f"{key} belongs to no stored weight of its base")
        return name

    def _shape(self, name: str) -> tuple[int, ...]:
        """Empty if the model does not use such a weight."""
        weights = self._names.weights
        if name in weights:
            return tuple(weights[name].shape)
        # One expert's matrix, where the model stacks them all.
        found = re.fullmatch(r"(.+\.experts)\.(\d+)\.(\w+)\.weight", name)
        if found is None or (down := weights.get(f"{found[1]}.down_proj")) is None:
            return ()
        _, width, inner = down.shape
        return (width, inner) if found[3] in ("w2", "down_proj") else (inner, width)

    def _update(self, name: str) -> Update:
        return self._updates.setdefault(name, Update(self._shape(name)))

    def _expect(self, key: str, shape: tuple[int, ...]) -> Tensor:
        if (found := self._adapter.shapes[key]) != shape:
            raise self._adapter.unusable(
                f"{key} is {list(found)}, and by its settings and base should be {list(shape)}"
            )
        return self._tensors[key]


def check_adapter(adapter: Adapter, names: ModelNames, base: Collection[str]) -> None:
    """Refuse an adapter that does not fit its base, and warn of targets that it has no LoRA for."""
    changed = ChangeFinder(adapter, names, base).find().updates
    if adapter.options["target_modules"] in (None, "all-linear"):
        return
    kinds = nn.Linear | nn.Embedding | Conv1D
    layers = (name for name, layer in names.modules.items() if isinstance(layer, kinds))
    if missing := [n for n in layers if adapter.targets(n) and f"{n}.weight" not in changed]:
        log.warning(
            "%s has no weights for %d layers that it targets, such as %s",
            *(adapter.name, len(missing), missing[0]),
        )
