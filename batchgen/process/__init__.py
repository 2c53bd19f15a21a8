"""The supervisor, the worker processes that it starts, and their tensor-parallel ranks."""
