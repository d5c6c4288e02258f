"""MXNet's symbolic API, in its 1.x and 2.0 spellings, on Refold's compiler."""

import sys as _sys

from refold.mx import attribute, base, context, executor, name, ndarray, random, symbol, test_utils
from refold.mx import ndarray as nd
from refold.mx import symbol as sym
from refold.mx.attribute import AttrScope
from refold.mx.base import MXNetError
from refold.mx.context import Context, cpu, cpu_pinned, current_context, gpu

__all__ = [
    "AttrScope",
    "Context",
    "MXNetError",
    "attribute",
    "base",
    "context",
    "cpu",
    "cpu_pinned",
    "current_context",
    "executor",
    "gpu",
    "install",
    "name",
    "nd",
    "ndarray",
    "random",
    "sym",
    "symbol",
    "test_utils",
]

__version__ = "1.9.1"  # the release whose results are the reference; scripts test it


def install() -> None:
    """Makes `import mxnet`, and its submodules, give this package from now on."""
    modules = _sys.modules
    for known in list(modules):
        if f"{known}.".startswith("mxnet."):
            del modules[known]
    for known, module in list(modules.items()):
        if f"{known}.".startswith(f"{__name__}."):
            modules["mxnet" + known.removeprefix(__name__)] = module
    modules.update({"mxnet.nd": nd, "mxnet.sym": sym})
