"""PyTorch models under a memory budget: `prepare`, `train_step`, and a `torch.compile` backend."""

from refold.errors import needs_extra

with needs_extra("torch", "refold.torch"):
    from refold.torch.loading.host import page_from_host
    from refold.torch.loading.pretrained import load_pretrained
    from refold.torch.planning import last_plan, plan
    from refold.torch.prepared import prepare
    from refold.torch.rescheduling.backend import backend
    from refold.torch.training import train_step

__all__ = [
    "backend",
    "last_plan",
    "load_pretrained",
    "page_from_host",
    "plan",
    "prepare",
    "train_step",
]
