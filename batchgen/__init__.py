"""Generate synthetic datasets from prompts and documents."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from batchgen.errors import Failure, Refusal
from batchgen.packages import check_packages, prefer_virtual_environment

if TYPE_CHECKING:
    from batchgen.api import LoadedModel, generate, load, run, status
    from batchgen.rollouts.llm import LLM, CallError, Message, Reply

FOR_ROLLOUTS = ("LLM", "CallError", "Message", "Reply")
__all__ = [
    "LLM",
    "CallError",
    "Failure",
    "LoadedModel",
    "Message",
    "Refusal",
    "Reply",
    "generate",
    "load",
    "run",
    "status",
]
__version__ = "0.1.0"

# Without this, RCCL aborts at start-up on MI300X and MI355X with older firmware, and small
# collectives are several times slower on MI250X. ROCm reads it once, at the first use of a GPU.
# Every process imports this package before that, even in a container that clears the environment.
os.environ.setdefault("HSA_NO_SCRATCH_RECLAIM", "1")
prefer_virtual_environment()


def __getattr__(name: str) -> Any:
    """The API needs pyarrow, whose import would slow down `--help`."""
    if name in FOR_ROLLOUTS:
        return getattr(importlib.import_module("batchgen.rollouts.llm"), name)
    if name in __all__:
        check_packages(with_model=name != "status")
        globals()[name] = function = getattr(importlib.import_module("batchgen.api"), name)
        return function
    raise AttributeError(f"module 'batchgen' has no attribute {name!r}")
