"""`gluon.contrib.data`: one more sampler, and data sets of text."""

from refold.mx.gluon.data.sampler import IntervalSampler

__all__ = ["IntervalSampler"]
