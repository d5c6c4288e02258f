"""Making and loading symbols."""

from collections.abc import Iterable, Mapping
from typing import Any

from refold.errors import Error
from refold.mx.attribute import scoped
from refold.mx.compat.dtypes import CODED, as_dtype, as_shape
from refold.mx.compat.exceptions import InvalidType, InvalidValue
from refold.mx.formats.files import FileName
from refold.mx.graph import json_format
from refold.mx.graph.nodes import SymbolNode
from refold.mx.ops.attributes import spell
from refold.mx.symbol.symbol import Symbol


def var(
    name: str,
    attr: Mapping[str, str] | None = None,
    shape: Any = None,
    lr_mult: float | None = None,
    wd_mult: float | None = None,
    dtype: Any = None,
    init: Any = None,
    stype: str | None = None,
    **kwargs: Any,
) -> Symbol:
    """Creates an input or a parameter. A size of 0 in `shape` is left to inference. Other keywords
    are attributes, and must be spelt `__key__`."""
    if not isinstance(name, str):
        raise InvalidType(f"the name of a variable must be a string, not {name!r}")
    if stype not in (None, "default"):
        raise Error(f"variable {name!r}: sparse storage ({stype}) is not supported")
    for key in kwargs:
        if not (key.startswith("__") and key.endswith("__")):
            raise InvalidValue(f"variable {name!r}: spell an attribute of your own '__{key}__'")
    declared = {
        "__shape__": None if shape is None else as_shape(shape, f"the shape of {name!r}"),
        "__dtype__": None if dtype is None else CODED.index(as_dtype(dtype)),
        "__lr_mult__": lr_mult,
        "__wd_mult__": wd_mult,
        "__init__": init.dumps() if hasattr(init, "dumps") else init,
        **kwargs,
    }
    attrs = scoped(attr) | {key: spell(v) for key, v in declared.items() if v is not None}
    return Symbol(SymbolNode(None, name, attrs).outputs)


Variable = var


def Group(symbols: Iterable[Symbol]) -> Symbol:
    """Returns one symbol with the outputs of them all."""
    members = list(symbols)
    if not members or not all(isinstance(member, Symbol) for member in members):
        raise InvalidType("Group takes a list of one or more Symbols")
    return Symbol(head for member in members for head in member._net.heads)


def zeros(shape: Any, dtype: Any = None, **kwargs: Any) -> Any:
    """Returns a symbol of zeros. A size of 0 is left to inference, here and in `ones` and
    `full`."""
    return Symbol._call("_zeros", shape=shape, dtype=as_dtype(dtype), **kwargs)


def ones(shape: Any, dtype: Any = None, **kwargs: Any) -> Any:
    return Symbol._call("_ones", shape=shape, dtype=as_dtype(dtype), **kwargs)


def full(shape: Any, val: float, dtype: Any = None, **kwargs: Any) -> Any:
    return Symbol._call("_full", shape=shape, dtype=as_dtype(dtype), value=val, **kwargs)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1.0,
    repeat: int = 1,
    infer_range: bool = False,
    name: str | None = None,
    dtype: Any = None,
) -> Any:
    settings = (start, stop, step, repeat, infer_range)
    return Symbol._call("_arange", *settings, dtype=as_dtype(dtype), name=name)


def load(fname: FileName) -> Symbol:
    """Reads a symbol file written by any version of MXNet."""
    return Symbol(json_format.load(fname))


def load_json(json_str: str) -> Symbol:
    if not isinstance(json_str, str):
        raise InvalidType(f"load_json takes the JSON as a string, not {type(json_str).__name__}")
    return Symbol(json_format.from_json(json_str))


fromjson = load_json
