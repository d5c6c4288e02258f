"""Where MXNet keeps its error, and the types that scripts test against."""

import os
from pathlib import Path
from typing import Any

import numpy as np

from refold.errors import Error as MXNetError
from refold.mx.compat.exceptions import NotImplementedForSymbol

__all__ = [
    "MXNetError",
    "NotImplementedForSymbol",
    "data_dir",
    "integer_types",
    "mx_real_t",
    "numeric_types",
    "py_str",
    "string_types",
]

mx_real_t = np.float32
string_types = (str,)
numeric_types = (float, int, np.generic)
integer_types = (int, np.int32, np.int64)
py_str = bytes.decode


def data_dir() -> str:
    """The folder in which scripts keep their models and data sets."""
    return os.environ.get("MXNET_HOME", str(Path.home() / ".mxnet"))


def _as_list(obj: Any) -> Any:
    """Wraps anything but a list or a tuple in a list. MXNet's examples import this private name."""
    return obj if isinstance(obj, list | tuple) else [obj]
