"""Files: inputs, prompts, the manifest, journals, parts, and the worker loop."""
