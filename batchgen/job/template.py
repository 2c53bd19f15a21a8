"""`--prompt-template`: sandboxed Jinja over a row's columns."""

from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchgen.errors import Refusal
from batchgen.job.chats import BadPrompt

ROW = "row"  # `row["a name"]` reaches a column whose name is no identifier


class Null(StrictUndefined):
    """A null cell can be tested and given a default, but never becomes the word None."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


def _printable(value: Any) -> Any:
    if value is None:
        raise BadPrompt("the prompt template prints a null value")
    return value


class PromptTemplate:
    def __init__(self, source: str) -> None:
        environment = ImmutableSandboxedEnvironment(undefined=StrictUndefined, finalize=_printable)
        environment.tests["none"] = lambda value: value is None or isinstance(value, Undefined)
        try:
            tree = environment.parse(source)
            names = meta.find_undeclared_variables(tree)
            self._template = environment.from_string(source)
        except TemplateSyntaxError as error:
            raise Refusal(f"--prompt-template, line {error.lineno}: {error.message}") from error
        if ROW in names and (keys := _keys_of_row(tree)):
            names = names - {ROW} | keys
        self.columns = sorted(names)

    def render(self, cells: dict[str, Any]) -> str:
        values = {name: _value(name, cells[name]) for name in self.columns}
        try:
            return self._template.render({ROW: values} | values)
        except (BadPrompt, MemoryError):
            raise
        except Exception as error:  # A template's filters can raise anything.
            raise BadPrompt(f"the prompt template fails on this row: {error}") from error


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
