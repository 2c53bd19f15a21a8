"""The ways in which people write a rollout's function, its annotation and its result."""

import asyncio
import json
import sys

import pytest

from batchgen.rollouts.function import MODULE, RolloutFunction, Unusable
from batchgen.rollouts.wire import Source
from batchgen.store.json_types import arrow_type, misfit

HEADER = """
from __future__ import annotations
import functools
from typing import *
import numpy as np

class Pair(TypedDict):
    b: int
    a: NotRequired[float]

class Empty(TypedDict):
    pass

def logged(function):
    @functools.wraps(function)
    def wrapper(row, llm):
        return function(row, llm, 2)
    return wrapper
"""
PAIR = "struct<b: int64, a: double>"
JSON = "extension<arrow.json>"


@pytest.fixture
def load(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setitem(sys.modules, MODULE, None)
    return lambda code: RolloutFunction(Source("roll.py", HEADER + code, "roll"))


def returning(annotation, value):
    return f"async def roll(row: OnlyForMypy, llm) -> {annotation}: return {value}"


@pytest.mark.parametrize(
    ("code", "kind", "stored"),
    [
        (returning("dict", "{'a': (1, None)}"), JSON, {"a": [1, None]}),
        (returning("Empty", "{}"), JSON, {}),
        (returning("Optional[Pair]", "{'b': 1}"), PAIR, {"b": 1}),
        (returning("Pair", "{'b': np.int64(1), 'a': np.float64(2)}"), PAIR, {"b": 1, "a": 2.0}),
        (returning("bool", "np.bool_(True)"), "bool", True),
        (returning("list[int]", "np.arange(2)"), "list<item: int64>", [0, 1]),
        (returning("tuple[str, str]", "'a', 'b'"), "list<item: string>", ["a", "b"]),
        ("@logged\nasync def roll(row, llm, b) -> Pair: return {'b': b}", PAIR, {"b": 2}),
        (
            "async def f(row, llm, b) -> Pair: return {'b': b}\nroll = functools.partial(f, b=3)",
            PAIR,
            {"b": 3},
        ),
    ],
)
def test_a_result_is_stored_with_its_annotation_s_type(load, code, kind, stored):
    function = load(code)
    text, found = function.encode(asyncio.run(function.call({}, None))), function.result_schema
    assert (str(arrow_type(found)), json.loads(text)) == (kind, stored)
    assert misfit(text, arrow_type(found)) is None


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("import pydantic\nclass T(pydantic.BaseModel): a: int", r"TypedDict .* model_dump\(\)"),
        ("class T(NamedTuple): a: int", r"TypedDict .* _asdict\(\)"),
        ("class T(TypedDict): a: bytes", "Decode it"),
    ],
)
def test_a_type_that_would_lose_its_form_is_refused_with_a_remedy(load, definition, message):
    with pytest.raises(Unusable, match=message):
        load(f"{definition}\n{returning('list[T]', [])}")


def test_bytes_never_become_base64(load):
    with pytest.raises(Unusable, match=r"must be decoded - at `\$.output`"):
        load(returning("dict", None)).encode({"output": b"42"})
