"""`gluon.contrib.rnn`: convolutional cells, a projected LSTM, and variational dropout."""

from refold.mx.gluon.contrib.rnn import conv_rnn_cell, rnn_cell
from refold.mx.gluon.contrib.rnn.conv_rnn_cell import *  # noqa: F403
from refold.mx.gluon.contrib.rnn.rnn_cell import LSTMPCell, VariationalDropoutCell

__all__ = ["LSTMPCell", "VariationalDropoutCell", "rnn_cell"]
__all__ += conv_rnn_cell.__all__
