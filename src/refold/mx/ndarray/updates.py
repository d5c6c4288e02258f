"""The optimizer steps that scripts call by hand. Each changes its states in place."""

import sys
from typing import Any

from refold.mx.ndarray.ndarray import NDArray

__all__ = ["adam_update", "nag_mom_update", "rmsprop_update", "sgd_mom_update", "sgd_update"]


def _step(
    rule: str,
    weight: NDArray,
    grad: NDArray,
    *states: NDArray,
    lr: float,
    out: NDArray | None = None,
    name: str | None = None,
    **settings: Any,
) -> NDArray:
    """One update by the optimizer of that name."""
    from refold.mx.optimizer import create  # which is itself built on mx.nd

    new = weight if out is weight else weight.copy()
    create(rule, learning_rate=lr, **settings).update(0, new, grad, states)
    return new if out is None or out is new else new.copyto(out)


def sgd_update(weight: NDArray, grad: NDArray, lr: float, **settings: Any) -> NDArray:
    return _step("sgd", weight, grad, lr=lr, **settings)


def sgd_mom_update(
    weight: NDArray, grad: NDArray, mom: NDArray, lr: float, momentum: float = 0, **settings: Any
) -> NDArray:
    return _step("sgd", weight, grad, mom, lr=lr, momentum=momentum, **settings)


def nag_mom_update(
    weight: NDArray, grad: NDArray, mom: NDArray, lr: float, momentum: float = 0, **settings: Any
) -> NDArray:
    return _step("nag", weight, grad, mom, lr=lr, momentum=momentum, **settings)


def adam_update(
    weight: NDArray,
    grad: NDArray,
    mean: NDArray,
    var: NDArray,
    lr: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    **settings: Any,
) -> NDArray:
    """Correcting the bias of early steps is left to the caller, so this is taken as a late one."""
    settings |= {"beta1": beta1, "beta2": beta2, "epsilon": epsilon}
    return _step("adam", weight, grad, mean, var, lr=lr, begin_num_update=sys.maxsize, **settings)


def rmsprop_update(
    weight: NDArray,
    grad: NDArray,
    n: NDArray,
    lr: float,
    gamma1: float = 0.95,
    epsilon: float = 1e-8,
    **settings: Any,
) -> NDArray:
    return _step("rmsprop", weight, grad, n, lr=lr, gamma1=gamma1, epsilon=epsilon, **settings)
