"""Every setting of a job, declared once. Its class says whether it decides the text or the speed.

A new setting that changes the text goes into `PinnedSettings`, with a default that means "off".
The manifest then records it, and a run that resumes with another value is refused.
"""

import os
from collections.abc import Mapping, Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, Self, TypeVar

from click import IntRange

from batchgen.errors import Refusal
from batchgen.settings import declaration
from batchgen.settings.declaration import (
    COMMA_LIST,
    COUNT,
    FiniteRange,
    Setting,
    one_of,
    settings_class,
    size,
    size_or_zero,
    switch,
    text,
)

T = TypeVar("T")
PathLike = str | os.PathLike[str]
# What Python callers may pass, and what the code reads.
Plain = Setting[T, T]
Maybe = Setting[T, T | None]
Switch = Setting[bool, bool]
Strings = Setting[Sequence[str], tuple[str, ...]]
TextOrPath = Setting[PathLike, str | None]
JsonOrPath = Setting[PathLike | dict[str, Any], str | None]
Size = Setting[int | str, int | None]

# The values of --speculate that need a --draft-model.
NAMED_DRAFTERS = ("draft", "eagle3", "assistant", "dflash", "dspark")
DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The rules by which a new job reads its rows and its model. A job keeps the edition that it began
# with, so that a correction never changes the prompts or the weights under half-written samples.
EDITION = 2
FROM_MODEL = "Default: the model's generation_config.json, else"
SHARE, POSITIVE_SHARE = FiniteRange(0, 1), FiniteRange(0, 1, min_open=True)
POSITIVE = FiniteRange(0, min_open=True)


@settings_class
class Group:
    @classmethod
    def select(cls, keywords: Mapping[str, Any]) -> Self:
        """Take this group's settings from those of a whole command."""
        return cls(**{f.name: keywords.get(f.name) for f in fields(cls)})


@settings_class
class Precision(Group):
    """What is held in FP8 rather than in the model's dtype."""

    quantization: Maybe[str] = Setting(
        None, one_of("fp8"), "Hold the weights in FP8. An FP8 checkpoint needs no flag."
    )
    kv_cache_dtype: Plain[str] = Setting("auto", one_of("auto", "fp8"), "auto is --dtype.")

    @property
    def fp8_weights(self) -> bool:
        return self.quantization == "fp8"

    @property
    def fp8_cache(self) -> bool:
        return self.kv_cache_dtype == "fp8"

    @property
    def for_drafter(self) -> "Precision":
        """A draft model's weights stay as they are stored."""
        return Precision(kv_cache_dtype=self.kv_cache_dtype)


FULL_PRECISION = Precision()


@settings_class
class PinnedSettings(Precision):
    """Text settings that the manifest records under their own names."""

    where: Maybe[str] = Setting(
        None, text, "Use only the rows for which this DuckDB expression holds.", "SQL"
    )
    prompt_column: Maybe[str] = Setting(
        None,
        text,
        "A name, or a path such as body.messages. Default: the first of messages, conversations, "
        "prompt, instruction, question and text.",
    )
    prompt_template: TextOrPath = Setting(
        None, text, "Jinja over the row's columns, or a file that holds it."
    )
    prompt_variants: JsonOrPath = Setting(
        None, text, "A YAML mapping of names to templates. Each row runs under each.", "FILE"
    )
    system_prompt: Maybe[str] = Setting(None, text, "For each chat that has no system turn.")
    system_template: TextOrPath = Setting(None, text, "The same, as Jinja over the row's columns.")
    tools_column: Maybe[str] = Setting(
        None, str, "A column with each row's tools. Default: for chats, tools. '' is none."
    )
    chat_template_kwargs: JsonOrPath = Setting(None, text, "Values for the chat template.", "JSON")
    continue_final_message: Switch = switch("Continue a chat's final assistant turn.")
    drop_final_message: Switch = switch("Write a chat's final assistant turn anew.")
    truncate_documents: Switch = switch("Cut a long document to leave room for --max-tokens.")
    split_tokens: Maybe[int] = Setting(
        None, COUNT, "Split documents into pieces of at most N tokens.", "N"
    )
    document_column: Maybe[str] = Setting(
        None, text, "The column to cut or split, if the template has several."
    )
    max_tokens: Plain[int] = Setting(1024, IntRange(0, 2**31 - 1), "The longest completion.", "N")
    min_tokens: Plain[int] = Setting(0, IntRange(0, 2**31 - 1), "The shortest completion.", "N")
    json_schema: JsonOrPath = Setting(
        None, text, "Write JSON under this schema: a file, or the JSON itself."
    )
    json_schema_column: Maybe[str] = Setting(None, text, "A column with each row's own schema.")
    parse_json: Switch = switch("Store the output of --json-schema as a typed column.")
    regex: Maybe[str] = Setting(None, text, "Write text that matches this.")
    choice: Strings = Setting((), text, "Write one of these. May be repeated.")
    seed: Plain[int] = Setting(0, IntRange(-(2**63), 2**63 - 1), "Changes every sample.", "N")
    n: Plain[int] = Setting(1, COUNT, "Samples for each row.", "N")
    stop: Strings = Setting((), text, "End a sample at this string. May be repeated.")
    ignore_eos: Switch = switch("Go on past the model's end tokens.")
    keep_special_tokens: Switch = switch("Leave special tokens in the completion.")
    stop_on_loop: Switch = switch("End a sample that keeps repeating itself.")
    max_tokens_column: Maybe[str] = Setting(
        None, text, "A column with each row's own --max-tokens."
    )
    temperature_column: Maybe[str] = Setting(
        None, text, "A column with each row's own --temperature."
    )
    seed_column: Maybe[str] = Setting(None, text, "A column with each row's own seed.")
    max_examples: Maybe[int] = Setting(None, IntRange(1), "Use only the first N rows.", "N")
    token_ids: Switch = switch("Add the column completion_token_ids.")
    logprobs: Switch = switch("Add the tokens and their log probabilities as columns.")
    top_logprobs: Plain[int] = Setting(
        0, IntRange(0, 256), "Add the K likeliest tokens at each position.", "K"
    )
    prompt_logprobs: Switch = switch("Add the prompt's tokens and their log probabilities.")
    output_column: Maybe[str] = Setting(
        None, text, "The completion's column, and the prefix of the sample's others.", "NAME"
    )


@settings_class
class ResolvedSettings(Group):
    """Text settings that the manifest records by what they resolve to.

    That is a fingerprint of the model or the input, so that either may move, or a value in
    `Recipe` that the model or the input has a say in.
    """

    model: Setting[PathLike, str] = Setting(
        DEFAULT_MODEL, text, "A Hugging Face model's name, or a folder."
    )
    revision: Maybe[str] = Setting(None, text, "The model's branch, tag or commit.")
    load_format: Plain[str] = Setting(
        "auto", one_of("auto", "dummy"), "dummy makes random weights, for timing."
    )
    input_dataset_config: Maybe[str] = Setting(None, text, "The config of a Hub dataset.")
    input_dataset_split: Maybe[str] = Setting(
        None, text, "Of a Hub or save_to_disk dataset. Default: train."
    )
    rows: Maybe[int] = Setting(None, COUNT, "In place of --input: N rows with no columns.", "N")
    draw: Strings = Setting(
        (), text, "Give each row a column NAME, drawn from FILE. May be repeated.", "NAME=FILE"
    )
    rollout: TextOrPath = Setting(
        None, text, "An async function that makes each sample from several calls.", "FILE:FUNCTION"
    )
    keep_columns: Setting[Sequence[str], str | None] = Setting(
        None, COMMA_LIST, "The input's columns to keep. Default: all.", "A,B"
    )
    chat_template: TextOrPath = Setting(
        None, text, "Jinja in place of the model's chat template, or a file that holds it."
    )
    no_chat_template: Switch = switch("Feed text as it is, not as a user's turn.")
    max_model_len: Size = Setting(
        None, size, "The longest prompt plus completion. Default: the model's."
    )
    temperature: Maybe[float] = Setting(None, FiniteRange(0), f"0 is greedy. {FROM_MODEL} 1.")
    top_p: Maybe[float] = Setting(None, POSITIVE_SHARE, f"{FROM_MODEL} 1.")
    top_k: Maybe[int] = Setting(None, IntRange(-1), f"0 or -1 is off. {FROM_MODEL} off.", "N")
    min_p: Maybe[float] = Setting(None, SHARE, f"{FROM_MODEL} 0.")
    repetition_penalty: Maybe[float] = Setting(None, POSITIVE, f"{FROM_MODEL} 1.")
    presence_penalty: Maybe[float] = Setting(None, FiniteRange(-2, 2), f"{FROM_MODEL} 0.")
    frequency_penalty: Maybe[float] = Setting(None, FiniteRange(-2, 2), f"{FROM_MODEL} 0.")
    reasoning: Switch = switch("Put the model's thinking in the column reasoning.")
    reasoning_start: Plain[str] = Setting("<think>", text, "The tag before the thinking.")
    reasoning_end: Plain[str] = Setting("</think>", text, "The tag after it.")


@settings_class
class TextSettings(PinnedSettings, ResolvedSettings):
    """All that decides the output. It has no fields of its own, since they would go unpinned."""


@settings_class
class BackendSettings(Group):
    """The speed settings that need no model, and so suit `doctor` too."""

    dtype: Plain[str] = Setting(
        "auto", one_of("auto", "bfloat16", "float16", "float32"), "Of weights and KV cache."
    )
    device: Plain[str] = Setting(
        "auto", declaration.device, "auto, cpu, cuda or cuda:N. AMD GPUs are cuda too."
    )
    kernels: Plain[str] = Setting(
        "auto",
        one_of("auto", "triton", "torch", "gfx90a", "gfx942", "gfx950"),
        "auto is Triton on a GPU, C on a CPU. A chip's name emulates its code, for tiny models.",
    )
    tune_cache: TextOrPath = Setting(
        None, text, "Where tuned kernels are kept. Default: ~/.cache/batchgen/tuning.", "DIR"
    )


@settings_class
class SpeedSettings(BackendSettings):
    """What may change between the runs of one job. None leaves a value to the device."""

    speculate: Plain[str] = Setting(
        "auto",
        one_of("auto", "off", "ngram", "self", "mtp", *NAMED_DRAFTERS),
        "auto uses n-grams, the model itself on sparse KV, any MTP head, and any --draft-model.",
    )
    draft_model: TextOrPath = Setting(
        None, text, "An EAGLE-3, DFlash or DSpark head, a Gemma 4 assistant, or a small model."
    )
    num_speculative_tokens: Maybe[int] = Setting(
        None, IntRange(0, 64), "Fix the draft length. Default: as many drafts as pay.", "N"
    )
    ngram_table_bytes: Size = Setting(
        None,
        size_or_zero,
        "The table that learns from all completions. 0 leaves only lookup within a request.",
        "SIZE",
    )
    tensor_parallel_size: Plain[int] = Setting(
        1, IntRange(1, 64), "GPUs of one node that share a model.", "N", alias="-tp"
    )
    enforce_eager: Switch = switch("Launch each kernel from Python, without GPU graphs.")
    max_num_seqs: Maybe[int] = Setting(None, IntRange(1, 2**16), "The most requests at once.", "N")
    max_num_batched_tokens: Size = Setting(None, size, "The most tokens in a step.")
    gpu_memory_utilization: Plain[float] = Setting(
        0.92, POSITIVE_SHARE, "The share of the GPU's memory to use."
    )
    kv_cache_memory_bytes: Size = Setting(None, size, "The KV cache's size, such as 4G.")
    tune_seconds: Plain[float] = Setting(
        60.0,
        FiniteRange(0),
        "The most that start-up may spend on timing GPU kernel settings. 0 takes the defaults.",
        "N",
    )
    rows_per_part: Maybe[int] = Setting(None, COUNT, "Input rows in each output file.", "N")
    rollout_processes: Plain[int] = Setting(
        4, IntRange(1, 256), "Processes that run a worker's --rollout functions.", "N"
    )

    @classmethod
    def select(cls, keywords: Mapping[str, Any]) -> Self:
        speed = super().select(keywords)
        if speed.speculate in NAMED_DRAFTERS and speed.draft_model is None:
            raise Refusal(f"--speculate {speed.speculate} needs --draft-model.")
        return speed


@settings_class
class Safeguards(Group):
    """When to give up. Like the speed settings, these may change between runs."""

    max_error_share: Plain[float] = Setting(
        0.5, SHARE, "Stop if more of the first 1,000 samples are errors. 1 never stops."
    )
    max_truncated_share: Plain[float] = Setting(
        1.0, SHARE, "The same for samples cut at the limit."
    )
    step_timeout: Plain[float] = Setting(
        300.0, POSITIVE, "Restart an engine whose step takes more seconds than this."
    )
    rollout_timeout: Plain[float] = Setting(
        120.0, POSITIVE, "Fail a rollout after this many seconds, besides its calls' time.", "S"
    )
    rollout_changed: Switch = switch("Go on with a --rollout file that has been edited.")


JOB_GROUPS = (TextSettings, SpeedSettings, Safeguards)


@settings_class
class Job:
    inputs: tuple[str, ...]
    output: Path
    text: TextSettings = TextSettings()
    speed: SpeedSettings = SpeedSettings()
    safeguards: Safeguards = Safeguards()


@settings_class
class Sampling:
    """How one request draws its tokens. Each default is off."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@settings_class
class Penalties:
    """They are the same for all of a job's requests. Each default is off."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


@settings_class
class Recipe(Penalties, Sampling, PinnedSettings):
    """The text settings with every value resolved, as the manifest records them.

    A file's name has been replaced by its content. An older manifest that lacks a field is read
    with that field's default.
    """

    max_model_len: int
    edition: int = 1
    chat_template: str | None = None
    tool_use_template: str | None = None  # for rows with tools, if the model has a second one
    chat_tools_column: str | None = None  # found without a flag, so only chats take its tools
    end_tokens: tuple[int, ...] = ()
    suppress_tokens: tuple[int, ...] = ()
    begin_suppress_tokens: tuple[int, ...] = ()  # only as a completion's first token
    reasoning_tags: tuple[str, ...] = ()  # the start tag and the end tag
    keep_columns: tuple[str, ...] | None = None
    # Names that the job reads and the input lacks: row_index, sample_index, or a path in a column.
    derived_columns: tuple[str, ...] = ()
    raised_max_tokens: int = 0  # the limit that `retry --truncated` has set
    tool_calls: bool = False  # whether completions are searched for calls of tools
    rollout: str | None = None  # the function's name
    rollout_source: str | None = None  # the hash of its file when the job began
    result_schema: str | None = None  # the JSON schema of what it returns

    def column(self, name: str) -> str:
        """What a part calls one of the sample's columns, such as `finish_reason`."""
        if self.output_column is None:
            return name
        return self.output_column if name == "completion" else f"{self.output_column}_{name}"

    @property
    def text_column(self) -> str:
        """The part's column that holds the completion as text. A rollout has none."""
        return self.column("completion_text" if self.parse_json else "completion")

    @property
    def constrained(self) -> bool:
        return bool(self.json_schema or self.regex or self.choice)

    @property
    def setting_columns(self) -> list[str]:
        named = (self.max_tokens_column, self.temperature_column, self.seed_column)
        return [name for name in (*named, self.json_schema_column) if name is not None]

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, min_p=self.min_p
        )

    @property
    def penalties(self) -> Penalties:
        return Penalties(**{name: getattr(self, name) for name in vars(Penalties())})
