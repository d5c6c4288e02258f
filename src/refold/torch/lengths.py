"""Pads rows of tokens to a few lengths, so that a new length seldom needs a new plan.

That is done only for a model that has been seen not to mind: on a few tokens, in PyTorch, its
outputs must be the same with padding and without.
"""

from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch.nn.functional import pad

from refold.ir.types import power_of_two
from refold.torch.capture.state import snapshot
from refold.torch.capture.trees import flatten

SHORTEST = 32
IGNORED_LABEL = -100
_TOKENS = "input_ids", "decoder_input_ids"
_MASKS = "attention_mask", "decoder_attention_mask"
_ROWS = (*_TOKENS, *_MASKS, "token_type_ids", "labels")

Arguments = Mapping[str, Any]
Crops = list[dict[int, str]]  # for each output, the axes that follow the length of an argument


class Padded(NamedTuple):
    arguments: Arguments
    crop: Callable[[Any], Any]  # takes the padding off the output


def bucket(length: int) -> int:
    """The next of 32, 48, 64, 96, 128 and so on."""
    top = power_of_two(max(length, SHORTEST))
    return top * 3 // 4 if top > SHORTEST and length <= top * 3 // 4 else top


class Padder:
    def __init__(self, model: torch.nn.Module) -> None:
        self._model = model
        self._first_lengths: dict[Hashable, dict[str, int]] = {}
        self._crops: dict[Hashable, Crops | None] = {}

    def padded(self, given: Arguments, forward: Any, trim: Callable[[Any], Any]) -> Padded | None:
        """None while every call has had the same lengths, and where padding is not safe. `forward`
        runs the model in PyTorch, and `trim` leaves what a call returns of its output."""
        lengths = {name: given[name].shape[1] for name in _ROWS if _is_rows(given.get(name))}
        if lengths.keys().isdisjoint({*_MASKS, "labels"}):
            return None
        names = frozenset(name for name, value in given.items() if value is not None)
        kind = names, self._model.training, torch.is_grad_enabled()
        if kind not in self._crops:
            if self._first_lengths.setdefault(kind, lengths) == lengths:
                return None
            self._crops[kind] = self._probe(given, lengths, forward, trim)
        if (crops := self._crops[kind]) is None:
            return None
        longest = getattr(getattr(self._model, "config", None), "max_position_embeddings", None)
        targets = {
            name: max(min(bucket(n), longest or bucket(n)), n) for name, n in lengths.items()
        }
        return Padded(self._extended(given, targets), lambda y: _cropped(y, crops, lengths))

    def _extended(self, given: Arguments, targets: Mapping[str, int]) -> Arguments:
        token = getattr(getattr(self._model, "config", None), "pad_token_id", None) or 0
        fillers = dict.fromkeys(_TOKENS, max(token, 0)) | {"labels": IGNORED_LABEL}
        return {**given} | {
            name: pad(given[name], (0, length - given[name].shape[1]), value=fillers.get(name, 0))
            for name, length in targets.items()
        }

    def _probe(
        self, given: Arguments, lengths: Mapping[str, int], forward: Any, trim: Any
    ) -> Crops | None:
        modules = list(self._model.modules())
        if any(m.training and getattr(m, "track_running_stats", None) is not None for m in modules):
            return None  # padding would count in a batch's statistics
        # Source and target may be equally long by chance, so they get lengths of their own.
        is_pair = getattr(getattr(self._model, "config", None), "is_encoder_decoder", False)
        is_target = {n: is_pair and (n == "labels" or n.startswith("decoder")) for n in lengths}
        short = {name: 7 if is_target[name] else 5 for name in lengths}
        sample = _sample(given, short, rows=len(given[next(iter(lengths))]))
        longer = self._extended(sample, {name: 2 * length + 1 for name, length in short.items()})
        restore = snapshot(modules)
        try:
            with suppress(Exception), torch.no_grad(), torch.random.fork_rng([]):
                self._model.eval()
                plain, padded = forward(**sample), forward(**longer)
                crops = _crops_between(plain, padded, short)
                if _agree(plain, _cropped(padded, crops, short)):
                    return _crops_between(trim(plain), trim(padded), short)
            return None
        finally:
            restore()


def _is_rows(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.ndim == 2 and not value.is_floating_point()


def _sample(given: Arguments, lengths: Mapping[str, int], rows: int) -> Arguments:
    """Two rows, of these lengths, in which every position counts."""
    sample = {
        name: x[:2] if isinstance(x, torch.Tensor) and x.shape[:1] == (rows,) else x
        for name, x in given.items()
    }
    for name, length in lengths.items():
        tokens = sample[name].repeat(1, length)[:, :length].clamp(min=0)
        sample[name] = torch.ones_like(tokens) if name in _MASKS else tokens
    return sample


def _crops_between(plain: Any, padded: Any, lengths: Mapping[str, int]) -> Crops:
    """Raises if the outputs differ in more than the lengths."""
    (tree, tensors), (other, longer) = flatten(plain), flatten(padded)
    names = {(length, 2 * length + 1): name for name, length in lengths.items()}
    if tree != other:
        raise ValueError
    return [
        {
            at: names[sizes]
            for at, sizes in enumerate(zip(x.shape, y.shape, strict=True))
            if len({*sizes}) > 1
        }
        for x, y in zip(tensors, longer, strict=True)
    ]


def _cropped(output: Any, crops: Crops, lengths: Mapping[str, int]) -> Any:
    if not any(crops):
        return output
    tree, tensors = flatten(output)
    for number, axes in enumerate(crops):
        for axis, name in axes.items():
            tensors[number] = tensors[number].narrow(axis, 0, lengths[name])
    return tree.fill([x.contiguous() for x in tensors])


def _agree(first: Any, second: Any) -> bool:
    pairs = list(zip(flatten(first)[1], flatten(second)[1], strict=True))
    tolerance = 2e-2 if any(x.is_floating_point() and x.itemsize < 4 for x, _ in pairs) else 1e-4
    return all((x.double() - y.double()).norm() <= tolerance * x.double().norm() for x, y in pairs)
