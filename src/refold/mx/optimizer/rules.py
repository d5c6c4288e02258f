"""The built-in optimizers. They differ on whether weight decay is clipped, as MXNet's do."""

import math
from collections.abc import Sequence
from typing import Any

from refold.ir.elementwise import absolute, maximum, minimum, select, sign, sqrt
from refold.ir.graph import Value
from refold.mx.optimizer.base import OPTIMIZERS
from refold.mx.optimizer.traced import Numbers, Traced


def _clipped(x: Value, bound: Value) -> Value:
    return maximum(minimum(x, bound), -bound)


def _average(old: Value, new: Value, decay: Value) -> Value:
    return decay * old + (1 - decay) * new


@OPTIMIZERS.register
@OPTIMIZERS.alias("ccsgd")
class SGD(Traced):
    """Gradient descent, with momentum if it is not 0."""

    _settings = ("momentum",)

    def __init__(self, momentum: float = 0.0, lazy_update: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum = momentum

    @property
    def _state_count(self) -> int:
        return int(self.momentum != 0)

    @staticmethod
    def _rule(n: Numbers, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
        descent = n.lr * (_clipped(grad, n.clip) + n.wd * weight)
        if not states:
            return [weight - descent]
        velocity = n.momentum * states[0] - descent
        return weight + velocity, velocity


@OPTIMIZERS.register
class NAG(SGD):
    """Nesterov's momentum, which looks one step ahead."""

    @staticmethod
    def _rule(n: Numbers, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
        descent = n.lr * (_clipped(grad, n.clip) + n.wd * weight)
        if not states:
            return [weight - descent]
        ahead = weight + n.momentum * (n.momentum * states[0] - descent) - descent
        # As in MXNet, the decay that it remembers is that of the new weight.
        return ahead, n.momentum * states[0] - n.lr * (_clipped(grad, n.clip) + n.wd * ahead)


@OPTIMIZERS.register
class Signum(SGD):
    """Steps by the sign of the momentum. `wd_lh` is decay that bypasses it."""

    _settings = ("momentum", "wd_lh")  # type: ignore[assignment]

    def __init__(
        self, learning_rate: float = 0.01, momentum: float = 0.9, wd_lh: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(momentum, learning_rate=learning_rate, **kwargs)
        self.wd_lh = wd_lh

    @staticmethod
    def _rule(n: Numbers, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
        if not states:
            return [weight - n.lr * (sign(grad) + n.wd * weight)]
        velocity = _average(states[0], -(_clipped(grad, n.clip) + n.wd * weight), n.momentum)
        return weight + n.lr * (sign(velocity) - n.wd_lh * weight), velocity


def _moments(n: Numbers, grad: Value, mean: Value, square: Value) -> tuple[Value, Value]:
    return _average(mean, grad, n.beta1), _average(square, grad * grad, n.beta2)


@OPTIMIZERS.register
class Adam(Traced):
    """Scales the mean gradient by the root of its mean square."""

    _settings, _derived, _state_count = ("beta1", "beta2", "epsilon"), ("correction",), 2

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        lazy_update: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon

    def _derive(self, step: int) -> Sequence[float]:
        return [math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)]

    @staticmethod
    def _rule(n: Numbers, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
        mean, square = _moments(n, _clipped(grad + n.wd * weight, n.clip), *states)
        return weight - n.lr * n.correction * mean / (sqrt(square) + n.epsilon), mean, square


@OPTIMIZERS.register
class Adamax(Traced):
    """Adam with a decaying maximum for the root mean square."""

    _settings, _derived, _state_count = ("beta1", "beta2"), ("correction",), 2

    def __init__(
        self, learning_rate: float = 0.002, beta1: float = 0.9, beta2: float = 0.999, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta1, self.beta2 = beta1, beta2

    def _derive(self, step: int) -> Sequence[float]:
        return [1 / (1 - self.beta1**step)]

    @staticmethod
    def _rule(n: Numbers, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
        grad = _clipped(grad + n.wd * weight, n.clip)
        mean = _average(states[0], grad, n.beta1)
        largest = maximum(n.beta2 * states[1], absolute(grad))
        direction = mean / select(largest > 0, largest, 1)  # 0 until there is a gradient
        return weight - n.lr * n.correction * direction, mean, largest


@OPTIMIZERS.register
class Nadam(Traced):
    """Adam with Nesterov's momentum, which grows on a schedule."""

    _settings, _state_count = ("beta1", "beta2", "epsilon"), 2
    _derived = ("grad_share", "mean_share", "correction")

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-8,
        schedule_decay: float = 0.004,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.schedule_decay, self.m_schedule = schedule_decay, 1.0

    def _derive(self, step: int) -> Sequence[float]:
        now, then = (
            self.beta1 * (1 - 0.5 * 0.96 ** (t * self.schedule_decay)) for t in (step, step + 1)
        )
        self.m_schedule *= now
        shares = (1 - now) / (1 - self.m_schedule), then / (1 - self.m_schedule * then)
        return *shares, 1 / (1 - self.beta2**step)

    @staticmethod
    def _rule(n: Numbers, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
        grad = _clipped(grad + n.wd * weight, n.clip)
        mean, square = _moments(n, grad, *states)
        ahead = n.grad_share * grad + n.mean_share * mean
        return weight - n.lr * ahead / (sqrt(square * n.correction) + n.epsilon), mean, square


@OPTIMIZERS.register
class AdaGrad(Traced):
    """Scales the gradient by the root of the sum of all its squares so far."""

    _settings, _state_count = ("float_stable_eps",), 1

    def __init__(self, eps: float = 1e-7, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.float_stable_eps = eps

    @staticmethod
    def _rule(n: Numbers, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
        grad = _clipped(grad, n.clip)
        total = states[0] + grad * grad
        return weight - n.lr * (grad / sqrt(total + n.float_stable_eps) + n.wd * weight), total


@OPTIMIZERS.register
class RMSProp(Traced):
    """Scales the gradient by its root mean square or, if `centered`, by its standard deviation
    and with momentum `gamma2`."""

    _settings, _derived = ("gamma1", "gamma2", "epsilon"), ("bound",)

    def __init__(
        self,
        learning_rate: float = 0.001,
        gamma1: float = 0.9,
        gamma2: float = 0.9,
        epsilon: float = 1e-8,
        centered: bool = False,
        clip_weights: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.gamma1, self.gamma2, self.epsilon = gamma1, gamma2, epsilon
        self.centered, self.clip_weights = centered, clip_weights

    @property
    def _state_count(self) -> int:
        return 3 if self.centered else 1

    def _derive(self, step: int) -> Sequence[float]:
        return [self.clip_weights if self.clip_weights and self.clip_weights > 0 else math.inf]

    @staticmethod
    def _rule(n: Numbers, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
        grad = _clipped(grad + n.wd * weight, n.clip)
        square = _average(states[0], grad * grad, n.gamma1)
        if len(states) == 1:
            return _clipped(weight - n.lr * grad / sqrt(square + n.epsilon), n.bound), square
        mean = _average(states[1], grad, n.gamma1)
        velocity = n.gamma2 * states[2] - n.lr * grad / sqrt(square - mean * mean + n.epsilon)
        return _clipped(weight + velocity, n.bound), square, mean, velocity


@OPTIMIZERS.register
class AdaDelta(Traced):
    """Takes its step size from its earlier steps, and ignores the learning rate."""

    _settings, _state_count = ("rho", "epsilon"), 2

    def __init__(self, rho: float = 0.9, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rho, self.epsilon = rho, epsilon

    @staticmethod
    def _rule(n: Numbers, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
        grad = _clipped(grad, n.clip)
        square = _average(states[0], grad * grad, n.rho)
        step = sqrt(states[1] + n.epsilon) / sqrt(square + n.epsilon) * grad
        return weight - (step + n.wd * weight), square, _average(states[1], step * step, n.rho)


@OPTIMIZERS.register
class Ftrl(Traced):
    """Follows the regularised leader. `lamda1` is the L1 penalty, which drives weights to 0."""

    _settings, _state_count = ("lamda1", "beta"), 2

    def __init__(
        self, lamda1: float = 0.01, learning_rate: float = 0.1, beta: float = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)  # unlike the others, it leaves a schedule's base_lr alone
        self.lr, self.lamda1, self.beta = learning_rate, lamda1, beta

    @staticmethod
    def _rule(n: Numbers, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
        grad = _clipped(grad, n.clip)
        total = states[1] + grad * grad
        pull = states[0] + grad - (sqrt(total) - sqrt(states[1])) * weight / n.lr
        leader = (sign(pull) * n.lamda1 - pull) / ((n.beta + sqrt(total)) / n.lr + n.wd)
        return select(absolute(pull) > n.lamda1, leader, 0), pull, total
