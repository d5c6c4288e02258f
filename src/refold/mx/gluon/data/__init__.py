"""`gluon.data`: data sets, the orders in which to read them, and the loader of their batches."""

from refold.mx.gluon.data import batchify
from refold.mx.gluon.data.dataloader import DataLoader
from refold.mx.gluon.data.dataset import ArrayDataset, Dataset, RecordFileDataset, SimpleDataset
from refold.mx.gluon.data.sampler import (
    BatchSampler,
    FilterSampler,
    IntervalSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
)

__all__ = [
    "ArrayDataset",
    "BatchSampler",
    "DataLoader",
    "Dataset",
    "FilterSampler",
    "IntervalSampler",
    "RandomSampler",
    "RecordFileDataset",
    "Sampler",
    "SequentialSampler",
    "SimpleDataset",
    "batchify",
]
