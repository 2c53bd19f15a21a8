"""Turns input rows into prompts, tokens and requests."""
