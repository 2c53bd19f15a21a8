"""The settings that a row gives itself. A null or empty cell leaves the job's value."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from batchgen.config import Recipe, Sampling
from batchgen.job.chats import BadPrompt


class RowSettings(NamedTuple):
    max_tokens: int
    sampling: Sampling
    seed: int | None


def read_settings(recipe: Recipe, cells: dict[str, Any]) -> RowSettings:
    max_tokens = _number(cells, recipe.max_tokens_column, 1, 2**31 - 1, whole=True)
    temperature = _number(cells, recipe.temperature_column, 0, math.inf, whole=False)
    seed = _number(cells, recipe.seed_column, -(2**63), 2**63 - 1, whole=True)
    sampling = recipe.sampling
    if temperature is not None:
        sampling = replace(sampling, temperature=temperature)
    return RowSettings(max_tokens or recipe.max_tokens, sampling, seed)


def _number(cells: dict[str, Any], column: str | None, low: float, high: float, whole: bool) -> Any:
    """CSV gives text, and pandas turns a column of integers with gaps into floats and NaN."""
    if column is None or (cell := cells[column]) is None or not (text := str(cell).strip()):
        return None
    try:
        number = int(text.removesuffix(".0")) if whole and text != "nan" else float(text)
    except ValueError:
        number = math.inf
    if number != number:
        return None
    if abs(number) == math.inf or not low <= number <= high:
        wanted = f"a whole number from {low} to {high}" if whole else f"a number of at least {low}"
        raise BadPrompt(f"column {column!r} holds {text[:40]!r}, which is not {wanted}")
    return number
