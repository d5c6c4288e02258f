"""The optimizer steps that scripts call by hand. Each changes its states in place."""

from typing import Any

from refold.mx.ndarray.ndarray import NDArray

__all__ = ["adam_update", "nag_mom_update", "rmsprop_update", "sgd_mom_update", "sgd_update"]


def _clipped(x: Any, bound: float | None) -> Any:
    return x if bound is None or bound < 0 else x.clip(-bound, bound)


def _delivered(weight: Any, out: NDArray | None) -> Any:
    return weight if out is None else weight.copyto(out)


def _sgd_gradient(
    weight: Any,
    grad: Any,
    wd: float = 0,
    rescale_grad: float = 1,
    clip_gradient: float | None = None,
    lazy_update: bool = True,
    name: str | None = None,
) -> Any:
    return _clipped(grad * rescale_grad, clip_gradient) + weight * wd


def _adaptive_gradient(
    weight: Any, grad: Any, clip_gradient: float | None = None, **settings: Any
) -> Any:
    """Here the decay is clipped too."""
    return _clipped(_sgd_gradient(weight, grad, **settings), clip_gradient)


def sgd_update(weight: Any, grad: Any, lr: float, *, out: Any = None, **settings: Any) -> Any:
    return _delivered(weight - _sgd_gradient(weight, grad, **settings) * lr, out)


def sgd_mom_update(
    weight: Any,
    grad: Any,
    mom: Any,
    lr: float,
    momentum: float = 0,
    *,
    out: Any = None,
    **settings: Any,
) -> Any:
    mom[:] = mom * momentum - _sgd_gradient(weight, grad, **settings) * lr
    return _delivered(weight + mom, out)


def nag_mom_update(
    weight: Any,
    grad: Any,
    mom: Any,
    lr: float,
    momentum: float = 0,
    *,
    out: Any = None,
    **settings: Any,
) -> Any:
    step = _sgd_gradient(weight, grad, **settings) * lr
    mom[:] = mom * momentum - step
    return _delivered(weight + mom * momentum - step, out)


def adam_update(
    weight: Any,
    grad: Any,
    mean: Any,
    var: Any,
    lr: float,
    beta1: float = 0.9,
    beta2: float = 0.999,
    epsilon: float = 1e-8,
    *,
    out: Any = None,
    **settings: Any,
) -> Any:
    grad = _adaptive_gradient(weight, grad, **settings)
    mean[:] = mean * beta1 + grad * (1 - beta1)
    var[:] = var * beta2 + grad * grad * (1 - beta2)
    return _delivered(weight - mean * lr / (var.sqrt() + epsilon), out)


def rmsprop_update(
    weight: Any,
    grad: Any,
    n: Any,
    lr: float,
    gamma1: float = 0.95,
    epsilon: float = 1e-8,
    *,
    clip_weights: float | None = None,
    out: Any = None,
    **settings: Any,
) -> Any:
    grad = _adaptive_gradient(weight, grad, **settings)
    n[:] = n * gamma1 + grad * grad * (1 - gamma1)
    return _delivered(_clipped(weight - grad * lr / (n + epsilon).sqrt(), clip_weights), out)
