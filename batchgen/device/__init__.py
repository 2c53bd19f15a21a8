"""One step on the device: its tensors and the runner."""
