"""`Setting`, which declares one setting, and the kinds of value that settings take."""

import json
import math
import re
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, Generic, TypeVar, dataclass_transform

import click

from batchgen.errors import Refusal

Given = TypeVar("Given")
Value = TypeVar("Value")

COUNT = click.IntRange(1, 2**31 - 1)
SIZE_UNITS = {"": 1} | {
    letter: base**power
    for letters, base in (("kmgt", 1000), ("KMGT", 1024))
    for power, letter in enumerate(letters, 1)
}


class Setting(Generic[Given, Value]):
    """A dataclass field that is also a flag, a job-file key and a Python keyword of the same name.

    It is a descriptor, so a value is checked and converted from `Given` to `Value` wherever it
    comes from. `kind` is a click type, `bool` for a switch, or a function that parses text. A
    setting whose default is () may be repeated.
    """

    def __init__(
        self, default: Any, kind: Any, help: str, metavar: str | None = None, alias: str = ""
    ) -> None:
        self.default, self.help, self.metavar, self.alias = default, help, metavar, alias
        self.is_switch, self.repeats = kind is bool, default == ()
        self.kind = click.types.convert_type(kind)

    def __set_name__(self, owner: type, name: str) -> None:
        self.name, self.flag = name, flag_of(name)

    def __set__(self, settings: object, value: Given | None) -> None:
        # A dataclass passes the descriptor itself for an argument that was left out.
        unset = value is None or value is self
        vars(settings)[self.name] = self.default if unset else self._convert(value)

    if TYPE_CHECKING:
        # At run time, Python finds the value in the instance's own dictionary.
        def __get__(self, settings: object, owner: type) -> Value: ...

    def _convert(self, value: Any) -> Any:
        items = items_of(self.name, value, many=self.repeats or self.kind is COMMA_LIST)
        texts = [json.dumps(item) if isinstance(item, dict) else f"{item}" for item in items]
        if self.kind is COMMA_LIST:
            return ",".join(texts)
        try:
            values = tuple(map(self.kind, texts))
        except click.BadParameter as error:
            raise Refusal(f"Invalid value for '{self.flag}': {error.message}") from error
        return values if self.repeats else values[0]


def items_of(name: str, value: Any, many: bool = False) -> list[Any]:
    """A Python caller may give one value or a list. Without `many`, the list must hold one."""
    items = list(value) if isinstance(value, list | tuple) else [value]
    if len(items) != 1 and not many:
        raise Refusal(f"{name!r} takes one value, not a list.")
    return items


def switch(help: str) -> Setting[bool, bool]:
    return Setting(False, bool, help)


@dataclass_transform(kw_only_default=True, field_specifiers=(field,))
def settings_class(cls: type[Value]) -> type[Value]:
    """A frozen dataclass. mypy isn't told so, or it would mistype inherited descriptors."""
    return dataclass(frozen=True, kw_only=True)(cls)


def declared(*groups: type) -> list[Setting[Any, Any]]:
    """The settings of these dataclasses."""
    return [f.default for group in groups for f in fields(group) if isinstance(f.default, Setting)]


def changed(settings: object) -> dict[str, Any]:
    """A group's values that are not its defaults."""
    values = vars(settings)
    return {s.name: values[s.name] for s in declared(type(settings)) if values[s.name] != s.default}


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


class FiniteRange(click.FloatRange):
    name = "float"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        if not math.isfinite(number):
            self.fail(f"{value} is not a finite number.", param, ctx)
        return number


def size(text: str) -> int:
    """As in vLLM, 4G is 4 * 2**30 and 4g is 4 * 10**9."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgtKMGT]?)", str(text))
    if match is None or (number := int(float(match[1]) * SIZE_UNITS[match[2]])) < 1:
        raise ValueError(f"{text!r} is not a size such as 500000, 512M or 4G.")
    return number


def size_or_zero(text: str) -> int:
    return 0 if str(text) == "0" else size(text)


def device(text: str) -> str:
    if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", text):
        raise ValueError(f"{text!r} is not auto, cpu, cuda or cuda:N. AMD GPUs are cuda too.")
    return text


def text(value: str) -> str:
    if not value:
        raise ValueError("it can't be empty.")
    return value


def one_of(*names: str) -> click.Choice[str]:
    return click.Choice(names)


# Names with commas between them. From Python it may also be given as a list.
COMMA_LIST = click.types.StringParamType()
