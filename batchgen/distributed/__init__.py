"""Tensor parallelism: the ranks that each hold a shard of one model."""
