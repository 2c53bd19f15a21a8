"""Decides which columns make an export's records, and checks its settings with no data."""

import logging
from collections.abc import Mapping
from contextlib import suppress
from typing import NamedTuple

import pyarrow as pa

from batchgen.errors import Refusal
from batchgen.inputs.cells import is_json
from batchgen.inputs.columns import PIECE_COLUMNS, holds_text, stored_type
from batchgen.inputs.json_values import COMPANION, without_companions
from batchgen.inputs.sql import Condition, Expression, describe_unknown
from batchgen.packages import require
from batchgen.results.chats import Prompts
from batchgen.settings import Recipe
from batchgen.settings.declaration import flag_of
from batchgen.settings.export import ExportSettings
from batchgen.store.columns import part_schema, plain_columns, result_columns

log = logging.getLogger(__name__)

# The settings that name a part of a record, and those that each form takes.
ROLES = ("system", "user", "messages", "assistant", "rejected", "tools")
FORM_ROLES = {
    "messages": ("system", "user", "messages", "assistant", "tools"),
    "preference": ROLES,
    "text": ("assistant",),
    "table": (),
}
# These describe a run rather than its samples, so a table has them only on request.
STATISTICS = (
    *("error", "cached_tokens", "draft_tokens", "accepted_tokens", "decode_steps"),
    *("first_token_seconds", "seconds"),
)
# TRL takes a dataset with one of these columns for another kind of dataset.
TRL_COLUMNS = {
    *("prompt", "completion", "chosen", "rejected", "messages", "conversations", "tools"),
    *("chat_template_kwargs", "input_ids", "labels", "image", "images"),
}


class Stage(NamedTuple):
    """The job that wrote a column: the exported one, or one whose output was its input."""

    prefix: str  # of its sample's other columns
    recipe: Recipe


class Field(NamedTuple):
    """A column, or a path into one."""

    column: str
    keys: tuple[str, ...]
    type: pa.DataType
    stage: Stage | None

    @property
    def name(self) -> str:
        return ".".join((self.column, *self.keys))

    @property
    def is_completion(self) -> bool:
        """Whether it is a sample's whole text, which its thinking and its calls belong to."""
        is_text = self.type == pa.string() and not self.keys
        return is_text and self.stage is not None and not self.stage.recipe.rollout


class Layout:
    """Raises a Refusal for settings that no output of this job could meet.

    `fields` has the record's parts, by the names in ROLES. `prompts` is set if a chat begins with
    the job's own prompt. `earlier` has the recipes of earlier stages by name, where they are known.
    """

    def __init__(
        self,
        input_schema: pa.Schema,
        recipe: Recipe,
        settings: ExportSettings,
        earlier: Mapping[str, Recipe] | None = None,
    ) -> None:
        self.recipe, self.settings, self._earlier = recipe, settings, earlier or {}
        self.schema = part_schema(input_schema, recipe)
        self.own = Stage(recipe.column("row_index").removesuffix("row_index"), recipe)
        self.fields = {
            role: self._field(name, flag_of(role))
            for role in ROLES
            if (name := getattr(settings, role)) is not None
        }
        self.form = settings.form or self._default_form()
        self._check_flags()
        self.prompts: Prompts | None = None
        if self.form != "table":
            self._fill_in_fields()
        if self.is_chat:
            self._check_chat(input_schema)

        self.where = Condition(settings.where, self.schema, "--where") if settings.where else None
        self.best_by = self._score(settings.best_by) if settings.best_by else None
        self.group = self._group() if settings.best_by else None
        self.compared = self._compared()
        self.carried = self._carried()

    @property
    def is_chat(self) -> bool:
        return self.form in ("messages", "preference")

    @property
    def pairs_samples(self) -> bool:
        """Whether a record is made of two samples."""
        return self.form == "preference" and "rejected" not in self.fields

    @property
    def piece_stages(self) -> list[Stage]:
        """The last stage that split documents, and those after it."""
        stages = [*(Stage(f"{name}_", recipe) for name, recipe in self._earlier.items()), self.own]
        splits = [index for index, stage in enumerate(stages) if stage.recipe.split_tokens]
        return stages[splits[-1] :] if splits else []

    @property
    def piece_columns(self) -> list[str]:
        """Those that say which document, and which version of it, a sample is a piece of."""
        indices = ("row_index", "sample_index")
        return [*PIECE_COLUMNS, *(s.prefix + name for s in self.piece_stages for name in indices)]

    @property
    def joins_pieces(self) -> bool:
        return self.form == "text" and bool(self.piece_stages)

    @property
    def writer(self) -> Stage | None:
        """The stage that wrote the answer."""
        answer = self.fields.get("assistant") or self.fields.get("messages")
        return answer.stage if answer else self.own

    def beside(self, field: Field, name: str) -> str | None:
        """The column with a completion's thinking or calls, if it has one."""
        return self._column_of(field.stage, name) if field.stage and field.is_completion else None

    def _column_of(self, stage: Stage, name: str) -> str | None:
        """One of a stage's optional columns. An input's column may have such a name too."""
        is_input = stage == self.own and name not in plain_columns(self.recipe)
        column = stage.prefix + name
        return column if column in self.schema.names and not is_input else None

    def _field(self, name: str, flag: str) -> Field:
        known = without_companions(self.schema.names)
        starts = [column for column in known if f"{name}.".startswith(f"{column}.")]
        column = max(starts, key=len, default=name.partition(".")[0])
        _require(column, known, flag, "column")
        keys, kind = name[len(column) :].split(".")[1:], self.schema.field(column).type
        for key in keys:
            if pa.types.is_struct(kind):
                _require(key, [field.name for field in kind], flag, "field")
                kind = kind.field(key).type
            elif pa.types.is_map(kind):
                kind = kind.item_type
            elif hasattr(kind, "value_field") and key.isdecimal():
                kind = kind.value_type
            elif not is_json(kind) and column + COMPANION not in self.schema.names:
                raise Refusal(
                    f"{flag} names {name!r}, but {kind} has no field {key!r}. "
                    "A completion has fields only if its job has --parse-json."
                )
        stage = self._stage(column)
        if stage and not keys and (text := self._column_of(stage, "completion_text")):
            return Field(text, (), pa.string(), stage)  # the JSON as the model wrote it
        return Field(column, tuple(keys), kind, stage)

    def _stage(self, column: str) -> Stage | None:
        if column in (*result_columns(self.recipe), self.recipe.text_column):
            return self.own
        stem = column.removesuffix("_text")
        prefix = stem.removesuffix("completion") if stem.endswith("completion") else f"{column}_"
        needed = {f"{prefix}row_index", f"{prefix}finish_reason"}
        if prefix == self.own.prefix or not needed <= set(self.schema.names):
            return None
        thinks = f"{prefix}reasoning" in self.schema.names
        guess = Recipe(max_model_len=0, reasoning_tags=("<think>", "</think>") * thinks)
        return Stage(prefix, self._earlier.get(prefix.removesuffix("_"), guess))

    def _result(self) -> dict[str, str]:
        """A rollout's parts of a record, by role: its result, or those fields that TRL knows."""
        kind, whole = plain_columns(self.recipe)["completion"], self.recipe.column("completion")
        if not pa.types.is_struct(kind):
            turn = getattr(kind, "value_type", kind)
            if pa.types.is_struct(turn) and turn.get_field_index("role") >= 0:
                return {"messages": whole}
            return {"assistant": whole} if kind == pa.string() else {}
        start = f"{whole}." if self.recipe.output_column else ""
        pair = {"user": "prompt", "assistant": "chosen", "rejected": "rejected"}
        for roles in (pair, {"messages": "messages"}):
            if {field.name for field in kind} >= set(roles.values()):
                return {role: start + name for role, name in roles.items()}
        return {}

    def _default_form(self) -> str:
        named = self.fields.keys() - {"system", "tools"}
        result = self._result() if self.recipe.rollout else {"assistant": ""}
        if "rejected" in named or ("rejected" in result and not named):
            return "preference"
        if self.recipe.max_tokens == 0 and not self.fields:
            return "table"
        return "messages" if self.fields or result else "table"

    def _check_flags(self) -> None:
        settings = self.settings
        for role in (role for role in self.fields if role not in FORM_ROLES[self.form]):
            raise Refusal(f"--form {self.form} has no use for {flag_of(role)}.")
        if settings.user and settings.messages:
            raise Refusal("--user and --messages both give the user's turn. Use one.")
        for name, needed in {
            "group_by": "best_by",
            "near_duplicates_in": "near_duplicates",
            "public": "push_to_hub",
        }.items():
            if getattr(settings, name) and not getattr(settings, needed):
                raise Refusal(f"{flag_of(name)} needs {flag_of(needed)}.")
        if settings.best_by and self.joins_pieces:
            raise Refusal("--form text joins a document's pieces, so --best-by can't choose one.")
        lost = [name for name in self.piece_columns if name not in self.schema.names]
        if lost and self.joins_pieces:
            raise Refusal(
                f"--form text joins a document's pieces by {', '.join(lost)}. Add them to the "
                "later stages' `keep-columns`, or use --form table."
            )
        if settings.near_duplicates:
            require("rensa")
        if settings.push_to_hub:
            require("huggingface-hub")

    def _fill_in_fields(self) -> None:
        """Take the answer from the job's own output, unless a flag names it."""
        if self.fields.keys() & {"assistant", "messages"}:
            return
        if self.recipe.max_tokens == 0:
            raise Refusal(
                "The job only scores its prompts, so it has no answer. Name a column with "
                "--assistant or --messages, or use --form table."
            )
        own = {"assistant": self.recipe.column("completion")}
        own = self._result() if self.recipe.rollout else own
        own = {role: name for role, name in own.items() if role in FORM_ROLES[self.form]}
        if not own or ("messages" in own and "user" in self.fields):
            names = ", ".join(result_columns(self.recipe))
            raise Refusal(
                f"Name the column of the answer with --assistant, or use --form table. The "
                f"rollout's result is in {names}."
            )
        self.fields = {role: self._field(name, "") for role, name in own.items()} | self.fields

    def _check_chat(self, input_schema: pa.Schema) -> None:
        fields, writer = self.fields, self.writer
        if self.pairs_samples and not self.settings.best_by:
            raise Refusal("--form preference needs --best-by to rank samples, or --rejected.")
        if "rejected" in fields and "assistant" not in fields:
            raise Refusal("--rejected needs --assistant, the chosen answer.")
        if (chat := fields.get("messages")) and not _may_hold_chat(chat):
            raise Refusal(f"--messages names {chat.name!r}, which holds {chat.type}, not chats.")
        if not fields.keys() & {"user", "messages"}:
            if writer != self.own or self.recipe.rollout:
                raise Refusal(
                    f"{fields['assistant'].name!r} does not answer a prompt of this job. Name the "
                    "column of the user's turn with --user, or use --form text."
                )
            self.prompts = Prompts(input_schema, self.recipe)
            if self.prompts.lost:
                raise Refusal(
                    f"The job {self.prompts.lost}, so its prompts can't be exported. Use --form "
                    "text, or name the column of the user's turn with --user."
                )
        elif "tools" not in fields and (tools := self._tools()):
            fields["tools"] = tools

    def _tools(self) -> Field | None:
        """The `tools` beside the chat or the pair, or else those that the answer's job read."""
        beside = self.fields.get("messages") or self.fields.get("rejected")
        names = [".".join([*beside.name.split(".")[:-1], "tools"])] if beside else []
        for name in filter(None, [*names, self.writer and self.writer.recipe.tools_column]):
            with suppress(Refusal):
                return self._field(name, "")
        return None

    def _score(self, sql: str) -> Expression:
        score = Expression(sql, self.schema, "--best-by")
        kinds = [f.type for f in score.type] if pa.types.is_struct(score.type) else [score.type]
        for kind in kinds:
            if not (pa.types.is_primitive(kind) or pa.types.is_decimal(kind)) or kind == pa.null():
                raise Refusal(
                    f"--best-by `{sql}` gives {kind}, and needs a number or a condition. "
                    "For a number in text or JSON, write TRY_CAST(x AS DOUBLE)."
                )
        return score

    def _group(self) -> Field:
        name = self.settings.group_by or f"{(self.writer or self.own).prefix}row_index"
        if name == self.recipe.column("row_index") and self.recipe.n == 1:
            raise Refusal(
                "--best-by has nothing to compare, since the job has one sample a row. Run it "
                "with a higher --n, or name an earlier stage with --assistant NAME or "
                "--group-by NAME_row_index."
            )
        return self._field(name, "--group-by")

    def _compared(self) -> list[Field]:
        """The fields that --near-duplicates reads, if not the record's own text."""
        if name := self.settings.near_duplicates_in:
            return [self._field(name, "--near-duplicates-in")]
        by_result = self.settings.near_duplicates and self.form == "table"
        return [self._field(name, "") for name in result_columns(self.recipe) if by_result]

    def _carried(self) -> dict[str, str]:
        """Map each column that is copied to its name in the dataset."""
        columns, known = self.settings.kept_columns, without_companions(self.schema.names)
        for column in columns:
            _require(column, known, "--keep-columns", "column")
        if self.form == "table":
            stages = filter(None, [self.own, *map(self._stage, known)])
            statistics = {stage.prefix + name for stage in stages for name in STATISTICS}
            return {name: name for name in columns or known if columns or name not in statistics}
        if self.form in columns and self.form != "preference":
            raise Refusal(f"--keep-columns can't name {self.form!r}, which is the record itself.")
        names: dict[str, str] = {}
        for column in columns:
            name = column
            while name in TRL_COLUMNS or (name != column and name in (*columns, *names.values())):
                name = f"kept_{name}"
            if name != column:
                log.warning("Column %r is exported as %r, since TRL would misread it", column, name)
            names[column] = name
        return names


def _require(name: str, known: list[str], flag: str, what: str) -> None:
    if name not in known:
        raise Refusal(f"{flag} {describe_unknown(what, name, known)}")


def _may_hold_chat(field: Field) -> bool:
    column = pa.field("", field.type)
    return holds_text(column) or pa.types.is_nested(stored_type(column))
