"""The `torch.compile` backend named "refold": PyTorch's kernels, in the planner's order."""

from refold.errors import needs_extra

with needs_extra("torch", "The torch.compile backend"):
    from refold.torch.rescheduling.backend import backend, plan

__all__ = ["backend", "plan"]
