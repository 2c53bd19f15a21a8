"""Tells a file's format from its name."""

from pathlib import Path

COMPRESSIONS = (".gz", ".zst", ".bz2", ".lz4")
FILE_KINDS = {
    **dict.fromkeys((".parquet", ".parq", ".pq"), "Parquet"),
    **dict.fromkeys((".jsonl", ".ndjson"), "JSONL"),
    ".json": "JSON",
    ".csv": "CSV",
    ".tsv": "TSV",
    **dict.fromkeys((".txt", ".md", ".markdown", ".rst"), "documents"),
}


def uncompressed(path: Path) -> Path:
    return path.with_suffix("") if path.suffix in COMPRESSIONS else path


def kind_of(path: Path) -> str | None:
    return FILE_KINDS.get(uncompressed(path).suffix.lower())
