"""Reads a job's samples, a part at a time, and the prompts that they answer."""

from collections.abc import Iterable, Iterator

import pyarrow as pa

from batchgen.prompts.builder import PromptBuilder
from batchgen.prompts.chats import Chat
from batchgen.store.folder import OutputFolder
from batchgen.store.manifest import Manifest
from batchgen.store.parts import kept_names, read_part
from batchgen.store.rounds import Written


def read_parts(
    folder: OutputFolder, manifest: Manifest, columns: Iterable[str]
) -> Iterator[pa.Table]:
    names = list(dict.fromkeys(columns))
    for chunk in sorted(folder.parts().intersection(range(manifest.chunks))):
        yield read_part(folder.part(chunk), names)


class Prompts:
    """Rebuilds a sample's chat from the input columns that its part kept, as the job built it."""

    def __init__(self, manifest: Manifest) -> None:
        self._builder = PromptBuilder(manifest.recipe)
        kept = kept_names(manifest.schema, manifest.recipe)
        self._names = {name: kept[name] for name in self._builder.columns if name in kept}
        self._cut = manifest.recipe.truncate_documents
        self.missing = [name for name in self._builder.columns if name not in kept]
        self.columns = [*self._names.values(), *["cut_characters"] * self._cut]

    def chat(self, sample: Written) -> Chat:
        cells = {name: sample[kept] for name, kept in self._names.items()}
        cut = sample["cut_characters"] if self._cut else 0
        return self._builder.chat(self._builder.prompt(cells, cut))
