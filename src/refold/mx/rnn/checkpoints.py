"""Checkpoints with an array for each gate, which fused and unfused cells can both load."""

from collections.abc import Callable, Sequence
from functools import partial

from refold.mx.callback import every
from refold.mx.formats.files import FileName
from refold.mx.rnn.rnn_cell import BaseRNNCell
from refold.mx.symbol.checkpoints import Params, load_checkpoint, save_checkpoint
from refold.mx.symbol.symbol import Symbol

Cells = BaseRNNCell | Sequence[BaseRNNCell]


def _listed(cells: Cells) -> Sequence[BaseRNNCell]:
    return [cells] if isinstance(cells, BaseRNNCell) else cells


def save_rnn_checkpoint(
    cells: Cells,
    prefix: FileName,
    epoch: int,
    symbol: Symbol,
    arg_params: Params,
    aux_params: Params,
) -> None:
    for cell in _listed(cells):
        arg_params = cell.unpack_weights(arg_params)
    save_checkpoint(prefix, epoch, symbol, arg_params, aux_params)


def load_rnn_checkpoint(
    cells: Cells, prefix: FileName, epoch: int
) -> tuple[Symbol, Params, Params]:
    symbol, arguments, states = load_checkpoint(prefix, epoch)
    for cell in _listed(cells):
        arguments = cell.pack_weights(arguments)
    return symbol, arguments, states


def do_rnn_checkpoint(cells: Cells, prefix: FileName, period: int = 1) -> Callable[..., None]:
    """Returns an epoch callback for `fit`, which saves a checkpoint every `period` epochs."""
    return every(period, partial(save_rnn_checkpoint, cells, prefix))
