"""Decoders on batchgen's fused kernels, with merged QKV and gate/up matmuls."""
