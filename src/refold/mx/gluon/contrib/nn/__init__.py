"""`gluon.contrib.nn`: branches side by side, and a few more layers."""

from refold.mx.gluon.nn.extra_layers import *  # noqa: F403
from refold.mx.gluon.nn.extra_layers import __all__ as __all__
