"""Chooses the kernels' launch configs by timing them on the GPU, and remembers the choice."""
