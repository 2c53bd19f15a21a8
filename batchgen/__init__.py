"""Generate synthetic datasets from prompts and documents."""

import importlib
from typing import TYPE_CHECKING, Any

from batchgen.errors import Failure, Refusal

if TYPE_CHECKING:
    from batchgen.api import generate, run, status

__all__ = ["Failure", "Refusal", "generate", "run", "status"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    """The API needs pyarrow, whose import would slow down `--help`."""
    if name in __all__:
        return getattr(importlib.import_module("batchgen.api"), name)
    raise AttributeError(f"module 'batchgen' has no attribute {name!r}")
