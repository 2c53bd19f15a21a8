"""Chooses and checks the input columns that a job reads."""

import difflib
from collections.abc import Iterable

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.cells import is_json
from batchgen.inputs.json_values import without_companions

PROMPT_COLUMNS = ("messages", "conversations", "prompt", "instruction", "question", "text")
PIECE_COLUMNS = ("piece_index", "piece_count")
VARIANT = "variant"
# The one column of `--rows`, since Parquet can't hold rows without any. No part keeps it.
PLACEHOLDER = "__batchgen_row"
TEXT_TYPES = {
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
}


def own_fields(schema: pa.Schema) -> list[pa.Field]:
    """The columns that the user knows, without their companions."""
    names = set(without_companions(schema.names))
    return [field for field in schema if field.name in names]


def choose_column(schema: pa.Schema, wanted: str | None) -> str:
    """Find the prompt column: `wanted` in any letter case or as a path, or else a usual name."""
    if wanted in schema.names:
        return str(wanted)
    for candidate in PROMPT_COLUMNS if wanted is None else [wanted.lower()]:
        names = [name for name in schema.names if name.lower() == candidate]
        if len(names) > 1:
            raise Refusal(f"The input has {' and '.join(names)}. Choose one with --prompt-column.")
        if names:
            return names[0]
    if wanted and wanted.partition(".")[0] in schema.names:
        field_at(schema, wanted, "--prompt-column")
        return wanted
    missing = f"no column {wanted!r}" if wanted else f"none of {', '.join(PROMPT_COLUMNS)}"
    raise Refusal(
        f"The input has {missing}. Its columns are {', '.join(_known(schema))}; "
        f"name one with --prompt-column.{_header_hint(schema)}"
        + " For OpenAI's batch files, that is body.messages."
        * ("body" in schema.names)
    )


def field_at(schema: pa.Schema, name: str, flag: str) -> pa.Field | None:
    """Check a column's name, or a path in a column. None if only a row's JSON can tell its type."""
    column, *keys = name.split(".")
    if name in schema.names or column not in schema.names:
        require_columns(schema, [name], flag)
        return schema.field(name)
    field = schema.field(column)
    for key in keys:
        kind = stored_type(field)
        if holds_text(field) or pa.types.is_map(kind):
            return None
        names = [child.name for child in kind] if pa.types.is_struct(kind) else []
        if hasattr(kind, "value_field") and key.isdecimal():
            field = kind.value_field.with_name(f"{field.name}.{key}")
        elif key in names:
            field = kind[names.index(key)].with_name(f"{field.name}.{key}")
        else:
            holds = f"Its keys are {', '.join(names)}" if names else f"It holds {kind}"
            raise Refusal(f"{flag} names {name!r}, and {field.name!r} has no key {key!r}. {holds}.")
    return field


def _known(schema: pa.Schema) -> list[str]:
    return [name for name in without_companions(schema.names) if name != PLACEHOLDER]


def require_columns(schema: pa.Schema, names: Iterable[str], flag: str) -> None:
    known = _known(schema)
    for name in names:
        if not known:
            raise Refusal(f"{flag} names {name!r}, and --rows gives no columns. --draw adds one.")
        if name not in known:
            folded = {column.casefold(): column for column in known}
            nearest = folded[difflib.get_close_matches(name.casefold(), folded, n=1, cutoff=0)[0]]
            raise Refusal(
                f"{flag} names {name!r}, and the input has no such column. The nearest is "
                f"{nearest!r}; its columns are {', '.join(known)}.{_header_hint(schema)}"
            )


def _header_hint(schema: pa.Schema) -> str:
    """A title, or a header with another delimiter, is read as the name of a single column."""
    if len(schema) > 1 or schema.names[0].isidentifier():
        return ""
    return (
        " In CSV and TSV the first line must name the columns, with no title or comment above it. "
        "A .tsv file needs tabs between them, and a .csv file commas or semicolons."
    )


def stored_type(column: pa.Field) -> pa.DataType:
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else column.type
    return getattr(kind, "storage_type", kind)


def holds_text(column: pa.Field) -> bool:
    return stored_type(column) in TEXT_TYPES


def check_column(column: pa.Field, has_template: bool) -> None:
    kind = stored_type(column)
    if holds_text(column):
        return
    turn = kind.value_type if hasattr(kind, "value_field") else kind
    if not (pa.types.is_struct(turn) or pa.types.is_map(turn) or is_json(turn)):
        raise Refusal(
            f"Column {column.name!r} holds {kind}, which is neither text nor a chat. "
            "Name another with --prompt-column."
        )
    if not has_template:
        raise Refusal(
            f"Column {column.name!r} holds chats, which need a chat template. Use a model that has "
            "one, without --no-chat-template, or name a text column with --prompt-column."
        )


def choose_document(schema: pa.Schema, used: list[str], wanted: str | None) -> str:
    """Choose the column to truncate or split, among the `used` ones that make up the prompt."""
    texts = [name for name in used if name in schema.names and holds_text(schema.field(name))]
    if wanted in texts:
        return str(wanted)
    if wanted is None and len(texts) == 1:
        return texts[0]
    if wanted is None and "text" in texts:
        return "text"
    if not texts:
        raise Refusal("Only a text column can be cut or split, and the prompt is made from none.")
    raise Refusal(
        f"The prompt is made from the text columns {', '.join(texts)}. "
        "Name the one to cut or split with --document-column."
    )
