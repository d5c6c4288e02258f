"""PyTorch models under a memory budget: `prepare`, and the `torch.compile` backend "refold"."""

from refold.errors import needs_extra

with needs_extra("torch", "refold.torch"):
    from refold.torch.plans import plan
    from refold.torch.prepared import prepare
    from refold.torch.rescheduling.backend import backend

__all__ = ["backend", "plan", "prepare"]
