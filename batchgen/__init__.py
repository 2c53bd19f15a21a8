"""Generate synthetic datasets from Parquet prompts."""

__version__ = "0.1.0"
