"""`mx.optimizer.contrib`."""

from refold.mx.optimizer.rules import GroupAdaGrad

__all__ = ["GroupAdaGrad"]
