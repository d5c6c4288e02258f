"""`gluon.rnn`: recurrent layers, which take a whole sequence, and cells, which take one step."""

from refold.mx.gluon.rnn import conv_rnn_cell, rnn_cell, rnn_layer
from refold.mx.gluon.rnn.conv_rnn_cell import *  # noqa: F403
from refold.mx.gluon.rnn.rnn_cell import *  # noqa: F403
from refold.mx.gluon.rnn.rnn_layer import *  # noqa: F403
from refold.mx.gluon.rnn.variants import LSTMPCell, VariationalDropoutCell

__all__ = ["LSTMPCell", "VariationalDropoutCell"]
__all__ += conv_rnn_cell.__all__
__all__ += rnn_cell.__all__
__all__ += rnn_layer.__all__
