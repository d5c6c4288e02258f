"""Settings and weights for symbols that are partitioned for TensorRT."""

from collections.abc import Mapping
from typing import Any

from refold.errors import Error
from refold.mx.graph.nodes import names_of
from refold.mx.graph.partitions import Switches, absorbed
from refold.mx.symbol.exporting import as_arrays
from refold.mx.symbol.symbol import Symbol

__all__ = ["get_use_fp16", "init_tensorrt_params", "set_use_fp16"]


def set_use_fp16(status: bool) -> None:
    """Sets whether the TensorRT regions of symbols bound from now on run in half precision."""
    if status not in (True, False):
        raise Error(f"set_use_fp16 takes True or False, not {status!r}")
    Switches.use_fp16 = bool(status)


def get_use_fp16() -> bool:
    return Switches.use_fp16


def init_tensorrt_params(
    sym: Symbol, arg_params: Mapping[str, Any] | None, aux_params: Mapping[str, Any] | None
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Copies into `sym` the parameters that only its TensorRT regions read. They cease to be its
    arguments and states. Returns the other parameters, in two new dicts."""
    if not isinstance(sym, Symbol):
        raise Error(f"init_tensorrt_params takes a Symbol, not {type(sym).__name__}")
    args, aux = arg_params or {}, aux_params or {}
    sym._net = absorbed(sym._net, as_arrays({**args, **aux}))
    inside = set(names_of(sym._net.constants)) - set(sym.list_inputs())
    remaining = ({n: x for n, x in given.items() if n not in inside} for given in (args, aux))
    return next(remaining), next(remaining)
