"""Frozen settings, in two groups: those that decide the text, and those that decide speed."""

from dataclasses import dataclass
from pathlib import Path

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How one request draws its tokens. Each default is off."""

    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Penalties:
    """They are the same for all of a job's requests. Each default is off."""

    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0


@dataclass(frozen=True, kw_only=True)
class Precision:
    """What is held in FP8 rather than in the model's dtype. Each default is off."""

    quantization: str | None = None
    kv_cache_dtype: str = "auto"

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


@dataclass(frozen=True, kw_only=True)
class TextSettings(Precision):
    """What decides the output. None leaves a value to the model or the input."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    load_format: str = "auto"
    input_dataset_config: str | None = None
    input_dataset_split: str | None = None
    prompt_column: str | None = None
    prompt_template: str | None = None
    system_prompt: str | None = None
    no_chat_template: bool = False
    chat_template_kwargs: str | None = None
    continue_final_message: bool = False
    drop_final_message: bool = False
    document_column: str | None = None
    truncate_documents: bool = False
    split_tokens: int | None = None
    max_tokens: int = 1024
    max_model_len: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    json_schema: str | None = None
    regex: str | None = None
    choice: tuple[str, ...] = ()
    seed: int = 0
    n: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    max_examples: int | None = None
    token_ids: bool = False
    min_tokens: int = 0
    stop_on_loop: bool = False
    max_tokens_column: str | None = None
    temperature_column: str | None = None
    seed_column: str | None = None
    logprobs: bool = False
    reasoning: bool = False
    reasoning_start: str = "<think>"
    reasoning_end: str = "</think>"
    keep_columns: str | None = None


@dataclass(frozen=True, kw_only=True)
class SpeedSettings:
    """What may change between the runs of one job. None leaves a value to the device."""

    speculate: str = "auto"
    draft_model: str | None = None
    num_speculative_tokens: int | None = None
    ngram_table_bytes: int | None = None
    dtype: str = "auto"
    device: str = "auto"
    kernels: str = "auto"
    tensor_parallel_size: int = 1
    enforce_eager: bool = False
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.92
    kv_cache_memory_bytes: int | None = None
    rows_per_part: int | None = None
    tune_seconds: float = 60.0
    tune_cache: str | None = None


@dataclass(frozen=True, kw_only=True)
class Safeguards:
    """When to give up. Like the speed settings, these may change between runs."""

    max_error_share: float = 0.5
    max_truncated_share: float = 1.0
    step_timeout: float = 300.0


@dataclass(frozen=True, kw_only=True)
class Job:
    inputs: tuple[str, ...]
    output: Path
    text: TextSettings = TextSettings()
    speed: SpeedSettings = SpeedSettings()
    safeguards: Safeguards = Safeguards()


@dataclass(frozen=True, kw_only=True)
class Recipe(Precision):
    """The text settings with every value resolved, as the manifest pins them.

    A field's default must mean "off": it is what a manifest without that field is read as.
    """

    prompt_column: str | None  # None with a template
    max_tokens: int
    max_model_len: int
    chat_template: str | None = None
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    n: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    end_tokens: tuple[int, ...] = ()
    max_examples: int | None = None
    token_ids: bool = False
    min_tokens: int = 0
    stop_on_loop: bool = False
    max_tokens_column: str | None = None
    temperature_column: str | None = None
    seed_column: str | None = None
    logprobs: bool = False
    reasoning_tags: tuple[str, ...] = ()  # the start and the end
    keep_columns: tuple[str, ...] | None = None
    prompt_template: str | None = None
    system_prompt: str | None = None
    chat_template_kwargs: str | None = None  # JSON
    continue_final_message: bool = False
    drop_final_message: bool = False
    document_column: str | None = None
    truncate_documents: bool = False
    split_tokens: int | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    json_schema: str | None = None  # JSON
    regex: str | None = None
    choice: tuple[str, ...] = ()
    raised_max_tokens: int = 0  # by `retry`

    @property
    def constrained(self) -> bool:
        return bool(self.json_schema or self.regex or self.choice)

    @property
    def setting_columns(self) -> list[str]:
        named = (self.max_tokens_column, self.temperature_column, self.seed_column)
        return [name for name in named if name is not None]

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, min_p=self.min_p
        )

    @property
    def penalties(self) -> Penalties:
        return Penalties(**{name: getattr(self, name) for name in vars(Penalties())})
