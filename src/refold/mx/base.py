"""Where MXNet keeps its error."""

from refold.errors import Error as MXNetError

__all__ = ["MXNetError"]
