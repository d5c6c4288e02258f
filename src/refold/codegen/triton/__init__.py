"""Kernels for a GPU: Triton functions, and descriptions of ATen calls. Imports neither."""
