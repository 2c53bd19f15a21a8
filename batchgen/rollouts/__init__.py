"""Samples that a user's async function makes from several calls to the model."""
