"""`gluon.model_zoo`: well-known networks, with weights from files that are already here."""

from refold.mx.gluon.model_zoo import model_store, vision

__all__ = ["model_store", "vision"]
