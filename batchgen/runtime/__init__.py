"""Resolves a job's settings and builds the engine that runs it."""
