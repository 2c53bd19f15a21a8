"""A model's folder, which is either local or one commit of a Hub repository."""

import glob
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from batchgen.errors import Refusal

SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja"]
# Exports for other engines, and second copies of the weights. A weight index may still name them.
UNWANTED = ["*/*", "consolidated*"]
# The same, but with the templates in additional_chat_templates/.
UNWANTED_SMALL_FILES = ["*/*.json", "*/*.txt", "*/*.model", "consolidated*"]


@contextmanager
def opening(name: str, flag: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise Refusal(
            f"Can't open {flag} {name}, as a folder or on the Hugging Face Hub: {error}"
        ) from error


def read_object(path: Path) -> dict[str, Any]:
    """The JSON object in a file, or an empty one if there is no such file."""
    try:
        found = json.loads(path.read_bytes()) if path.exists() else {}
    except (ValueError, RecursionError) as error:
        raise Refusal(f"{path} is not valid JSON: {error}") from error
    if not isinstance(found, dict):
        raise Refusal(f"{path} must hold a JSON object.")
    return found


class Repository:
    """From the Hub, the small files are downloaded at once, and the others when asked for."""

    def __init__(
        self,
        name: str,
        revision: str | None,
        flag: str,
        unwanted: list[str] = UNWANTED_SMALL_FILES,
    ) -> None:
        self.name, self.flag = name, flag
        self.folder = Path(name)
        self.commit: str | None = None
        if not self.folder.is_dir():
            self.folder = self._download(revision, SMALL_FILES, unwanted)
            self.commit = self.folder.name

    def has(self, name: str) -> bool:
        """Whether there is such a file. If so, it is in `folder` afterwards."""
        return self.fetch([name])[0].is_file()

    def fetch(self, names: Sequence[str]) -> list[Path]:
        """The files' paths. A file that the repository lacks is still missing afterwards."""
        missing = [name for name in names if not (self.folder / name).is_file()]
        if missing and self.commit:
            self._download(self.commit, [glob.escape(Path(n).as_posix()) for n in missing], [])
        return [self.folder / name for name in names]

    def fetch_all_safetensors(self) -> list[Path]:
        if self.commit:
            self._download(self.commit, ["*.safetensors"], UNWANTED)
        return self.safetensors

    @property
    def safetensors(self) -> list[Path]:
        """Those outside subfolders, without Mistral's second copy under its own tensor names."""
        return sorted(p for p in self.folder.glob("*.safetensors") if "consolidated" not in p.name)

    def _download(self, revision: str | None, wanted: list[str], unwanted: list[str]) -> Path:
        with opening(self.name, self.flag):
            return Path(
                snapshot_download(
                    self.name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
                )
            )
