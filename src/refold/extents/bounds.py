"""Chooses which factors vary, and their bounds. No result depends on that, only time and memory."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence

from refold.extents.analysis import Analysis, Sizing
from refold.extents.axes import Axis, factors_of
from refold.extents.sites import Derivation
from refold.extents.values import Bounds
from refold.ir.types import power_of_two

SHORTEST_RAGGED = 64
HEADROOM = 1.5  # a bound is at least this many times the largest size seen
SHARED_HEADROOM = 1.15  # the same for each side of a picture, since they multiply

History = Mapping[Axis, Sequence[int]]  # the sizes that each factor has had, the present one last


def looks_ragged(size: int) -> bool:
    """Whether it seems to be the length of some data, and not a size that a person has chosen.

    People choose round numbers, and those gain or lose one as labels are shifted.
    """
    is_round = size % 10 == 0 or size % 16 == 0 or (size + 1) % 64 in (0, 2)
    return size >= SHORTEST_RAGGED and not is_round


def guessed(analysis: Analysis) -> list[Axis]:
    """Returns the factors that will probably vary, judging by one call.

    A wrong guess costs memory, and a missed one costs a plan. So it takes only an axis of the
    caller's data that looks ragged, is not the first, and is the only such in its tensor.
    """
    found: list[Axis] = []
    for axes, sizing in analysis.inputs:
        ragged = [_outermost(axis) for axis in axes[1:] if looks_ragged(axis.size)]
        if sizing is Sizing.DATA and len(distinct := {x for x in ragged if x}) == 1:
            found += distinct
    # No graph ties `ones_like(x)` to x, nor `zeros(rows * length)`. But such a size is hardly the
    # same by chance.
    lengths = [x.size for x in (*found, *_derived(analysis, found)) if looks_ragged(x.size)]
    rows = [axes[0].size for axes, sizing in analysis.inputs if sizing is Sizing.DATA and axes[1:]]
    sizes = {count * length for count in (1, *rows) for length in lengths}
    return [x for x in analysis.first_slots if x in found or x.size in sizes]


def choose_bounds(
    analysis: Analysis, history: History, varying: Iterable[Axis], is_snug: bool
) -> Bounds:
    """Gives bounds to the `varying` factors and to all that follow from them. Those leave room to
    grow, unless they must be snug."""
    bounds = Bounds({factor: max(history[factor]) for factor in varying})
    derived = _derived(analysis, bounds)
    roots = [factor for factor in bounds if factor not in derived]
    lengths = list(filter(looks_ragged, bounds.values()))
    growing = {
        x for x in roots if bounds[x] > history[x][0] or any(bounds[x] % n == 0 for n in lengths)
    }
    data = [axes for axes, sizing in analysis.inputs if sizing is Sizing.DATA]
    shapes = data or [axes for axes, _ in analysis.inputs]
    groups = [set(roots).intersection(factors_of(axes)) for axes in shapes]
    trading = {x for group in groups if _trade_off(group, history) for x in group}
    sides = {x for group in groups if len(group & growing) > 1 for x in group}
    limits = _limits(analysis)
    for factor in growing | trading:
        least = history[factor][-1] if factor in trading else bounds[factor]
        if is_snug:
            wanted = _rounded_up(least)
        elif factor in trading:
            wanted = power_of_two(least)
        elif factor in sides:
            wanted = _rounded_up(math.ceil(least * SHARED_HEADROOM))
        else:
            wanted = power_of_two(math.ceil(least * HEADROOM))
        bounds[factor] = max(least, min(wanted, limits.get(factor, wanted)))
    bounds.update({x: history[x][-1] if trading else max(history[x]) for x in derived})
    is_settled = False
    while not is_settled:
        is_settled = True
        for factor, (axis, sources, size) in derived.items():
            others = bounds.of(axis) // bounds[factor]
            if (needed := -(-size(*bounds.shape(sources)) // others)) > bounds[factor]:
                bounds[factor], is_settled = needed, False
    return bounds


def _trade_off(factors: Collection[Axis], history: History) -> bool:
    """Whether one is small when another is large, as in batches of equally many tokens. Bounds that
    held all of those would be far larger than any."""
    products = map(math.prod, zip(*[history[x] for x in factors], strict=True))
    return math.prod(max(history[x]) for x in factors) > 2 * max(products, default=1)


def _outermost(axis: Axis) -> Axis | None:
    return next((factor for factor in axis.factors() if not factor.is_fixed), None)


def _rounded_up(size: int) -> int:
    """Rounds up to one of four steps in each doubling."""
    step = max(power_of_two(size) // 8, 1)
    return -(-size // step) * step


def _derived(analysis: Analysis, varying: Collection[Axis]) -> dict[Axis, Derivation]:
    """Returns the factors whose bounds follow from those of others. None follows from itself."""
    derived: dict[Axis, Derivation] = {}
    for derivation in analysis.notes.derivations:
        factor, sources = _outermost(derivation.axis), factors_of(derivation.sources)
        if factor is None or factor in derived:
            continue
        if not any(source in varying or source in derived for source in sources):
            continue
        ancestors, waiting = set[Axis](), list(sources)
        while waiting:
            if (source := waiting.pop()) not in ancestors:
                ancestors.add(source)
                waiting += factors_of(derived[source].sources) if source in derived else ()
        if factor not in ancestors:
            derived[factor] = derivation
    return derived


def _limits(analysis: Analysis) -> dict[Axis, int]:
    """A slice of a table, such as one of positions, never outgrows it."""
    return {
        x.axis.factors()[0]: x.source.size
        for x in analysis.notes.selections
        if len(x.axis.factors()) == 1 and _outermost(x.source) is None
    }
