"""`gluon.contrib.rnn`: convolutional cells, a projected LSTM, and variational dropout."""

from refold.mx.gluon.rnn import conv_rnn_cell
from refold.mx.gluon.rnn import variants as rnn_cell
from refold.mx.gluon.rnn.conv_rnn_cell import *  # noqa: F403
from refold.mx.gluon.rnn.variants import LSTMPCell, VariationalDropoutCell

__all__ = ["LSTMPCell", "VariationalDropoutCell", "rnn_cell"]
__all__ += conv_rnn_cell.__all__
