"""Tunes the matmuls that torch hands to rocBLAS or hipBLASLt, with torch's TunableOp.

It takes seconds for each shape and number of tokens, so only `batchgen tune` searches.
"""

import logging
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.cuda import tunable

from batchgen.engine.capacity import Capacity
from batchgen.model.paged import PagedModel
from batchgen.tuning.cache import TuningCache
from batchgen.tuning.search import Clock, Tuner
from batchgen_kernels.checks import Checks
from batchgen_kernels.checks.base import TOLERANCE
from batchgen_kernels.matmul import MatmulShape

log = logging.getLogger(__name__)

PREFIX = "library matmuls"
LARGE_CLASS_WIDTH = 512
# Padding must speed up the matmuls by this much, since it only slows the other kernels down.
LEAST_GAIN_FROM_PADDING = 1.03
SOLUTION_MILLISECONDS = 5


class LibraryTuning(NamedTuple):
    """TunableOp's solutions for a model, and the token counts to pad large steps to."""

    rows: Sequence[Sequence[Any]] = ()  # of TunableOp's CSV file
    large_sizes: Sequence[int] = ()  # empty if padding doesn't pay

    def __str__(self) -> str:
        tuned = sum(row[0] != "Validator" for row in self.rows)
        padding = "padded" if self.large_sizes else "not padded"
        return f"{tuned} solutions from TunableOp; large steps are {padding}"


def entry_name(model: PagedModel) -> str:
    shapes = ", ".join(map(str, _shapes(model)))
    return f"{PREFIX}, {shapes}, {str(model.dtype).removeprefix('torch.')}"


def use(tuning: LibraryTuning) -> None:
    """Make torch launch these solutions, and search for no others."""
    # A user who runs TunableOp by its own variables keeps it as they set it.
    if not tuning.rows or "PYTORCH_TUNABLEOP_ENABLED" in os.environ:
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "solutions.csv")
        path.write_text("".join(",".join(map(str, row)) + "\n" for row in tuning.rows))
        tunable.tuning_enable(False)
        tunable.set_filename(str(path))
        tunable.enable(True)
        if not tunable.read_file(str(path)):
            tunable.enable(False)
            log.warning("The tuned matmuls are for other libraries. Run `batchgen tune` again")


def search(
    model: PagedModel, capacity: Capacity, cache: TuningCache, tuner: Tuner, clock: Clock
) -> LibraryTuning:
    """Tune the model's matmuls, continuing from the cache, for as long as the tuner has time."""
    name, shapes = entry_name(model), _shapes(model)
    checks = Checks(model.kernels, model.device, model.dtype)
    tuning = LibraryTuning(*cache.read(name) or ())
    use(tuning)
    first = max(capacity.size_classes, default=capacity.step_tokens)
    large = [*range(first, capacity.step_tokens, LARGE_CLASS_WIDTH), capacity.step_tokens][1:]
    # Most steps are either full of prompts, or a full batch with a few drafts.
    graphed = sorted(capacity.size_classes, key=lambda size: abs(size - 1.1 * capacity.slots))

    with tempfile.TemporaryDirectory() as folder:
        # Otherwise torch writes its own copy into the working folder.
        tunable.set_filename(str(Path(folder, "solutions.csv")))
        tunable.set_max_tuning_duration(SOLUTION_MILLISECONDS)
        tunable.set_numerical_check_tolerances(True, *[TOLERANCE[model.dtype]] * 2)
        tunable.enable(True)
        tunable.tuning_enable(True)
        try:
            for tokens in dict.fromkeys([capacity.step_tokens, *graphed, *large]):
                log.info("Tuning the library's matmuls for %d tokens", tokens)
                for shape in shapes:
                    if not tuner.has_time():
                        return tuning
                    tuner.timed(checks.matmul_launcher(shape, tokens))
                    tuning = tuning._replace(rows=_rows())
                    cache.write(name, tuning)
        finally:
            tunable.tuning_enable(False)

    def seconds(sizes: Sequence[int]) -> float:
        # Leave out the LM head, which comes last and runs only on the logit rows.
        layer = [shape for shape in shapes if shape != model.matmuls[-1]]
        return sum(clock.measure(checks.matmul_launcher(s, n)) for s in layer for n in sizes)

    # Compare each padded size with the midpoint of the sizes that would be padded up to it.
    unpadded = [(low + high) // 2 + 1 for low, high in zip([first, *large], large, strict=False)]
    pays = seconds(unpadded) > LEAST_GAIN_FROM_PADDING * seconds(large)
    tuning = tuning._replace(large_sizes=large if pays else ())
    cache.write(name, tuning)
    return tuning


def _shapes(model: PagedModel) -> list[MatmulShape]:
    """The dense matmuls that may go to the library, including FP8 with a scale per row."""
    computes_fp8 = model.kernels.fp8_dtype(model.device) != torch.uint8
    dense = [shape for shape in model.matmuls if not (shape.experts or shape.has_block_scales)]
    return [shape for shape in dense if shape.is_library or computes_fp8]


def _rows() -> list[list[Any]]:
    validators = [["Validator", *pair] for pair in tunable.get_validators()]
    # torch's type annotation says one result, but it returns a tuple of them.
    results: Any = tunable.get_results()
    return validators + [list(result) for result in results]
