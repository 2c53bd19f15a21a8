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
class TextSettings:
    """What decides the output. None leaves a value to the model or the input."""

    model: str = DEFAULT_MODEL
    revision: str | None = None
    load_format: str = "auto"
    prompt_column: str | None = None
    no_chat_template: bool = False
    max_tokens: int = 1024
    max_model_len: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int = 0
    n: int = 1
    stop: tuple[str, ...] = ()
    ignore_eos: bool = False
    max_examples: int | None = None
    token_ids: bool = False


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
    enforce_eager: bool = False
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.92
    kv_cache_memory_bytes: int | None = None
    rows_per_part: int | None = None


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
class Recipe:
    """The text settings with every value resolved, as the manifest pins them.

    A field's default must mean "off": it is what a manifest without that field is read as.
    """

    prompt_column: str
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

    @property
    def sampling(self) -> Sampling:
        return Sampling(
            temperature=self.temperature, top_k=self.top_k, top_p=self.top_p, min_p=self.min_p
        )
