"""A prompt's template: sandboxed Jinja over a row's cells."""

import math
import random
import re
import sys
from collections.abc import Iterable, Sequence, Set
from typing import Any

from jinja2 import (
    Environment,
    StrictUndefined,
    Template,
    TemplateSyntaxError,
    Undefined,
    meta,
    nodes,
    pass_context,
)
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchgen.errors import Refusal
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.message_blocks import MessageBlocks, check_outside, has_blocks
from batchgen.prompts.special_tokens import MARK, SpecialTokens

ROW = "row"  # `row["a name"]` reaches a column whose name is no identifier
# The limits on one row. Steps are turns of a loop, and calls.
MOST_CHARACTERS, MOST_STEPS = 2**26, 2**24
CALL_STEPS = 16  # a call is about this much slower than a turn of a loop
# Hides the special tokens that the template itself spells, while those from cells are marked.
OWN_MARK = MARK[::-1]
# How a method or a generator prints. Its address differs from run to run.
ADDRESS = re.compile(r" at 0x[0-9a-f]{6,}>", re.IGNORECASE)


def draws(source: str) -> bool:
    """Whether a template uses `lipsum` or the `random` filter, which `map` takes by name."""
    try:
        tokens = Environment().lex(source if "random" in source or "lipsum" in source else "")
        code = " ".join(text for _, kind, text in tokens if kind not in ("data", "whitespace"))
    except TemplateSyntaxError:
        return False
    return bool(re.search(r"""(\||filter) random |map \( ["']random["']| lipsum \(""", code))


class Null(StrictUndefined):
    """A null cell. A template can test it or give it a default, but printing it is an error."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


def _printable(value: Any) -> Any:
    if value is None:
        raise BadPrompt("the prompt template prints a null value")
    return value


@pass_context  # so that Jinja never takes a draw from a constant list for a constant
def _draw(context: Context, items: Sequence[Any], salt: Any = None) -> Any:
    """The `random` filter. Of Python's draws, only `random()` is the same in every version.

    Each value of `salt`, such as `sample_index`, gives a draw of its own.
    """
    if not len(items):
        raise BadPrompt("the prompt template draws from an empty list")
    share = random.random()
    if salt is not None:
        share = random.Random(f"{share} {salt}").random()
    return items[int(share * len(items))]


class Sandbox(ImmutableSandboxedEnvironment):
    """Adds limits on time and memory. They count steps, so that every run fails the same rows."""

    intercepted_binops = frozenset(("*", "**", "-"))

    def __init__(self) -> None:
        super().__init__(undefined=StrictUndefined, finalize=_printable, extensions=[MessageBlocks])
        self.tests["none"] = lambda value: value is None or isinstance(value, Undefined)
        self.filters |= {"random": _draw, "counted": self._counted}
        self.steps = 0

    def build(self, tree: nodes.Template) -> Template:
        for loop in list(tree.find_all(nodes.For)):
            loop.iter = nodes.Filter(loop.iter, "counted", [], [], None, None, lineno=loop.lineno)
        tree.set_environment(self)
        return self.from_string(tree)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._step(CALL_STEPS)
        return super().call(context, function, *args, **kwargs)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "*":
            for items, times in ((left, right), (right, left)):
                if isinstance(items, Sequence) and isinstance(times, int):
                    _check_size(len(items) * times)
        if isinstance(left, int) and isinstance(right, int) and abs(left) > 1 and operator != "-":
            digits = math.log10(abs(left))
            digits = digits * right if operator == "**" else digits + math.log10(abs(right) or 1)
            if digits > sys.int_info.default_max_str_digits:
                raise BadPrompt("the prompt template computes a number too long to print")
        result = super().call_binop(context, operator, left, right)
        # The order of a set, such as `x.keys() - ["id"]`, differs from run to run.
        return [item for item in left if item in result] if isinstance(result, Set) else result

    @pass_context
    def _counted(self, context: Context, items: Iterable[Any]) -> list[Any]:
        self._step(len(listed := list(items)))
        return listed

    def _step(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MOST_STEPS:
            raise BadPrompt(f"the prompt template takes over {MOST_STEPS:,} steps, the limit")


def _check_size(characters: int) -> None:
    if characters > MOST_CHARACTERS:
        raise BadPrompt(f"the prompt template makes over {MOST_CHARACTERS:,} characters, the limit")


class PromptTemplate:
    """`columns` lists those that it reads. Its draws come from Python's `random` module.

    `flag` is what a refusal calls it.
    """

    def __init__(
        self,
        source: str,
        special_tokens: SpecialTokens | None = None,
        flag: str = "--prompt-template",
    ) -> None:
        self._source, self._sandbox, self._special_tokens = source, Sandbox(), special_tokens
        try:
            tree = self._sandbox.parse(source)
            self._template = self._sandbox.build(self._sandbox.parse(source))
            names = meta.find_undeclared_variables(tree)
            self.builds_chat = has_blocks(tree)
            if self.builds_chat:
                check_outside(tree)
        except TemplateSyntaxError as error:
            raise Refusal(f"{flag}, line {error.lineno}: {error.message}") from error
        except (RecursionError, SyntaxError, MemoryError) as error:
            raise Refusal(f"{flag} is nested too deeply for Jinja.") from error
        if ROW in names and (keys := _keys_of_row(tree)):
            names = names - {ROW} | keys
        self.columns, self.draws = sorted(names), draws(source)
        self.has_defaults = _has_defaults(tree)
        self._with_own_tokens = []
        if special_tokens and special_tokens.pattern.search(source):
            # A quoted token may be meant for the prompt, or be looked for in a cell.
            self._with_own_tokens = [self._hiding(source, quoted) for quoted in (True, False)]

    def render(self, cells: dict[str, Any]) -> str:
        """The row's text. Given `special_tokens`, those that come from cells are marked."""
        state = random.getstate() if self._with_own_tokens else ()
        text = self._render(self._template, cells)
        if self._special_tokens is None:
            return text
        if not self._with_own_tokens:
            return self._special_tokens.mark(text)
        for template in self._with_own_tokens:
            random.setstate(state)
            if (hidden := self._render(template, cells)).replace(OWN_MARK, "") == text:
                return self._special_tokens.mark(hidden).replace(OWN_MARK, "")
        raise BadPrompt("the prompt template passes a special token of its own through a filter")

    def _hiding(self, source: str, quoted: bool) -> Template:
        """The template with its own special tokens hidden, in its text and perhaps its strings."""
        assert self._special_tokens is not None
        tree = self._sandbox.parse(source)
        for data in tree.find_all(nodes.TemplateData):
            data.data = self._special_tokens.mark(data.data, OWN_MARK)
        for constant in tree.find_all(nodes.Const) if quoted else ():
            constant.value = self._special_tokens.mark(constant.value, OWN_MARK)
        return self._sandbox.build(tree)

    def _render(self, template: Template, cells: dict[str, Any]) -> str:
        values = {name: _value(name, cells[name]) for name in self.columns}
        pieces, size, self._sandbox.steps = [], 0, 0
        try:
            for piece in template.generate({ROW: values} | values):
                _check_size(size := size + len(piece))
                pieces.append(piece)
        except BadPrompt:
            raise
        except Exception as error:  # A template's filters can raise anything.
            cause = str(error) or type(error).__name__
            raise BadPrompt(f"the prompt template fails on this row: {cause}") from error
        text = "".join(pieces)
        if ADDRESS.search(text) and not ADDRESS.search(f"{self._source}{cells}"):
            raise BadPrompt(
                "the prompt template prints a method or a generator; write a key such as `items` "
                'as x["items"], and end a `map` or `select` with `join` or `list`'
            )
        return text


def _has_defaults(tree: nodes.Template) -> bool:
    """Whether the template says what to write in place of a null."""
    return (
        any(node.name in ("default", "d") for node in tree.find_all(nodes.Filter))
        or any(node.else_ for node in tree.find_all(nodes.If))
        or any(node.expr2 for node in tree.find_all(nodes.CondExpr))
        or tree.find(nodes.Or) is not None
    )


def _keys_of_row(tree: nodes.Template) -> set[str]:
    keys = [n.attr for n in tree.find_all(nodes.Getattr) if _is_row(n.node)]
    items = [n.arg for n in tree.find_all(nodes.Getitem) if _is_row(n.node)]
    return {*keys, *(str(item.value) for item in items if isinstance(item, nodes.Const))}


def _is_row(node: nodes.Expr) -> bool:
    return isinstance(node, nodes.Name) and node.name == ROW


def _value(name: str, cell: Any) -> Any:
    if cell is None:
        return Null(hint=f"column {name!r} is null")
    return cell.decode() if isinstance(cell, bytes) else cell
