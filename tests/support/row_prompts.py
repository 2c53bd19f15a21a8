"""Takes rows from a file to their prompts as a job does, with any tokenizer and no weights."""

import json
import re
import uuid
from datetime import datetime
from importlib.util import find_spec
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
from tokenizers import AddedToken
from transformers import LlamaTokenizer

from batchgen.inputs.shards import RowReader
from batchgen.model.checkpoint import Checkpoint
from batchgen.prompts.chats import BadPrompt
from batchgen.prompts.requests import RequestBuilder
from batchgen.runtime.job_input import open_input
from batchgen.runtime.recipe import resolve_recipe
from batchgen.settings import TextSettings
from batchgen.store.folder import STAGING
from batchgen.store.manifest import count_rows
from random_models import CHAT_TEMPLATE, byte_tokenizer

# Shows every field of every turn, and the tools.
TOOL_TEMPLATE = (
    "{{ bos_token }}{% if tools %}{{ tools | tojson }}<turn>{% endif %}"
    "{% for m in messages %}{{ m.role }}{{ m.tool_call_id }}:{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
    "{% endfor %}<turn>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


class Rows:
    def __init__(self, model, folder):
        self._checkpoint, self._folder = Checkpoint(model), folder
        self._checkpoint.config.max_position_embeddings = 2**14

    def open(self, rows, /, tokenizer=None, **settings):
        """The job's RequestBuilder and its rows. Dicts are saved as JSONL, a table as Parquet."""
        source = rows if isinstance(rows, Path | None) else save_rows(self._folder, rows)
        checkpoint, text = self._checkpoint, TextSettings(**settings)
        checkpoint.tokenizer = tokenizer = tokenizer or with_template(TOOL_TEMPLATE)
        patterns = [str(source)] if source else []
        found = open_input(patterns, text, lambda: checkpoint, self._folder / STAGING)
        recipe = resolve_recipe(text, checkpoint, found.schema)
        builder = RequestBuilder(tokenizer, recipe, datetime.now(), len(tokenizer))
        return builder, RowReader(*found).read(range(count_rows(found.shards, recipe)))

    def prompts(self, rows, /, tokenizer=None, **settings):
        """Each row's Prompt, or its error. If its samples have their own, then each sample's."""
        builder, table = self.open(rows, tokenizer, **settings)
        outcomes = []
        for row, cells in enumerate(builder.rows(table)):
            for sample in range(builder.recipe.n if builder.per_sample else 1):
                try:
                    outcomes.append(builder.prompt(row, cells, sample))
                except BadPrompt as error:
                    outcomes.append(f"error: {error}")
        return outcomes

    def texts(self, rows, /, tokenizer=None, **settings):
        """Each prompt as text, with its control tokens in ⟦brackets⟧."""
        tokenizer = tokenizer or with_template(TOOL_TEMPLATE)
        prompts = self.prompts(rows, tokenizer, **settings)
        return [p if isinstance(p, str) else show(tokenizer, p.tokens.tolist()) for p in prompts]


def show(tokenizer, tokens):
    special = {i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special}
    text, start = "", 0
    for index, token in enumerate(tokens):
        if token in special:
            text += f"{tokenizer.decode(tokens[start:index])}⟦{special[token]}⟧"
            start = index + 1
    return text + tokenizer.decode(tokens[start:])


def save_rows(folder, rows):
    path = folder / uuid.uuid4().hex
    if isinstance(rows, pa.Table):
        pq.write_table(rows, path := path.with_suffix(".parquet"))
    else:
        (path := path.with_suffix(".jsonl")).write_text("\n".join(map(json.dumps, rows)))
    return path


def with_template(template, *special):
    tokenizer = byte_tokenizer()
    tokenizer.chat_template = template
    tokenizer.add_tokens([AddedToken(word, special=True, normalized=False) for word in special])
    return tokenizer


def published_tokenizer(name):
    """A byte tokenizer with one of the models' templates that TRL ships, and its markup."""
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    template = (folder / f"{name}.jinja").read_text()
    markup = re.findall(r"<\|\w+\|>|<\|[a-z]+>|<[a-z]+\|>|\[/?[A-Z_]{4,}\]", template)
    return with_template(template, *sorted(set(markup)))


def sentencepiece_tokenizer():
    """Llama 2's kind: a space before the text, and bytes for what the vocabulary lacks."""
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "i"), ("▁i", "s"), ("▁", "▁")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁"]
    pieces += [*map(chr, range(33, 127)), *map("".join, merges)]
    tokenizer = LlamaTokenizer(
        vocab={piece: i for i, piece in enumerate(pieces)},
        merges=merges,
        extra_special_tokens=["<turn>"],
    )
    tokenizer.chat_template = CHAT_TEMPLATE
    return tokenizer
