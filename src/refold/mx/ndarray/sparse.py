"""`mx.nd.sparse` can be imported, but not used."""

from refold.mx.compat.refusals import refusing as _refusing

__getattr__ = _refusing("mx.nd.sparse", "sparse storage")
