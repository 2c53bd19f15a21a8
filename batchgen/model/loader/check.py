"""Compares a rank's loaded weights with the checkpoint, without the code that loaded them.

transformers chooses the files and names their tensors, and safetensors reads a few rows of each.
Where a shard begins follows from its shape alone. Only an adapter's arithmetic is the loader's.
"""

import math
import random
from collections import defaultdict
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor
from transformers import PreTrainedModel, modeling_utils
from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

from batchgen.distributed.group import Ranks
from batchgen.errors import Refusal
from batchgen.model.cache import delta_shape
from batchgen.model.checkpoint import Checkpoint
from batchgen.model.experts import Experts
from batchgen.model.linear import Projection
from batchgen.model.loader.lora import ChangeFinder, Changes, ReadRows
from batchgen_kernels import fp8, mxfp4
from batchgen_kernels.matmul import Matrix

SAMPLED_ROWS = 4  # in each matrix. They are consecutive, so that they take one read
# e4m3 has three bits of fraction, and its smallest step is 2**-9.
FP8_ROUNDING, FP8_STEP = 2**-4, 2**-9
SUM_ERROR = 1e-5  # of a merge in float32, as a share of the largest weight


class Stored(NamedTuple):
    shape: tuple[int, ...]
    read: ReadRows  # in float32

    def every(self, first: int, step: int, count: int) -> "Stored":
        """`count` of the rows, at equal steps."""

        def read(rows: slice) -> Tensor:
            return self.read(slice(first + step * rows.start, first + step * rows.stop))[::step]

        return Stored((count, *self.shape[1:]), read)


def _open(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return safe_open(path, "pt")
    return modeling_utils.load_state_dict(path)


class Reference:
    """A checkpoint as transformers' `from_pretrained` sees it. Nothing is read until it is used."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._names = names = checkpoint.names
        self._open = lru_cache(4)(_open)
        self._paths = {key: p for p in _files(checkpoint) for key in self._open(p).keys()}  # noqa: SIM118
        converters = [c for c in names.conversions if isinstance(c, WeightConverter)]
        renamings = [c for c in names.conversions if not isinstance(c, WeightConverter)]
        self._prefix = prefix = names.skeleton.base_model_prefix
        order = {pattern: i for c in converters for i, pattern in enumerate(c.source_patterns)}
        self._keys: dict[str, str] = {}
        # For a weight that is joined from others: by its part (gate or up), each expert's key.
        self.joined: dict[str, dict[int, list[str]]] = defaultdict(lambda: defaultdict(list))
        for key in sorted(self._paths, key=dot_natural_key):
            name, pattern = rename_source_key(key, renamings, converters, prefix, names.weights)
            if name not in names.weights and key in names.weights:
                name, pattern = key, None
            if pattern is None:
                self._keys.setdefault(name, key)
            else:
                self.joined[name][order[pattern]].append(key)
        self._adapter, self._changes = checkpoint.adapter, Changes({}, {})
        if self._adapter is not None:
            base = set(map(names.rename, self._paths))
            self._changes = ChangeFinder(self._adapter, names, base).find()

    def key(self, name: str) -> str | None:
        pair = (self._names.embedding, self._names.head)
        others = pair if self._names.tied and name in pair else ()
        tried = (name, name.removeprefix(f"{self._prefix}."), *others)
        return next((self._keys[each] for each in tried if each in self._keys), None)

    def weight(self, name: str) -> Stored | None:
        key = self.key(name)
        return None if key is None else self._adapted(name, self._stored(key))

    def experts(self, name: str, expert: int, gpt_oss: bool) -> list[Stored]:
        """One expert's gate and up matrices, or its down matrix. Empty if they are not stored."""
        if name in self.joined:
            keys = (keys[expert] for _, keys in sorted(self.joined[name].items()))
            return [self._adapted(self._names.rename(key), self._stored(key)) for key in keys]
        if key := self.key(f"{name}_blocks"):
            pairs = self._tensor(key)[expert].flatten(1)
            exponents = self._tensor(f"{key.removesuffix('blocks')}scales")[expert]
            shape = (len(pairs), 2 * pairs.shape[1])
            whole = Stored(shape, lambda rows: mxfp4.decode(pairs[rows], exponents[rows]))
        elif key := self.key(name):
            whole = self._stored(key, expert, gpt_oss, name)
        else:
            return []
        if name.endswith("down_proj"):
            return [whole]
        half = whole.shape[0] // 2
        return [whole.every(i if gpt_oss else i * half, 1 + gpt_oss, half) for i in range(2)]

    def _tensor(self, key: str, path: Path | None = None) -> Tensor:
        file = self._open(path or self._paths[key])
        return file[key] if isinstance(file, dict) else file.get_tensor(key)

    def _stored(
        self, key: str, expert: int | None = None, transposed: bool = False, name: str = ""
    ) -> Stored:
        tensor, scale = self._tensor(key), None
        if name in self._changes.replacements:
            tensor = self._tensor(*self._changes.replacements[name][::-1])
        scales = [key + end for end in ("_scale", "_scale_inv") if key + end in self._paths]
        if scales and tensor.element_size() == 1:
            scale = self._tensor(scales[0])
        if expert is not None:
            tensor = tensor[expert].T if transposed else tensor[expert]
            scale = None if scale is None else scale[expert]
        return _readable(tensor, scale)

    def _adapted(self, name: str, stored: Stored) -> Stored:
        if (location := self._changes.replacements.get(name)) is not None:
            stored = _readable(self._tensor(location.key, location.path), None)
        if (update := self._changes.updates.get(name)) is None:
            return stored
        return Stored(stored.shape, lambda rows: update.apply(stored.read, rows))


def _files(checkpoint: Checkpoint) -> list[Path]:
    explicit = getattr(checkpoint.config, "transformers_weights", None)
    try:
        files, _ = modeling_utils._get_resolved_checkpoint_files(
            checkpoint.base.folder, None, None, None, None, False, explicit
        )
    except (OSError, KeyError, ValueError):
        # transformers has no opinion of a folder without an index, or of an index without metadata.
        return checkpoint.weight_files
    return [Path(file) for file in files]


def _readable(tensor: Tensor, scale: Tensor | None) -> Stored:
    tensor = torch.atleast_1d(tensor)

    def read(rows: slice) -> Tensor:
        if scale is None:
            return tensor[rows].float()
        grid = scale if scale.dim() == 2 else scale.reshape(-1, 1)
        # A stored block's sides are powers of two, and the last block may be partial.
        sides = zip(tensor.shape, grid.shape, strict=True)
        height, width = (2 ** math.ceil(math.log2(length / count)) for length, count in sides)
        return tensor[rows].float() * _spread(grid, tensor.shape, rows, height, width)

    return Stored(tuple(tensor.shape), read)


def _spread(grid: Tensor, shape: torch.Size, rows: slice, height: int, width: int) -> Tensor:
    """The scale of each weight in some rows, from one scale for each block."""
    owners = torch.arange(shape[0])[rows] // height
    return grid.cpu()[owners].float()[:, torch.arange(shape[1]) // width]


class Comparison:
    def __init__(self, module: PreTrainedModel, reference: Reference, ranks: Ranks) -> None:
        self._module, self._reference, self._ranks = module, reference, ranks
        self._random = random.Random(ranks.rank)
        # transformers itself reports what is missing from a model that it has filled.
        self._streamed = any(isinstance(child, Projection) for child in module.modules())

    def differences(self) -> Iterator[str]:
        for name, child in self._module.named_modules():
            if isinstance(child, Experts):
                for part, matrix in zip(("gate_up_proj", "down_proj"), child.matrices, strict=True):
                    if not self._experts_match(f"{name}.{part}", matrix):
                        yield f"{name}.{part}"
                continue
            held = {key: Matrix(w.data) for key, w in child.named_parameters(recurse=False)}
            if isinstance(child, Projection):
                held = {"weight": child.matrix}
                whole = self._reference.weight(f"{name}.weight")
                # Of the ranks whose outputs are summed, only the first adds the bias.
                summed = self._ranks.rank and whole and whole.shape[1] != child.matrix.inputs
                if child.bias is not None and summed and child.bias.any():
                    yield f"{name}.bias"
                elif child.bias is not None and not summed:
                    held["bias"] = Matrix(child.bias)
            for key, matrix in held.items():
                if not self._weight_matches(full_name := f"{name}.{key}".lstrip("."), matrix):
                    yield full_name

    def _weight_matches(self, name: str, matrix: Matrix) -> bool:
        if (stored := self._reference.weight(name)) is None:
            return not self._streamed
        held = matrix._replace(weight=torch.atleast_1d(matrix.weight))
        if name.endswith(("linear_attn.in_proj_qkv.weight", "linear_attn.conv1d.weight")):
            return self._sections_match(held, stored)
        starts = list(map(self._start, stored.shape, held.weight.shape))
        return self._matches(held, stored, starts[0], sum(starts[1:2]))

    def _sections_match(self, held: Matrix, stored: Stored) -> bool:
        """A rank has its share of a Gated DeltaNet's queries, then of its keys and its values."""
        rank, size, first = self._ranks.rank, self._ranks.size, 0
        for length in delta_shape(self._module.config).sections:
            among = range(first // size, (first + length) // size)
            if not self._matches(held, stored, first + rank * len(among), 0, among):
                return False
            first += length
        return True

    def _start(self, whole: int, held: int) -> int:
        """Where this rank's `held` of `whole` rows or columns begin."""
        rank, size = self._ranks.rank, self._ranks.size
        if held * size < whole + size:
            return rank * held
        # There are fewer pieces than ranks, so neighbours hold the same one.
        return rank * (whole // held) // size * held

    def _experts_match(self, name: str, matrix: Matrix) -> bool:
        expert = self._random.randrange(len(matrix.weight))
        weight, scale = (
            matrix.weight[expert],
            None if matrix.scale is None else matrix.scale[expert],
        )
        parts = self._reference.experts(name, expert, self._module.config.model_type == "gpt_oss")
        held, rank = Matrix(weight, scale), self._ranks.rank
        if len(parts) == 1:
            return self._matches(held, parts[0], 0, rank * held.inputs)
        half = len(weight) // 2
        return bool(parts) and all(
            self._matches(held, part, rank * half, 0, range(i * half, (i + 1) * half))
            for i, part in enumerate(parts)
        )

    def _matches(
        self, held: Matrix, stored: Stored, top: int, left: int, among: range | None = None
    ) -> bool:
        """Whether the rows `among` those of `held` are `stored` from row `top` and column `left`.

        Anything past the end of `stored` is padding.
        """
        among = among or range(len(held.weight))
        if (count := min(len(among), stored.shape[0] - top)) <= 0:
            return True
        taken = count if held.weight.dim() == 1 else min(count, SAMPLED_ROWS)
        first = self._random.randrange(count - taken + 1)
        expected = stored.read(slice(top + first, top + first + taken))
        found, rounding, step = _values(held, slice(among[first], among[first] + taken))
        if found.dim() > 1:
            expected = expected[:, left : left + found.shape[1]]
            found = found[:, : expected.shape[1]]
        if not expected.numel():
            return True
        if not held.weight.element_size() > 1:
            rounding += torch.finfo(self._module.dtype).eps
        elif held.weight.is_floating_point():
            expected = expected.to(held.weight.dtype).float()
        slack = step + SUM_ERROR * float(expected.nan_to_num(0, 0, 0).abs().max())
        return bool(torch.isclose(found, expected, rounding, slack, equal_nan=True).all())


def _values(held: Matrix, rows: slice) -> tuple[Tensor, float, float]:
    """Some rows in float32 on the CPU, and the relative and the absolute error of their format."""
    weight, scale, _ = held
    if scale is None:
        info = torch.finfo(weight.dtype if weight.is_floating_point() else torch.float32)
        return weight[rows].cpu().float(), info.eps, info.tiny * info.eps
    bits = weight.view(torch.uint8)[rows].cpu()
    if held.format == "mxfp4":
        return mxfp4.decode(bits, scale[rows].cpu()), 0.0, 0.0
    height, width = len(weight) // len(scale), weight.shape[1] // scale.shape[1]
    # The scales of e4m3fnuz weights also make up for the inputs, which it reads at half value.
    factors = _spread(scale, weight.shape, rows, height, width)
    factors /= 2 if weight.dtype == torch.float8_e4m3fnuz else 1
    values = fp8.decode(bits.view(weight.dtype)) * factors
    return values, FP8_ROUNDING, FP8_STEP * float(factors.max())


def check_weights(module: PreTrainedModel, checkpoint: Checkpoint, ranks: Ranks) -> None:
    """Refuse a module that does not hold its rank's part of what transformers would load."""
    if name := next(Comparison(module, Reference(checkpoint), ranks).differences(), None):
        raise Refusal(
            f"On rank {ranks.rank}, {name} is not what transformers finds in "
            f"{checkpoint.base.folder}. Check that nothing is writing to that folder, or save the "
            "model again in a new one."
        )
