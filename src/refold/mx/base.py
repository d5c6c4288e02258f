"""Where MXNet keeps its error, and the types that scripts test against."""

import numpy as np

from refold.errors import Error as MXNetError

__all__ = ["MXNetError", "integer_types", "mx_real_t", "numeric_types", "string_types"]

mx_real_t = np.float32
string_types = (str,)
numeric_types = (float, int, np.generic)
integer_types = (int, np.int32, np.int64)
