"""Slurm: where a task runs, site profiles, the batch script and submission."""
