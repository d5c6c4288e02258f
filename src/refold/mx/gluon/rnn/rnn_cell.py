"""Every cell, under the name of the module in which MXNet has them all."""

from refold.mx.gluon.rnn.base import HybridRecurrentCell, RecurrentCell
from refold.mx.gluon.rnn.compound import (
    BidirectionalCell,
    DropoutCell,
    HybridSequentialRNNCell,
    ModifierCell,
    ResidualCell,
    SequentialRNNCell,
    ZoneoutCell,
)
from refold.mx.gluon.rnn.gated import GRUCell, LSTMCell, RNNCell

__all__ = [
    "BidirectionalCell",
    "DropoutCell",
    "GRUCell",
    "HybridRecurrentCell",
    "HybridSequentialRNNCell",
    "LSTMCell",
    "ModifierCell",
    "RNNCell",
    "RecurrentCell",
    "ResidualCell",
    "SequentialRNNCell",
    "ZoneoutCell",
]
