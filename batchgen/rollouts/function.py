"""Imports the user's function, and holds its results to its return annotation."""

import inspect
import json
import linecache
import math
import sys
import traceback
import typing
from functools import partial
from itertools import product
from pathlib import Path
from types import ModuleType, NoneType, SimpleNamespace, UnionType
from typing import Any

import msgspec

from batchgen.rollouts.wire import Source

MODULE = "__rollout__"
OWN_FOLDER = str(Path(__file__).parent)
MOST_ERROR_CHARACTERS = 4000
MOST_RESULT_BYTES = 2**26
BINARY = (bytes, bytearray, memoryview)  # which msgspec would turn into base64 text


class Unusable(Exception):
    """The function, or what it returned, can't be used. The message needs no traceback."""


class RolloutFunction:
    """`call` is the function itself, and `result_schema` its annotation without the None."""

    def __init__(self, source: Source) -> None:
        name, module = source.function, _import(source)
        self.call = typing.cast(Any, getattr(module, name, None))
        if not any(map(inspect.iscoroutinefunction, layers := _layers(self.call))):
            found = [key for key, v in vars(module).items() if inspect.iscoroutinefunction(v)]
            raise Unusable(f"it has no `async def {name}`. It has: {', '.join(found) or 'none'}.")
        try:
            inspect.signature(self.call, follow_wrapped=False).bind("row", "llm")
        except TypeError as error:
            raise Unusable(f"{name} must take two arguments, the row and the LLM.") from error
        returns = _return_type(self.call, getattr(layers[-1], "__globals__", vars(module)))
        is_union = typing.get_origin(returns) in (typing.Union, UnionType)
        kinds = [
            k for k in (typing.get_args(returns) if is_union else [returns]) if k is not NoneType
        ]
        if not kinds:
            raise Unusable(
                f"{name} needs a return annotation, which gives the output's columns: a TypedDict "
                "or a dataclass, str, or list[batchgen.Message]. A decorator needs functools.wraps."
            )
        self._type: Any = typing.Union[*kinds]
        self.result_schema = json.dumps(_without_prose(_schema_of(self._type, name)))

    def encode(self, value: Any) -> str:
        """The result as JSON. Raises Unusable rather than change or leave out any of it."""
        try:
            given = msgspec.to_builtins(value, builtin_types=BINARY, enc_hook=_from_array)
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


def _layers(function: Any) -> list[Any]:
    """A function, and each that it wraps as a partial or through a decorator."""
    inner = function.func if isinstance(function, partial) else getattr(function, "__wrapped__", 0)
    return [function, *_layers(inner)] if inner else [function]


def _return_type(function: Any, names: dict[str, Any]) -> Any:
    """The arguments' annotations stay unread: they may name what only a type checker imports."""
    if (written := inspect.signature(function).return_annotation) is inspect.Signature.empty:
        return NoneType
    holder = SimpleNamespace(__annotations__={"return": written})
    return typing.get_type_hints(holder, names, include_extras=True)["return"]


def _schema_of(returned: Any, name: str) -> dict[str, Any]:
    refused, classes = f"{name} returns a type that can't be stored", _classes_in(returned, set())
    for kind in classes:
        if issubclass(kind, BINARY):
            raise Unusable(f"{refused}: {kind.__name__}. Decode it, and return str.")
        if hasattr(kind, "model_dump") or hasattr(kind, "_fields"):
            method = "model_dump" if hasattr(kind, "model_dump") else "_asdict"
            raise Unusable(
                f"{refused}: {kind.__name__}. Annotate it with a TypedDict that has the same "
                f"keys, and return the value's {method}()."
            )
    try:
        schema = msgspec.json.schema(returned)
    except TypeError as error:
        raise Unusable(f"{refused}: {error}") from error
    # msgspec sorts a TypedDict's keys, while columns should come as they were declared.
    for kind, found in product(classes, schema.get("$defs", {}).values()):
        keys, properties = typing.get_type_hints(kind), found.get("properties", {})
        if found.get("title") == kind.__name__ and keys and properties.keys() == keys.keys():
            found["properties"] = {key: properties[key] for key in keys}
    return schema


def _from_array(value: Any) -> Any:
    """NumPy's and torch's scalars and arrays."""
    if not hasattr(value, "tolist"):
        raise TypeError(f"{type(value).__name__} is none of JSON's types")
    return value.tolist()


def _classes_in(kind: Any, found: set[type]) -> set[type]:
    """Add the classes that a type is made of."""
    if isinstance(kind, type) and kind not in found:
        found.add(kind)
        parts = [] if hasattr(kind, "model_dump") else list(typing.get_type_hints(kind).values())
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
    """msgspec would drop a key that the type lacks, write NaN as null and bytes as base64."""
    if isinstance(given, BINARY):
        raise ValueError(f"bytes must be decoded - at `{path}`")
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
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [f for f in report.stack if not f.filename.startswith(OWN_FOLDER)]
    lines = f"{type(error).__name__}: {report}".removesuffix(": ").splitlines()
    trace = "".join(report.format()).rstrip()[-MOST_ERROR_CHARACTERS:]
    return _storable(f"{lines[0][:500]}\n{trace}")


def _storable(text: str) -> str:
    return text.encode(errors="backslashreplace").decode()
