"""The rule of a loop that carries values: it runs as many trips as its sequences have positions."""

from collections.abc import Sequence
from dataclasses import replace

from refold.extents.axes import Axis, equate
from refold.extents.rules.table import Padder, Rule, guarded, masked, rule_for
from refold.extents.sites import Notes, Site
from refold.extents.values import Padded
from refold.ir.elementwise import minimum
from refold.ir.graph import Graph, Value, parameter
from refold.ir.loop import Iterations, Loop


def _times(op: Loop, site: Site) -> list[Axis]:
    """Returns the first axis of each sequence that it takes or gives."""
    pairs = zip(op.axes, (*site.inputs, *site.outputs), strict=True)
    return [axes[0] for cut, axes in pairs if cut is not None]


@rule_for(Loop)
class Scanning(Rule):
    def form(self, op: Loop) -> object:
        if not op.is_scan:
            return op
        has_sequences = any(cut is not None for cut in op.axes)
        return replace(op, iterations=()), None if has_sequences else op.slices

    def body(self, op: Loop) -> Graph | None:
        return op.body if op.is_scan else None

    def relate(self, op: Loop, site: Site, notes: Notes) -> None:
        if site.body is None:
            return super().relate(op, site, notes)
        inner, outer = (*site.body.parameters, *site.body.results), (*site.inputs, *site.outputs)
        for cut, inside, outside in zip(op.axes, inner, outer, strict=True):
            equate(inside[cut is not None :], outside[cut is not None :])
        for first, last in zip(site.inputs[: op.carried], site.outputs, strict=False):
            equate(first, last)
        if times := _times(op, site):
            equate(times, times[:1] * len(times))
            notes.compact.append(times[0])
        return None

    def pad(self, op: Loop, site: Site, padder: Padder, *inputs: Padded) -> Sequence[Value]:
        if site.body is None:
            return op.apply(*[x.value for x in inputs])
        learns = any(x.learns for x in inputs)
        learning = [learns if at < op.carried else x.learns for at, x in enumerate(inputs)]
        body, variables = padder.body(site.body, learning)
        pairs = zip(op.sliced, inputs, strict=True)
        given = [*[x.value if cut is None else masked(padder, x) for cut, x in pairs], *variables]
        counter, times = op.counter, _times(op, site)
        if padder.bounds.vary(*times):
            trips = padder.extent(times[0])
            if counter is None:
                counter, given = len(given), [*given, trips]
                body = Graph((*body.parameters, parameter("trips", trips.type)), body.results)
            else:
                given[counter] = minimum(given[counter], trips)
        iterations = Iterations(body, padder.bounds.of(times[0]) if times else op.slices)
        sliced = *op.sliced, *[None] * (len(given) - len(inputs))
        made = replace(op, iterations=(iterations,), sliced=sliced, counter=counter).apply(*given)
        return [
            y if cut is None else guarded(padder, y, axes, *inputs)
            for y, cut, axes in zip(made, op.joined, site.outputs, strict=True)
        ]
