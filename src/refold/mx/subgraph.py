"""`mx.subgraph`: backends of your own."""

from refold.mx.graph.backends import register_backend

__all__ = ["register_backend"]
