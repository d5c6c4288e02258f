"""A model on disk: `PREFIX-symbol.json`, and `PREFIX-EPOCH.params` with names tagged by kind."""

import logging
from collections.abc import Mapping

from refold.errors import Error
from refold.mx.formats.files import FileName, together
from refold.mx.ndarray import creation
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.symbol.creation import load as load_symbol
from refold.mx.symbol.symbol import Symbol

Params = dict[str, NDArray]


def epoch_file(prefix: FileName, epoch: int, extension: str = "params") -> str:
    return f"{prefix}-{int(epoch):04d}.{extension}"


def write_params(
    fname: FileName, arguments: Mapping[str, NDArray], states: Mapping[str, NDArray]
) -> None:
    kinds = ("arg", arguments), ("aux", states)
    creation.save(fname, {f"{kind}:{n}": a for kind, group in kinds for n, a in group.items()})


def untagged(name: str) -> str:
    return name[4:] if name.startswith(("arg:", "aux:")) else name


def read_params(fname: FileName) -> tuple[Params, Params]:
    """Returns the arguments and the auxiliary states. A name with no tag counts as an
    argument's."""
    loaded = creation.load(fname) or {}
    if not isinstance(loaded, dict):
        raise Error(f"cannot load {fname}: its arrays have no names, so it is not a checkpoint")
    arguments: Params = {}
    states: Params = {}
    for name, array in loaded.items():
        group = states if name.startswith("aux:") else arguments
        group[untagged(name)] = array
    return arguments, states


def save_checkpoint(
    prefix: FileName,
    epoch: int,
    symbol: Symbol | None,
    arg_params: Mapping[str, NDArray],
    aux_params: Mapping[str, NDArray] | None,
    remove_amp_cast: bool = True,
) -> None:
    with together():
        if symbol is not None:
            symbol.save(f"{prefix}-symbol.json", remove_amp_cast)
        write_params(fname := epoch_file(prefix, epoch), arg_params, aux_params or {})
    logging.info('Saved checkpoint to "%s"', fname)


def load_params(prefix: FileName, epoch: int) -> tuple[Params, Params]:
    return read_params(epoch_file(prefix, epoch))


def load_checkpoint(prefix: FileName, epoch: int) -> tuple[Symbol, Params, Params]:
    """Returns the symbol, its arguments and its auxiliary states."""
    return load_symbol(f"{prefix}-symbol.json"), *load_params(prefix, epoch)
