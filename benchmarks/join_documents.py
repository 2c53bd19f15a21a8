"""Make longer prompts from chats that each have a document and then a paragraph with a task.

python benchmarks/join_documents.py long.parquet longer.parquet
"""

import click
import pyarrow as pa
import pyarrow.parquet as pq
from transformers import AutoTokenizer


@click.command(help=__doc__)
@click.argument("source", type=click.Path(exists=True))
@click.argument("output", type=click.Path())
@click.option("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", show_default=True)
@click.option("--tokens", default=7000, show_default=True)
@click.option("--documents", default=3, help="For each row. None is used twice.")
def main(source: str, output: str, model: str, tokens: int, documents: int) -> None:
    tokenizer, rows = AutoTokenizer.from_pretrained(model), []
    chats = [
        chat[0]["content"].rpartition("\n\n")
        for chat in pq.read_table(source)["messages"].to_pylist()
    ]
    for first in range(0, len(chats) - documents + 1, documents):
        text = "\n\n".join(document for document, _, _ in chats[first : first + documents])
        text = str(tokenizer.decode(tokenizer.encode(text)[:tokens]))
        rows.append([{"role": "user", "content": f"{text}\n\n{chats[first][2]}"}])
    pq.write_table(pa.table({"messages": rows}), output)


if __name__ == "__main__":
    main()
