"""Measuring and checking a machine: `bench` and `doctor`."""
