"""Generate synthetic datasets from Parquet prompts."""
