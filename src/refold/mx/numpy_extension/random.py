"""`mx.npx.random`: the samplers that NumPy does not have."""

from typing import Any

import numpy as onp

from refold.mx.compat.exceptions import InvalidValue
from refold.mx.numpy import random
from refold.mx.numpy.inspection import shape
from refold.mx.numpy.joining import stack
from refold.mx.numpy.multiarray import dtype_or_default, placed, sizes
from refold.mx.numpy.random import seed
from refold.mx.numpy_extension.layers import operator_function

__all__ = ["bernoulli", "categorical", "multinomial", "normal_n", "seed", "uniform_n"]

categorical = operator_function("categorical", "_sample_multinomial")


@placed
def bernoulli(
    prob: Any = None,
    logit: Any = None,
    size: Any = None,
    dtype: Any = None,
    device: Any = None,
    out: Any = None,
) -> Any:
    if (prob is None) == (logit is None):
        raise InvalidValue("bernoulli takes either prob or logit")
    given = {"prob": prob} if logit is None else {"logit": logit}
    attrs = {"is_logit": prob is None, "dtype": dtype_or_default(dtype), "out": out}
    return random.draw("bernoulli", given, size, device, **attrs)


@placed
def multinomial(n: Any, p: Any, shape: Any = (), dtype: Any = None, device: Any = None) -> Any:
    """Counts the outcomes of each number of trials in `n`. The last axis of `p` has the chances.
    It reads the values of `n`, so a block that calls it cannot be traced."""
    if n.shape != p.shape[:-1] or not n.size:
        raise InvalidValue(f"p, of shape {p.shape}, needs a row for each n, of shape {n.shape}")
    rows = zip(n.reshape(-1).tolist(), p.reshape(n.size, -1), strict=True)
    counts = stack([random.multinomial(trials, chances, shape) for trials, chances in rows])
    counts = counts.reshape(n.shape + counts.shape[1:]).astype(dtype or p.dtype)
    return counts.to_device(device or p.context)


def _size(batch_shape: Any, *parameters: Any) -> tuple[int, ...]:
    batch = () if batch_shape is None else sizes(batch_shape)
    return batch + onp.broadcast_shapes(*map(shape, parameters))


@placed
def uniform_n(
    low: Any = 0.0, high: Any = 1.0, batch_shape: Any = None, dtype: Any = None, device: Any = None
) -> Any:
    """Like `np.random.uniform`, but `batch_shape` comes before the shape of the parameters."""
    return random.uniform(low, high, _size(batch_shape, low, high), dtype, device)


@placed
def normal_n(
    loc: Any = 0.0, scale: Any = 1.0, batch_shape: Any = None, dtype: Any = None, device: Any = None
) -> Any:
    """Like `np.random.normal`, but `batch_shape` comes before the shape of the parameters."""
    return random.normal(loc, scale, _size(batch_shape, loc, scale), dtype, device)
