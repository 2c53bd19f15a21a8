"""Finds the input in whatever form it has, and makes Parquet shards of it."""
