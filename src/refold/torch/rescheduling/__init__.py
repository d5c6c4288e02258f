"""The `torch.compile` backend: PyTorch's own kernels, in the planner's order."""
