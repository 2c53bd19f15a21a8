"""The settings of `export`, which are its flags and the keys of a job file's `export`."""

import re
from collections.abc import Sequence

from batchgen.settings import Group, Maybe, Plain, Switch
from batchgen.settings.declaration import (
    COMMA_LIST,
    FiniteRange,
    Setting,
    one_of,
    settings_class,
    size,
    switch,
    text,
)


def repository(name: str) -> str:
    if not re.fullmatch(r"(\w[\w.-]{0,95}/)?\w[\w.-]{0,95}", name, re.ASCII):
        raise ValueError(f"{name!r} is not a dataset's name on the Hub, such as me/my-data.")
    return name


@settings_class
class ExportSettings(Group):
    form: Maybe[str] = Setting(
        None,
        one_of("messages", "preference", "text", "table"),
        "Chats, TRL's pairs, texts alone, or the columns as they are. A rollout's result, or a "
        "job that only scores, may give another default.",
    )
    format: Plain[str] = Setting("parquet", one_of("parquet", "jsonl"), "Of the dataset's files.")
    where: Maybe[str] = Setting(
        None, text, "Keep only the samples for which this DuckDB expression holds.", "SQL"
    )
    best_by: Maybe[str] = Setting(
        None, text, "Keep each row's sample with the highest value of this expression.", "SQL"
    )
    group_by: Maybe[str] = Setting(
        None,
        text,
        "Samples with the same value here compete in --best-by. Default: the row index of the "
        "stage that wrote the answer.",
        "COLUMN",
    )
    system: Maybe[str] = Setting(None, text, "The column of the system's turn.", "COLUMN")
    user: Maybe[str] = Setting(
        None, text, "The column of the user's turn. Default: the job's prompt.", "COLUMN"
    )
    assistant: Maybe[str] = Setting(
        None, text, "The column of the answer. Default: the completion.", "COLUMN"
    )
    rejected: Maybe[str] = Setting(
        None, text, "The column of a worse answer, which makes each sample a pair.", "COLUMN"
    )
    tools: Maybe[str] = Setting(None, text, "The column of the chat's tools.", "COLUMN")
    messages: Maybe[str] = Setting(None, text, "A column that holds the whole chat.", "COLUMN")
    keep_truncated: Switch = switch("Keep samples that hit the limit or looped.")
    keep_duplicates: Switch = switch("Keep records that repeat an earlier one.")
    near_duplicates: Maybe[float] = Setting(
        None,
        FiniteRange(0.5, 1),
        "Leave out records with about this Jaccard similarity to an earlier one, or more.",
        "T",
    )
    near_duplicates_in: Maybe[str] = Setting(
        None, text, "The column that it compares. Default: the record's text.", "COLUMN"
    )
    keep_columns: Setting[Sequence[str], str | None] = Setting(
        None, COMMA_LIST, "Columns of OUT to carry over.", "A,B"
    )
    max_shard_size: Setting[int | str, int] = Setting(
        500 * 2**20, size, "About the most bytes in a file, before compression.", "SIZE"
    )
    inline_thinking: Switch = switch("Put the thinking, in its tags, before the answer.")
    partial: Switch = switch("Export what an unfinished job has so far.")
    push_to_hub: Maybe[str] = Setting(
        None, repository, "Upload the dataset to this private repository on the Hub.", "ID"
    )
    public: Switch = switch("Let that repository be public.")

    @property
    def kept_columns(self) -> tuple[str, ...]:
        names = map(str.strip, (self.keep_columns or "").split(","))
        return tuple(dict.fromkeys(filter(None, names)))
