"""`gluon.contrib.estimator`: a training loop, and the handlers that take part in it."""

from refold.mx.gluon.contrib.estimator.batch_processor import BatchProcessor
from refold.mx.gluon.contrib.estimator.estimator import Estimator
from refold.mx.gluon.contrib.estimator.event_handler import *  # noqa: F403
from refold.mx.gluon.contrib.estimator.event_handler import __all__ as _handlers

__all__ = ["BatchProcessor", "Estimator"]
__all__ += _handlers
