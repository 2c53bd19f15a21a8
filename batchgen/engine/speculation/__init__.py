"""The draft budget: how many drafts a step verifies, and which drafters run."""
