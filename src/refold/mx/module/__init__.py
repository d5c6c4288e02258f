"""`mx.mod`: models that hold their parameters, and train and predict on batches."""

from refold.mx.module.base_module import BaseModule
from refold.mx.module.bucketing_module import BucketingModule
from refold.mx.module.module import Module
from refold.mx.module.python_module import PythonLossModule, PythonModule
from refold.mx.module.sequential_module import SequentialModule

__all__ = [
    "BaseModule",
    "BucketingModule",
    "Module",
    "PythonLossModule",
    "PythonModule",
    "SequentialModule",
]
