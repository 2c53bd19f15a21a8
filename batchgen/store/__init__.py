"""The output folder: its manifest, journals and parts."""
