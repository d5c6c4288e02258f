"""The pass that rewrites a graph as sweeps, and the nodes between them."""

from collections import defaultdict

from refold.ir.dtypes import INT32
from refold.ir.elementwise import cast
from refold.ir.graph import Graph, Kind, Node, Origin, Stage, Value, origin_scope
from refold.ir.loop import Iterations, Loop, Strips
from refold.ir.views import iota, reshape
from refold.passes.streaming.loops import SLICED_AXIS
from refold.passes.streaming.strips.bodies import Body
from refold.passes.streaming.strips.lags import Lags
from refold.passes.streaming.strips.pictures import Map, Part
from refold.passes.streaming.strips.tilings import PlannedSweep, StripTiling


def stream_strips(graph: Graph, tiling: StripTiling) -> Graph:
    """`graph` must be the one that the tiling was found for."""
    return _Rewrite(graph, tiling).run()


class _Rewrite:
    def __init__(self, graph: Graph, tiling: StripTiling) -> None:
        self._graph, self._tiling, self._pictures = graph, tiling, tiling.sweeps.pictures
        self._first = {value: value for value in graph.parameters}  # as nodes outside read it
        self._latest: dict[Map, Value] = {}  # as the last sweep that made it has stored it
        self._swept: set[Map] = set()

    def run(self) -> Graph:
        sweeps, late = self._tiling.sweeps, self._tiling.late
        before = defaultdict(list)
        for node in filter(self._pictures.outside.__contains__, self._graph.nodes):
            before[sweeps.count + 1 if node in late else sweeps.waits_for[node]].append(node)
        forward = max(
            [own + 1 for x, own in sweeps.own.items() if x.stage is Stage.FORWARD], default=0
        )
        for number, planned in enumerate([*self._tiling.planned, None, None]):
            # A sweep of a joint step may span both stages. Up to the last such, all are forward.
            stage = Stage.FORWARD if number < forward else Stage.BACKWARD
            for node in before[number]:
                with origin_scope(node.origin._replace(stage=min(stage, node.origin.stage))):
                    outputs = node.again([self._first[x] for x in node.inputs])
                self._first.update(zip(node.outputs, outputs, strict=True))
            if planned:
                self._sweep(planned, stage)
        return Graph(self._graph.parameters, tuple(self._first[y] for y in self._graph.results))

    def _sweep(self, planned: PlannedSweep, stage: Stage) -> None:
        lags = planned.lags
        made = self._loop(planned, stage) if planned.height else self._unlooped(lags, stage)
        for each, value in zip(lags.results, made, strict=True):
            self._latest[each] = value
            self._first.setdefault(each.value, value)
        self._swept.update(lags.streams)

    def _whole(self, part: Part) -> Value:
        held = self._pictures.map_of(part)
        return self._latest[held] if held else self._first[part.value]

    def _loop(self, planned: PlannedSweep, stage: Stage) -> list[Value]:
        lags, trips = planned.lags, planned.trips
        body = Body(lags, planned.height, self._swept)
        largest = max(lags.streams, key=lambda each: each.value.size)
        with origin_scope(Origin(largest.work.node.origin.name, stage=stage)):
            inputs = [self._whole(part) for part, _ in body.inputs]
            for at, ((value, cut), _) in enumerate(body.inputs):
                inputs[at] = reshape(
                    inputs[at], cut.slicing.flat_shape(value.shape) if cut else value.shape
                )
            given = [*[strips for _, strips in body.inputs], Strips(0, 1, trips)]
            sliced, joined = (
                tuple(x and SLICED_AXIS for x in side) for side in (given, body.results)
            )
            parts, results = [part for part, _ in body.inputs], list(lags.results)
            overwrites = tuple(
                (results.index(written), parts.index(read.part))
                for written, read in lags.overwrites.items()
                if all(part == read.part for part in parts if part.value is read.value)
            )
            loop = Loop(
                (Iterations(body.graph, trips),),
                sliced,
                joined,
                strips=(*given, *body.results),
                histories=body.histories,
                overwrites=overwrites,
            )
            outputs = loop.apply(*inputs, iota((1, trips, 1), INT32))
            pairs = zip(results, outputs, strict=True)
            return [cast(reshape(y, each.value.shape), each.value.dtype) for each, y in pairs]

    def _unlooped(self, lags: Lags, stage: Stage) -> list[Value]:
        """Makes the maps of a sweep whole, where there is room for that."""
        made: dict[Part, Value] = {}

        def again(node: Node, inputs: list[Value], repeats: bool) -> Value:
            is_work = node.origin.stage < stage and node.op.kind is not Kind.VIEW
            with origin_scope(node.origin._replace(stage=stage, recomputed=repeats and is_work)):
                return node.again(inputs)[0]

        def whole(part: Part) -> Value:
            if part not in made:
                work = None if self._pictures.map_of(part) else self._pictures.maker(part)
                if work is None:
                    return self._whole(part)
                made[part] = again(work.node, [whole(x) for x, _ in work.inputs()], True)
            return made[part]

        for each in lags.streams:
            made[each.part] = again(each.work.node, [whole(x) for x, _ in each.work.inputs()], True)
        return [made[each.part] for each in lags.results]
