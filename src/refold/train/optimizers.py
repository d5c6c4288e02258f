"""What each optimizer does to one weight, as a graph.

A formula takes the numbers of the step, the weight, its gradient and its states, and gives the next
weight and states. The gradient is already rescaled, but not yet clipped: the formulas differ on
whether weight decay is clipped too. A bound that is not wanted is infinite.
"""

import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace

from refold.ir.dtypes import INT32
from refold.ir.elementwise import absolute, cast, equal, maximum, minimum, select, sign, sqrt
from refold.ir.graph import Value
from refold.ir.random import KEY, normal_from, uniform
from refold.ir.reductions import reduce_mean, reduce_sum
from refold.ir.views import full_like, iota, reshape

Hyperparameters = SimpleNamespace  # of one step, each a value of no dimensions
Formula = Callable[..., Sequence[Value]]


def unbiasing(decay: float, step: int) -> float:
    """What makes up for a moving average having started at 0."""
    return 1 / (1 - decay**step)


def _clipped(x: Value, bound: Value) -> Value:
    return maximum(minimum(x, bound), -bound)


def _average(old: Value, new: Value, decay: Value) -> Value:
    return decay * old + (1 - decay) * new


def _moments(n: Hyperparameters, grad: Value, mean: Value, square: Value) -> tuple[Value, Value]:
    return _average(mean, grad, n.beta1), _average(square, grad * grad, n.beta2)


def _norm(x: Value) -> Value:
    return sqrt(reduce_sum(x * x, range(x.rank)))


def _decay(n: Hyperparameters, weight: Value) -> Value:
    """No decay is 0 even for an infinite weight, such as a bias that rules a class out."""
    return select(equal(n.wd, 0), 0, n.wd * weight)


def _slope(n: Hyperparameters, weight: Value, grad: Value) -> Value:
    return _clipped(grad, n.clip) + _decay(n, weight)


def _descend(n: Hyperparameters, weight: Value, descent: Value, *states: Value) -> Sequence[Value]:
    """With momentum if there is a state for it."""
    if not states:
        return [weight - descent]
    velocity = n.momentum * states[0] - descent
    return weight + velocity, velocity


# Gradient descent


def sgd(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    return _descend(n, weight, n.lr * _slope(n, weight, grad), *states)


def nag(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    descent = n.lr * _slope(n, weight, grad)
    if not states:
        return [weight - descent]
    ahead = weight + n.momentum * (n.momentum * states[0] - descent) - descent
    # As in MXNet, the decay that it remembers is that of the new weight.
    return ahead, n.momentum * states[0] - n.lr * _slope(n, ahead, grad)


def heavy_ball(n: Hyperparameters, weight: Value, grad: Value, total: Value) -> Sequence[Value]:
    """Its state is a sum of slopes, so a change of the rate acts at once. With `ahead` 1 and
    `behind` equal to the momentum, it is Nesterov's method."""
    slope = _slope(n, weight, grad)
    total = n.momentum * total + n.undamped * slope
    return weight - n.lr * (n.ahead * slope + n.behind * total), total


def signum(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    if not states:
        return [weight - n.lr * (sign(grad) + _decay(n, weight))]
    velocity = _average(states[0], -_slope(n, weight, grad), n.momentum)
    return weight + n.lr * (sign(velocity) - n.wd_lh * weight), velocity


def sgld(n: Hyperparameters, weight: Value, grad: Value) -> Sequence[Value]:
    """The random key comes as the upper and the lower 16 bits of each of its two words."""
    is_second = iota(KEY.shape, INT32) > 0
    pieces = select(is_second, n.upper1, n.upper0), select(is_second, n.lower1, n.lower0)
    upper, lower = (cast(cast(piece, INT32), KEY.dtype) for piece in pieces)
    draws = (uniform(upper * 2**16 + lower, stream, weight.shape) for stream in range(2))
    noise = normal_from(*(cast(draw, weight.dtype) for draw in draws))
    return [weight - n.lr / 2 * _slope(n, weight, grad) + sqrt(n.lr) * noise]


def dcasgd(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    """The last state is the weight before the previous step."""
    grad = _clipped(grad, n.clip)
    slope = grad + _decay(n, weight) + n.lamda * grad * grad * (weight - states[-1])
    return *_descend(n, weight, n.lr * slope, *states[:-1]), weight


# A rate for each layer


def lars_rate(n: Hyperparameters, weight_norm: Value, grad_norm: Value) -> Value:
    trust = n.eta * weight_norm / (grad_norm + n.wd * weight_norm + n.eps)
    return select((weight_norm > 0) & (grad_norm > 0), n.lr * trust, n.lr)


def lars(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    rate = lars_rate(n, _norm(weight), _norm(grad))
    return _descend(n, weight, rate * _slope(n, weight, grad), *states)


def lbsgd(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    """The last state sums the gradients until a step is `due`. A `boost` of the rate that is not
    positive stands for one that follows the norms."""
    total = states[-1] + grad
    mean = total / n.batch_scale
    weight_norm, raw_norm = _norm(weight), _norm(mean) / absolute(n.rescale)
    trust = weight_norm / sqrt(raw_norm * raw_norm + n.wd * weight_norm * weight_norm + 1e-18)
    boost = select(n.boost > 0, n.boost, maximum(minimum(trust, 100), 0.01))
    stepped = _descend(n, weight, n.lr * boost * _slope(n, weight, mean), *states[:-1])
    pairs = zip((*stepped, full_like(total, 0)), (weight, *states[:-1], total), strict=True)
    return [select(n.due > 0, new, waiting) for new, waiting in pairs]


def lamb_direction(
    n: Hyperparameters, weight: Value, grad: Value, *states: Value
) -> Sequence[Value]:
    """Gives the direction in place of the next weight."""
    mean, square = _moments(n, _clipped(grad, n.clip), *states)
    return (
        mean * n.unbias1 / (sqrt(square * n.unbias2) + n.epsilon) + _decay(n, weight),
        mean,
        square,
    )


def lamb_step(n: Hyperparameters, weight: Value, direction: Value, *norms: Value) -> Value:
    """`norms` are those of the weight and the direction."""
    length = minimum(maximum(norms[0], n.lower_bound), n.upper_bound)
    trust = select((length > 0) & (norms[1] > 0), length / norms[1], 1)
    step: Value = n.lr * trust * direction
    return weight - step


def lamb(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    direction, *moments = lamb_direction(n, weight, grad, *states)
    return lamb_step(n, weight, direction, _norm(weight), _norm(direction)), *moments


def lans(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    """Blends two of LAMB's steps: along the mean, and along the gradient, which has length 1."""
    length = _norm(grad)
    grad = _clipped(grad / select(length > 0, length, 1), n.clip)
    mean, square = _moments(n, grad, *states)
    root = sqrt(square * n.unbias2) + n.epsilon
    directions = [x / root + _decay(n, weight) for x in (mean * n.unbias1, grad)]
    slow, fast = (lamb_step(n, weight, x, _norm(weight), _norm(x)) for x in directions)
    return _average(slow, fast, n.beta1), mean, square


# A rate for each element


def adam(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    mean, square = _moments(n, _clipped(grad + _decay(n, weight), n.clip), *states)
    return weight - n.lr * n.correction * mean / (sqrt(square) + n.epsilon), mean, square


def adamw(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    mean, square = _moments(n, _clipped(grad, n.clip), *states)
    descent = n.eta * n.lr * mean / (sqrt(square) + n.epsilon)
    return weight * (1 - n.eta * n.wd) - descent, mean, square


def adabelief(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    grad = _clipped(grad + _decay(n, weight), n.clip)
    mean = _average(states[0], grad, n.beta1)
    variance = _average(states[1], (grad - mean) * (grad - mean), n.beta2) + n.epsilon
    return weight - n.lr * n.correction * mean / (sqrt(variance) + n.epsilon), mean, variance


def adam_with_direct_decay(
    n: Hyperparameters, weight: Value, grad: Value, *states: Value
) -> Sequence[Value]:
    """`adamw`, in which the corrected rate scales the decay too."""
    scaled = SimpleNamespace(**vars(n) | {"lr": 1, "eta": n.lr * n.correction})
    return adamw(scaled, weight, grad, *states)


def adamax(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    grad = _clipped(grad + _decay(n, weight), n.clip)
    mean = _average(states[0], grad, n.beta1)
    largest = maximum(n.beta2 * states[1], absolute(grad))
    direction = mean / select(largest > 0, largest, 1)  # 0 until there is a gradient
    return weight - n.lr * n.correction * direction, mean, largest


def nadam(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    grad = _clipped(grad + _decay(n, weight), n.clip)
    mean, square = _moments(n, grad, *states)
    ahead = n.grad_share * grad + n.mean_share * mean
    return weight - n.lr * ahead / (sqrt(square * n.correction) + n.epsilon), mean, square


def adagrad(n: Hyperparameters, weight: Value, grad: Value, total: Value) -> Sequence[Value]:
    """If `total` has one column, the elements of a row share it."""
    grad = _clipped(grad, n.clip)
    square = grad * grad
    total += square if total.shape == grad.shape else reshape(reduce_mean(square, [1]), total.shape)
    return weight - n.lr * (grad / sqrt(total + n.epsilon) + _decay(n, weight)), total


def adafactor(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    """For a matrix, the states are the mean squares of its rows and of its columns."""
    if len(states) == 1:
        news = [square := _average(states[0], grad * grad, n.beta2)]
    else:
        pairs = zip(states, (-1, -2), strict=True)
        news = [_average(old, reduce_mean(grad * grad, [axis]), n.beta2) for old, axis in pairs]
        square = news[0] / maximum(reduce_mean(news[0], [-2]), n.epsilon) * news[1]
    direction, root = grad / sqrt(maximum(square, n.epsilon * n.epsilon)), math.sqrt(weight.size)
    rate = n.lr * maximum(_norm(weight) / root, n.least_size)
    return weight * (1 - n.wd) - rate / maximum(
        _norm(direction) / root / n.clip, 1
    ) * direction, *news


def rmsprop(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    """Centred, and with momentum, if there are three states."""
    grad = _clipped(grad + _decay(n, weight), n.clip)
    square = _average(states[0], grad * grad, n.gamma1)
    if len(states) == 1:
        return _clipped(weight - n.lr * grad / sqrt(square + n.epsilon), n.bound), square
    mean = _average(states[1], grad, n.gamma1)
    velocity = n.gamma2 * states[2] - n.lr * grad / sqrt(square - mean * mean + n.epsilon)
    return _clipped(weight + velocity, n.bound), square, mean, velocity


def adadelta(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    grad = _clipped(grad, n.clip)
    square = _average(states[0], grad * grad, n.rho)
    step = sqrt(states[1] + n.epsilon) / sqrt(square + n.epsilon) * grad
    return weight - (step + _decay(n, weight)), square, _average(states[1], step * step, n.rho)


def ftrl(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    grad = _clipped(grad, n.clip)
    total = states[1] + grad * grad
    pull = states[0] + grad - (sqrt(total) - sqrt(states[1])) * weight / n.lr
    leader = (sign(pull) * n.lamda1 - pull) / ((n.beta + sqrt(total)) / n.lr + n.wd)
    return select(absolute(pull) > n.lamda1, leader, 0), pull, total


def ftml(n: Hyperparameters, weight: Value, grad: Value, *states: Value) -> Sequence[Value]:
    grad = _clipped(grad + _decay(n, weight), n.clip)
    square = _average(states[1], grad * grad, n.beta2)
    stiffness = (sqrt(square * n.unbias2) + n.epsilon) / (n.lr * n.unbias1)
    pull = _average(states[2], grad, n.beta1) - (stiffness - n.beta1 * states[0]) * weight
    return -pull / stiffness, stiffness, square, pull
