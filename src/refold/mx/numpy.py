"""`mx.np` can be imported, but not used."""

from refold.mx.refusals import refusing as _refusing

__getattr__ = _refusing("mx.np", "the NumPy interface")
