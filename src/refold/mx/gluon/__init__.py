"""`mx.gluon`: networks as objects that own their parameters.

`data`, `metric`, `model_zoo` and `contrib` are imported when they are first used.
"""

from refold.mx.gluon import loss, nn, rnn, utils
from refold.mx.gluon.block import Block, HybridBlock, SymbolBlock
from refold.mx.gluon.parameter import (
    Constant,
    DeferredInitializationError,
    Parameter,
    ParameterDict,
    tensor_types,
)
from refold.mx.gluon.trainer import Trainer

__all__ = [
    "Block",
    "Constant",
    "DeferredInitializationError",
    "HybridBlock",
    "Parameter",
    "ParameterDict",
    "SymbolBlock",
    "Trainer",
    "contrib",
    "data",
    "loss",
    "metric",
    "model_zoo",
    "nn",
    "rnn",
    "tensor_types",
    "utils",
]
