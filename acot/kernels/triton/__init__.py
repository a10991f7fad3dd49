"""Triton kernels for inference. Importing a module of this package needs Triton."""
