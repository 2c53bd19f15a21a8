"""Several jobs, each reading the one before, under one command."""
