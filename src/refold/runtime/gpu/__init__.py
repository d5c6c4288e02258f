"""Runs a plan on PyTorch tensors: contractions through ATen, and loop kernels as Triton."""
