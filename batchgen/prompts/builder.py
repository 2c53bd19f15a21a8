"""The prompt builder: a row's text or chat, from a column or `--prompt-template`."""

from typing import Any

from jinja2 import StrictUndefined, TemplateSyntaxError, Undefined, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from batchgen.errors import Refusal
from batchgen.prompts.chats import BadPrompt, Chat, read_prompt
from batchgen.settings import Recipe

ROW = "row"  # `row["a name"]` reaches a column whose name is no identifier


class Null(StrictUndefined):
    """A null cell. A template can test it or give it a default, but printing it is an error."""

    def __bool__(self) -> bool:  # type: ignore[override]
        return False


def _printable(value: Any) -> Any:
    if value is None:
        raise BadPrompt("the prompt template prints a null value")
    return value


class PromptTemplate:
    """`--prompt-template`: sandboxed Jinja over a row. `columns` lists those that it reads."""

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


class PromptBuilder:
    """Builds a row's text or chat, before any chat template or tokenizing."""

    def __init__(self, recipe: Recipe) -> None:
        source = recipe.prompt_template
        self._recipe = recipe
        self._template = None if source is None else PromptTemplate(source)
        self.columns = self._template.columns if self._template else [str(recipe.prompt_column)]

    def document(self, cells: dict[str, Any]) -> str:
        cell = cells[str(self._recipe.document_column)] or ""
        return cell.decode() if isinstance(cell, bytes) else cell

    def prompt(self, cells: dict[str, Any], cut: int = 0) -> str | Chat:
        """Build the prompt, with the last `cut` characters of the document truncated."""
        if cut:
            cells = cells | {str(self._recipe.document_column): self.document(cells)[:-cut]}
        if self._template is None:
            return read_prompt(cells[self.columns[0]])
        text = self._template.render(cells)
        # If every cell is blank, the prompt is only the template's own text, and not worth running.
        if not text.strip() or all(map(_is_blank, (cells[name] for name in self.columns))):
            raise BadPrompt("the prompt is blank")
        return text

    def chat(self, prompt: str | Chat) -> Chat:
        """Make a chat of the prompt. It ends with an assistant turn only to continue that turn."""
        recipe = self._recipe
        chat = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        while recipe.drop_final_message and chat and chat[-1]["role"] == "assistant":
            chat.pop()
        if not chat:
            raise BadPrompt("the chat has only assistant turns")
        if chat[-1]["role"] == "assistant" and not recipe.continue_final_message:
            raise BadPrompt(
                "the chat ends with an assistant turn; use --continue-final-message to continue "
                "it, or --drop-final-message to have it written anew"
            )
        if recipe.system_prompt is not None and chat[0]["role"] != "system":
            chat.insert(0, {"role": "system", "content": recipe.system_prompt})
        return chat


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str | bytes) and not cell.strip())
