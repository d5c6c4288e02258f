"""Which of a model's outputs a training call returns."""

import dataclasses
from collections.abc import Collection
from typing import Any

import torch

from refold.errors import Error

CACHES = "past_key_values", "cache_params"


def trimmed(output: Any, keep: Collection[str]) -> Any:
    """If it has a loss, its other fields become None, and otherwise only its cache does."""
    if dataclasses.is_dataclass(output):
        fields = {f.name: getattr(output, f.name) for f in dataclasses.fields(output) if f.init}
    elif isinstance(output, tuple) and hasattr(output, "__match_args__"):
        fields = dict(zip(output.__match_args__, output, strict=True))
    elif isinstance(output, dict):
        fields = output
    else:
        return output
    has_loss = isinstance(fields.get("loss"), torch.Tensor)
    if has_loss and (unknown := [name for name in keep if name not in fields]):
        raise Error(f"keep names {unknown[0]!r}, but the output has only {', '.join(fields)}")
    dropped = set(fields if has_loss else CACHES) - {"loss", *keep}
    if dropped.isdisjoint(fields):
        return output
    kept = {name: None if name in dropped else value for name, value in fields.items()}
    return type(output)(kept) if fields is output else type(output)(**kept)
