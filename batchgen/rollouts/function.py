"""Imports the user's function, and holds its results to its return annotation."""

import inspect
import json
import linecache
import math
import sys
import traceback
import typing
from pathlib import Path
from types import ModuleType, NoneType, UnionType
from typing import Any

import msgspec

from batchgen.rollouts.wire import Source

MODULE = "__rollout__"
MOST_ERROR_CHARACTERS = 4000
MOST_RESULT_BYTES = 2**26


class Unusable(Exception):
    """The function, or what it returned, can't be used. The message needs no traceback."""


class RolloutFunction:
    """`call` is the function itself, and `result_schema` its annotation without the None."""

    def __init__(self, source: Source) -> None:
        name, module = source.function, _import(source)
        if not inspect.iscoroutinefunction(function := getattr(module, name, None)):
            found = [key for key, v in vars(module).items() if inspect.iscoroutinefunction(v)]
            raise Unusable(f"it has no `async def {name}`. It has: {', '.join(found) or 'none'}.")
        self.call = function
        try:
            inspect.signature(function).bind("row", "llm")
        except TypeError as error:
            raise Unusable(f"{name} must take two arguments, the row and the LLM.") from error
        returns = typing.get_type_hints(function, include_extras=True).get("return", NoneType)
        is_union = typing.get_origin(returns) in (typing.Union, UnionType)
        kinds = [
            k for k in (typing.get_args(returns) if is_union else [returns]) if k is not NoneType
        ]
        if not kinds:
            raise Unusable(
                f"{name} needs a return annotation, which gives the output's columns: a TypedDict "
                "or a dataclass, str, or list[batchgen.Message]."
            )
        self._type: Any = typing.Union[*kinds]
        try:
            schema = msgspec.json.schema(self._type)
        except TypeError as error:
            raise Unusable(f"{name} returns a type that can't be stored: {error}") from error
        # msgspec sorts a TypedDict's keys, while columns should come as they were declared.
        for kind in _classes_in(self._type, set()):
            keys = list(typing.get_type_hints(kind))
            for found in schema.get("$defs", {}).values():
                if found.get("title") == kind.__name__ and found.get("properties", {}).keys() == {
                    *keys
                }:
                    found["properties"] = {key: found["properties"][key] for key in keys}
        self.result_schema = json.dumps(_without_prose(schema))

    def encode(self, value: Any) -> str:
        """The result as JSON. Raises Unusable rather than change or leave out any of it."""
        try:
            given = msgspec.to_builtins(value)
            stored = msgspec.to_builtins(msgspec.convert(given, self._type))
            _check_whole(given, stored, "$")
            data = msgspec.json.encode(stored)
        except (
            msgspec.MsgspecError,
            TypeError,
            ValueError,
            OverflowError,
            RecursionError,
        ) as error:
            raise Unusable(f"the rollout's result does not fit its annotation: {error}") from error
        if len(data) > MOST_RESULT_BYTES:
            raise Unusable(f"the rollout's result is over {MOST_RESULT_BYTES >> 20} MiB, the limit")
        return data.decode()


def _import(source: Source) -> ModuleType:
    """As a script would be: the modules beside it can be imported, and tracebacks quote it."""
    module = sys.modules[MODULE] = ModuleType(MODULE)
    module.__file__ = source.path
    sys.path.insert(0, str(Path(source.path).parent))
    linecache.cache[source.path] = (0, None, source.text.splitlines(True), source.path)
    exec(compile(source.text, source.path, "exec", dont_inherit=True), vars(module))
    return module


def _classes_in(kind: Any, found: set[type]) -> set[type]:
    """Add the annotated classes that a type is made of."""
    if isinstance(kind, type) and getattr(kind, "__annotations__", None) and kind not in found:
        found.add(kind)
        parts = list(typing.get_type_hints(kind).values())
    else:
        parts = list(typing.get_args(kind))
    for part in parts:
        _classes_in(part, found)
    return found


def _without_prose(schema: Any, keys_are_names: bool = False) -> Any:
    """A docstring decides no column, so changing one must not change the schema."""
    if isinstance(schema, list):
        return [_without_prose(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    return {
        key: _without_prose(value, not keys_are_names and key in ("properties", "$defs"))
        for key, value in schema.items()
        if keys_are_names or key not in ("description", "title", "default")
    }


def _check_whole(given: Any, stored: Any, path: str) -> None:
    """msgspec would drop a key that the type lacks, and write NaN as null."""
    if isinstance(given, float) and not math.isfinite(given):
        raise ValueError(f"{given} is no JSON number - at `{path}`")
    if isinstance(given, dict) and isinstance(stored, dict):
        for key, value in given.items():
            if key not in stored:
                raise ValueError(f"Object has an unknown field `{key}` - at `{path}`")
            _check_whole(value, stored[key], f"{path}.{key}")
    elif isinstance(given, list | tuple) and isinstance(stored, list | tuple):
        for index, pair in enumerate(zip(given, stored, strict=False)):
            _check_whole(*pair, f"{path}[{index}]")


def describe_error(error: BaseException) -> str:
    """The exception on the first line, and then its traceback without batchgen's own frames."""
    if isinstance(error, Unusable):
        return _storable(str(error))
    report, own = traceback.TracebackException.from_exception(error), str(Path(__file__).parent)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(own)]
    lines = f"{type(error).__name__}: {error}".removesuffix(": ").splitlines()
    trace = "".join(report.format()).rstrip()[-MOST_ERROR_CHARACTERS:]
    return _storable(f"{lines[0][:500]}\n{trace}")


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
