"""Drafters, one a file. Each follows `batchgen.drafters.base.Drafter`."""
