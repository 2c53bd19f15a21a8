"""A worker's loop, with its progress display, early stopping and crash recovery."""
