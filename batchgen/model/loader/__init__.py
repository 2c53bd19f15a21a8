"""Reads a checkpoint's weights onto a device, whole or as one rank's shard."""
