"""Drafters, one a file. Each follows `batchgen.device.drafting.Drafter`."""
