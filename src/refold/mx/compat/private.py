"""What libraries reach for inside MXNet, each with the library that needs it.

None of this is MXNet's public API, and nothing in Refold reads it.
"""

import multiprocessing.pool  # noqa: F401 (Sockeye counts on MXNet to have imported it)
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

# A name under `mx`, and where Refold has what it stands for.
NAMES = {
    # GluonTS
    "metric.ndarray": "refold.mx.ndarray",
    "gluon.block._flatten": "refold.mx.gluon.block.hybrid:flatten",
    "gluon.block._regroup": "refold.mx.compat.nested:regroup",
    # GluonNLP
    "amp.amp": "refold.mx.amp",
    "gluon.data.dataloader.ForkingPickler": "multiprocessing.reduction:ForkingPickler",
    "gluon.model_zoo.model_store._model_sha1": "refold.mx.gluon.model_zoo.model_store:HASHES",
    "gluon.utils._get_repo_url": "refold.settings:gluon_repository",
}


def take_mxnets_names(mxnet: Any) -> None:
    """GluonTS saves a context by the full name of its class, and loads only MXNet's."""
    mxnet.Context.__module__ = "mxnet.context"


class ParameterInternals:
    """GluonNLP's `WeightDropParameter` copies these from a parameter, and overrides `data`."""

    _ctx_list = _ctx_map = _trainer = None

    def _check_and_get(self: Any, arrays: Sequence[Any] | None, ctx: Any) -> Any:
        return self._on(arrays or self._arrays, ctx)


class TrainerInternals:
    """Sockeye finishes setting up a trainer before it saves the states. Refold's needs no more."""

    _kv_initialized, _params_to_init = True, ()


@dataclass
class LossScaler:
    """The `_amp_loss_scaler` of a trainer. Sockeye saves its fields, and GluonNLP's scripts read
    `loss_scale`, which is always 1."""

    loss_scale: float = 1.0
    _loss_scale: float = 1.0
    _next_loss_scale: float = 1.0
    _unskipped: int = 0
