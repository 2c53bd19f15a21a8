"""Loading a transformers model and giving it paged attention."""
