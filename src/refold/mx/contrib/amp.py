"""`mx.contrib.amp` can be imported, as GluonCV's training scripts do, but not used."""

from refold.mx.compat.refusals import refusing as _refusing

__getattr__ = _refusing("mx.contrib.amp", "automatic mixed precision")
