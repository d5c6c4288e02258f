"""`mx.autograd` can be imported, but not used."""

from refold.mx.refusals import refusing as _refusing

__getattr__ = _refusing("mx.autograd", "autograd")
