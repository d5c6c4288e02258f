"""`mx.amp`, which MXNet 1.x calls `mx.contrib.amp`: mixed precision, as `precision="half"`.

Only the factors of products are rounded. Weights and gradients stay float32 and cannot underflow,
so no loss is scaled.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from refold import settings
from refold.mx.compat.exceptions import FailedCheck, InvalidValue
from refold.mx.compat.private import LossScaler
from refold.mx.compat.refusals import refuse

__all__ = ["convert_hybrid_block", "init", "init_trainer", "scale_loss", "unscale"]

_amp_initialized = False


def _require_supported(target_dtype: Any, *lists: Any, **named_lists: Any) -> None:
    if getattr(target_dtype, "__name__", str(target_dtype)) not in ("float16", "bfloat16"):
        raise InvalidValue(f"target_dtype must be float16 or bfloat16, not {target_dtype!r}")
    if any(lists) or any(named_lists.values()):
        refuse("amp with lists of operators", "a precision for each operator")


def init(
    target_dtype: Any = "float16", *lists: Any, layout_optimization: bool = False, **named: Any
) -> None:
    """Makes `precision="half"` the default of every thread, from now on."""
    global _amp_initialized
    _require_supported(target_dtype, *lists, **named)
    settings.set_default_precision("half")
    _amp_initialized = True


def init_trainer(optimizer_or_trainer: Any) -> None:
    if not _amp_initialized:
        raise FailedCheck("call amp.init before amp.init_trainer")
    optimizer_or_trainer._amp_loss_scaler = LossScaler()


@contextmanager
def scale_loss(loss: Any, optimizer_or_trainer: Any) -> Iterator[Any]:
    """Gives the loss as it is."""
    yield loss


def unscale(optimizer_or_trainer: Any) -> None:
    """Does nothing, since the gradients were never scaled."""


def convert_hybrid_block(
    block: Any,
    target_dtype: Any = "float16",
    *lists: Any,
    ctx: Any = None,
    device: Any = None,
    cast_optional_params: bool = False,
    **named: Any,
) -> Any:
    """Hybridizes the block with `precision="half"`, and returns it."""
    _require_supported(target_dtype, *lists, **named)
    with settings.options(precision="half"):
        block.hybridize()
    return block


def convert_symbol(*args: Any, **kwargs: Any) -> NoReturn:
    refuse("converting a symbol with amp", "a precision for each operator")


convert_model = convert_symbol
