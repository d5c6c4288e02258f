"""Entries that put arrays on the tape although no operator computed them."""

from collections.abc import Mapping, Sequence

from refold.errors import Error
from refold.mx.graph.nodes import Output
from refold.mx.imperative.tape import Entry, Home, Seeds, Tracked, wanted_among


def linked(arrays: Sequence[Tracked], others: Sequence[Tracked] = ()) -> Sequence[Tracked]:
    """Records the arrays as the outputs of one call, so a backward pass frees them together.
    They also come to depend on `others`, which get no gradient from them."""
    inputs = [*arrays, *others]
    return _Link(inputs, arrays).tracking(arrays) if wanted_among(inputs) else arrays


def without_gradient(name: str, result: Tracked, inputs: Sequence[Tracked]) -> Tracked:
    """Records the result of a function that cannot be differentiated, so that trying raises."""
    if not wanted_among(inputs):
        return result
    return _Refusal(name, inputs, result).tracking([result])[0]


class _Link(Entry):
    def pull_back(self, seeds: Seeds, homes: Mapping[int, Home]) -> Mapping[int, Tracked]:
        return {at: seed for at, seed in enumerate(seeds) if seed and at in self.sources}

    def as_symbol(self, inputs: Sequence[Output]) -> Sequence[Output]:
        return inputs[: len(self.types)]


class _Refusal(Entry):
    def __init__(self, name: str, inputs: Sequence[Tracked], result: Tracked) -> None:
        super().__init__(inputs, [result])
        self._name = name

    def pull_back(self, seeds: Seeds, homes: Mapping[int, Home]) -> Mapping[int, Tracked]:
        if self.types[0].dtype.kind != "f":  # a count or a test, which small changes leave alone
            return {}
        raise Error(f"{self._name} has no gradient; call it inside autograd.pause()")
