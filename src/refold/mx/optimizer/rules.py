"""MXNet's optimizers: the settings of each, and the numbers that it gives its formula."""

import math
from collections.abc import Sequence
from random import Random
from typing import TYPE_CHECKING, Any

from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.compat.refusals import refuse
from refold.mx.ndarray.ndarray import NDArray
from refold.mx.optimizer.base import OPTIMIZERS, Index, Optimizer
from refold.mx.optimizer.traced import TracedOptimizer
from refold.mx.random import next_key
from refold.train import optimizers
from refold.train.optimizers import Formula, unbiasing

if TYPE_CHECKING:
    from refold.runtime.collectives import Workers


def _bound(setting: float | None) -> float:
    return setting if setting and setting > 0 else math.inf


@OPTIMIZERS.register
class SGD(TracedOptimizer):
    """Gradient descent, with momentum if it is not 0."""

    _rule = staticmethod(optimizers.sgd)
    _settings: tuple[str, ...] = ("momentum",)
    _master_first = False

    def __init__(self, momentum: float = 0.0, lazy_update: bool = True, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum, self.lazy_update = momentum, lazy_update

    @property
    def _state_count(self) -> int:
        return int(self.momentum != 0)

    def _is_lazy(self) -> bool:
        return self.lazy_update


@OPTIMIZERS.register
class ccSGD(SGD):
    """MXNet's deprecated name for `SGD`."""


@OPTIMIZERS.register
class NAG(SGD):
    """Nesterov's momentum, which looks one step ahead."""

    _rule = staticmethod(optimizers.nag)

    def _is_lazy(self) -> bool:
        return False


@OPTIMIZERS.register
class Signum(SGD):
    """Steps by the sign of the momentum. `wd_lh` is decay that bypasses it."""

    _rule = staticmethod(optimizers.signum)
    _settings, _master_first = ("momentum", "wd_lh"), True

    def __init__(
        self, learning_rate: float = 0.01, momentum: float = 0.9, wd_lh: float = 0.0, **kwargs: Any
    ) -> None:
        super().__init__(momentum, learning_rate=learning_rate, **kwargs)
        self.wd_lh = wd_lh

    def _is_lazy(self) -> bool:
        return False


@OPTIMIZERS.register
class Adam(TracedOptimizer):
    """Scales the mean gradient by the root of its mean square."""

    _rule = staticmethod(optimizers.adam)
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
        self.lazy_update = lazy_update

    def _is_lazy(self) -> bool:
        return self.lazy_update

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        return [math.sqrt(1 - self.beta2**step) / (1 - self.beta1**step)]


@OPTIMIZERS.register
class AdamW(Adam):
    """Adam with weight decay that bypasses the averages."""

    _rule = staticmethod(optimizers.adam_with_direct_decay)
    _sources = ("correct_bias",)

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        correct_bias: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate, beta1, beta2, epsilon, False, **kwargs)
        self.correct_bias = correct_bias

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        return super()._derive(index, step) if self.correct_bias else [1]


@OPTIMIZERS.register
class AdaBelief(AdamW):
    """Scales the mean gradient by how far the gradients stray from it. Its decay is Adam's."""

    _rule = staticmethod(optimizers.adabelief)


@OPTIMIZERS.register
class Adamax(TracedOptimizer):
    """Adam with a decaying maximum for the root mean square."""

    _rule = staticmethod(optimizers.adamax)
    _clips_at_zero = True
    _settings, _derived, _state_count = ("beta1", "beta2"), ("correction",), 2

    def __init__(
        self, learning_rate: float = 0.002, beta1: float = 0.9, beta2: float = 0.999, **kwargs: Any
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta1, self.beta2 = beta1, beta2

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        return [unbiasing(self.beta1, step)]


@OPTIMIZERS.register
class Nadam(TracedOptimizer):
    """Adam with Nesterov's momentum, which grows on a schedule."""

    _rule = staticmethod(optimizers.nadam)
    _clips_at_zero = True
    _settings, _state_count = ("beta1", "beta2", "epsilon"), 2
    _derived = ("grad_share", "mean_share", "correction")
    _sources, _progress = ("schedule_decay",), ("m_schedule",)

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

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        now, then = (
            self.beta1 * (1 - 0.5 * 0.96 ** (t * self.schedule_decay)) for t in (step, step + 1)
        )
        self.m_schedule *= now
        shares = (1 - now) / (1 - self.m_schedule), then / (1 - self.m_schedule * then)
        return *shares, unbiasing(self.beta2, step)


@OPTIMIZERS.register
class AdaGrad(TracedOptimizer):
    """Scales the gradient by the root of the sum of all its squares so far."""

    _rule = staticmethod(optimizers.adagrad)
    _clips_at_zero = True
    _derived, _sources, _state_count = ("epsilon",), ("float_stable_eps",), 1

    def __init__(self, eps: float = 1e-7, **kwargs: Any) -> None:
        self.float_stable_eps = kwargs.pop("epsilon", eps)
        super().__init__(**kwargs)

    def _is_lazy(self) -> bool:
        return True

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        return [self.float_stable_eps]


@OPTIMIZERS.register
class GroupAdaGrad(AdaGrad):
    """AdaGrad with one rate for each row of a matrix, such as an embedding."""

    def __init__(self, eps: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(eps, **kwargs)

    def _state_shape(self, weight: NDArray) -> tuple[int, ...]:
        if weight.ndim != 2:
            raise FailedCheck(f"GroupAdaGrad updates matrices, not a weight of {weight.shape}")
        return len(weight), 1

    def _get_wd(self, index: Index) -> float:
        if wd := super()._get_wd(index):
            raise FailedCheck(f"GroupAdaGrad takes no weight decay, but wd is {wd}")
        return 0


@OPTIMIZERS.register
class RMSProp(TracedOptimizer):
    """Scales the gradient by its root mean square or, if `centered`, by its standard deviation
    and with momentum `gamma2`. MXNet 2 calls the gammas `rho` and `momentum`."""

    _rule = staticmethod(optimizers.rmsprop)
    _settings, _derived = ("gamma1", "gamma2", "epsilon"), ("bound",)
    _sources = ("clip_weights",)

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
        self.gamma1, self.gamma2 = kwargs.pop("rho", gamma1), kwargs.pop("momentum", gamma2)
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.epsilon = epsilon
        self.centered, self.clip_weights = centered, clip_weights

    @property
    def _state_count(self) -> int:
        return 3 if self.centered else 1

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        return [_bound(self.clip_weights)]

    def _first_state(self, weight: NDArray) -> Any:
        state = super()._first_state(weight)
        return state if self.centered else (state,)


@OPTIMIZERS.register
class AdaDelta(TracedOptimizer):
    """Takes its step size from its earlier steps, and ignores the learning rate."""

    _rule = staticmethod(optimizers.adadelta)
    _clips_at_zero = True
    _settings, _state_count = ("rho", "epsilon"), 2

    def __init__(self, rho: float = 0.9, epsilon: float = 1e-5, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rho, self.epsilon = rho, epsilon


@OPTIMIZERS.register
class Ftrl(TracedOptimizer):
    """Follows the regularised leader. `lamda1` is the L1 penalty, which drives weights to 0."""

    _rule = staticmethod(optimizers.ftrl)
    _settings, _state_count = ("lamda1", "beta"), 2

    def __init__(
        self, lamda1: float = 0.01, learning_rate: float = 0.1, beta: float = 1, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)  # unlike the others, it leaves a schedule's base_lr alone
        self.lr, self.lamda1, self.beta = learning_rate, lamda1, beta


@OPTIMIZERS.register
class FTML(TracedOptimizer):
    """Follows the moving leader: as Ftrl, but recent gradients count for more."""

    _rule = staticmethod(optimizers.ftml)
    _settings, _derived, _state_count = ("beta1", "beta2", "epsilon"), ("unbias1", "unbias2"), 3

    def __init__(
        self, beta1: float = 0.6, beta2: float = 0.999, epsilon: float = 1e-8, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        return unbiasing(self.beta1, step), unbiasing(self.beta2, step)


@OPTIMIZERS.register
class LAMB(TracedOptimizer):
    """Adam's direction, scaled to the norm of the weight, which is taken within the bounds."""

    _rule = staticmethod(optimizers.lamb)
    _settings, _state_count = ("beta1", "beta2", "epsilon"), 2
    _derived = ("unbias1", "unbias2", "lower_bound", "upper_bound")
    _sources = ("lower_bound", "upper_bound", "bias_correction")

    def __init__(
        self,
        learning_rate: float = 0.001,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-6,
        lower_bound: float | None = None,
        upper_bound: float | None = None,
        bias_correction: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(learning_rate=learning_rate, **kwargs)
        self.beta1, self.beta2, self.epsilon = beta1, beta2, epsilon
        self.lower_bound, self.upper_bound = lower_bound, upper_bound
        self.bias_correction = bias_correction

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        betas = self.beta1, self.beta2
        factors = [unbiasing(beta, step) if self.bias_correction else 1 for beta in betas]
        return *factors, self.lower_bound or 0, _bound(self.upper_bound)


@OPTIMIZERS.register
class LANS(LAMB):
    """LAMB on gradients of length 1, with Nesterov's momentum."""

    _rule = staticmethod(optimizers.lans)


@OPTIMIZERS.register
class LARS(SGD):
    """Scales each layer's rate by `eta` times the norm of its weight over that of its gradient,
    but for a gamma, a beta or a bias. With `momentum_correction`, momentum follows the rate."""

    _rule = staticmethod(optimizers.lars)
    _settings, _derived, _progress = ("eta", "eps"), ("momentum",), ("_last_rates",)
    _sources, _decaying = ("momentum", "momentum_correction"), ("_weight",)

    def __init__(
        self,
        momentum: float = 0.0,
        lazy_update: bool = True,
        eta: float = 0.001,
        eps: float = 0,
        momentum_correction: bool = True,
        **kwargs: Any,
    ) -> None:
        self.eps = kwargs.pop("epsilon", eps)
        super().__init__(momentum, lazy_update, **kwargs)
        self.eta, self.momentum_correction = eta, momentum_correction
        self._last_rates: dict[Index, float] = {}

    def _rule_for(self, index: Index) -> Formula:
        is_spared = str(self.idx2name.get(index, index)).endswith(("gamma", "beta", "bias"))
        return optimizers.sgd if is_spared else self._rule

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        rate, last = self.learning_rate, self._last_rates.get(index)
        self._last_rates[index] = rate
        return [self.momentum * (rate / last if self.momentum_correction and last else 1)]


@OPTIMIZERS.register
class LBSGD(TracedOptimizer):
    """Takes one step for `batch_scale` batches, at a rate that warms up to as many times the
    usual one, or that follows each layer's norms if `warmup_strategy` is "lars"."""

    _rule = staticmethod(optimizers.lbsgd)
    _settings, _derived = ("momentum", "batch_scale"), ("due", "boost")
    _sources = ("warmup_epochs", "updates_per_epoch", "init_updates")
    _progress = ("init_updates",)  # or a later begin_epoch would count the saved steps twice

    def __init__(
        self,
        momentum: float = 0.0,
        multi_precision: bool = False,
        warmup_strategy: str = "linear",
        warmup_epochs: int = 5,
        batch_scale: int = 1,
        updates_per_epoch: int = 32,
        begin_epoch: int = 0,
        num_epochs: int = 60,
        **kwargs: Any,
    ) -> None:
        super().__init__(multi_precision=multi_precision, **kwargs)
        if batch_scale < 1:
            raise InvalidValue(f"batch_scale must be 1 or more, not {batch_scale}")
        self.momentum, self.batch_scale, self.num_epochs = momentum, batch_scale, num_epochs
        self.warmup_strategy, self.warmup_epochs = warmup_strategy, warmup_epochs
        self.updates_per_epoch = updates_per_epoch
        self.init_updates = begin_epoch * updates_per_epoch

    @property
    def _state_count(self) -> int:
        return 2 if self.momentum != 0 else 1

    def _is_lazy(self) -> bool:
        if self.batch_scale > 1:
            refuse("LBSGD with a row-sparse gradient and batch_scale above 1", "sparse storage")
        return True

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        batches = self.init_updates + step - self.begin_num_update
        return batches % self.batch_scale == 0, self._boost(batches)

    def _boost(self, batches: int) -> float:
        if self.warmup_strategy == "lars":
            return 0
        if batches >= (length := self.warmup_epochs * self.updates_per_epoch):
            return self.batch_scale
        power = {"linear": 1, "power2": 2, "sqrt": 0.5}.get(self.warmup_strategy, math.inf)
        return 1 + (self.batch_scale - 1) * math.pow(batches / length, power)


@OPTIMIZERS.register
class DCASGD(TracedOptimizer):
    """Gradient descent that makes up, by `lamda`, for gradients that come a step late."""

    _rule = staticmethod(optimizers.dcasgd)
    _settings, _clips_at_zero = ("momentum", "lamda"), True

    def __init__(self, momentum: float = 0.0, lamda: float = 0.04, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.momentum, self.lamda = momentum, lamda

    @property
    def _state_count(self) -> int:
        return 2 if self.momentum != 0 else 1

    def _first_state(self, weight: NDArray) -> Any:
        velocity = NDArray._zeros(weight._type, weight.context) if self.momentum else None
        return velocity, weight.copy()


@OPTIMIZERS.register
class SGLD(TracedOptimizer):
    """Langevin dynamics: half a step of descent, and noise whose variance is the rate.

    Only the first key comes from `mx.random`. Each gives the next, so a saved run can go on.
    """

    _rule = staticmethod(optimizers.sgld)
    _derived, _progress = ("upper0", "lower0", "upper1", "lower1"), ("_key",)
    _state_count, _clips_at_zero = 0, True

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self._key: Sequence[int] | None = None

    def _join(self, workers: "Workers") -> None:
        self._key = workers.meet("seeding SGLD", self._key or next_key())[0]

    def _derive(self, index: Index, step: int) -> Sequence[float]:
        first, second = self._key or next_key()
        self._key = divmod(Random(first << 32 | second).getrandbits(64), 2**32)
        return *divmod(first, 2**16), *divmod(second, 2**16)


@OPTIMIZERS.register
class Test(Optimizer):
    """Adds the rescaled gradient, so that what a kvstore does is easy to foresee."""

    def create_state(self, index: Index, weight: NDArray) -> Any:
        return NDArray._zeros(weight._type, weight.context)

    def update(self, index: Index, weight: NDArray, grad: NDArray, state: Any) -> None:
        weight += grad * self.rescale_grad
        state[...] = weight
