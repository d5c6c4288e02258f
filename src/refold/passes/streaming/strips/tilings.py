"""The choices for streaming a step in strips: its sweeps, and the height of the strips in each."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain, islice
from typing import NamedTuple

from refold.ir.contractions import Convolution
from refold.ir.graph import Graph, Kind, Node, Stage
from refold.ir.step import Step
from refold.ir.windows import LARGE_PICTURE, Unfold
from refold.passes.streaming.strips.holding import Holding, Model, Search, members
from refold.passes.streaming.strips.lags import Lags
from refold.passes.streaming.strips.pictures import Map, Pictures
from refold.passes.streaming.strips.sweeps import Sweeps, sweep_choices
from refold.passes.streaming.tilings import lasting_nodes
from refold.target import CACHED_COST, Target

MOST_TRIPS = 1024  # but for the thinnest strips of all
MOST_WORK = 5  # times that of holding everything, which also bounds the time to compile
HISTORIES = 64, 16, 4  # the longest that are tried, in rows of a sweep's widest map
MOST_SEARCHES, FITTING_SEARCHES = 6, 3  # for a holding: in all, and of those that succeed
MORE_ROOM = 1.25, 1.6, 2.5, 4, 8  # than the thinnest strips take, if those are too slow


class PlannedSweep(NamedTuple):
    lags: Lags
    height: int  # of a strip, in rows of the picture; 0 if the maps are simply made whole
    seconds: float
    peak_bytes: int

    @property
    def trips(self) -> int:
        return -(-self.lags.length // self.height) if self.height else 1


@dataclass(frozen=True, eq=False)
class StripTiling:
    """The sweeps of a step. One that nothing is wanted of is None."""

    sweeps: Sweeps
    planned: list[PlannedSweep | None]
    late: set[Node]  # they change weights that a sweep may yet read, so they follow all of them
    extra_seconds: float  # a guess, over the step without strips

    @property
    def arena_bytes(self) -> int:
        """A guess, which leaves out the work outside the sweeps."""
        return max(x.peak_bytes for x in self.planned if x)


def largest_map_bytes(graph: Graph) -> int:
    """The most that one sample takes on either side of a window, if it is a large picture."""
    sizes = [0]
    for node in graph.nodes:
        op = getattr(node.op, "inner", node.op)
        if isinstance(op, Convolution | Unfold) and node.origin.stage is Stage.FORWARD:
            x, y = node.inputs[0], node.outputs[0]
            if x.size and math.prod(x.shape[axis] for axis in op.window.axes) >= LARGE_PICTURE:
                made = y.type.nbytes if isinstance(op, Convolution) else 0
                sizes.append(max(x.type.nbytes, made) // x.shape[0])
    return max(sizes)


class StripPlanner:
    """Finds the tilings of one step, which must have no dead rows."""

    def __init__(self, step: Step, target: Target) -> None:
        lasting, self._target = lasting_nodes(step), target
        self._late = {node for node in lasting if node.origin.stage is Stage.BACKWARD}
        for node in step.graph.nodes:
            if any(x.node in self._late for x in node.inputs):
                self._late.add(node)
        pictures = Pictures(step.graph, lasting | self._late)
        choices = sweep_choices(pictures, pauses=not step.joint) if pictures.maps else []
        self._models = [(sweeps, Model(sweeps, target)) for sweeps in choices]
        self._holdings: dict[int, list[tuple[Sweeps, Model, Holding]]] = {}  # by the arena

    def fastest(self, arena_bytes: int, room: int) -> StripTiling | None:
        """Returns the fastest tiling found that is guessed to fit in `room`, if any.

        That is the arena, less what earlier guesses were short by. What was found for the whole
        arena often fits it too, with thinner strips.
        """
        for aim in dict.fromkeys([arena_bytes, room]):
            if aim not in self._holdings:
                self._holdings[aim] = [x for pair in self._models for x in self._search(*pair, aim)]
            tilings = [self._tiling(*found, room) for found in self._holdings[aim]]
            if fitting := [x for x in tilings if x.arena_bytes <= room]:
                return min(fitting, key=lambda tiling: tiling.extra_seconds)
        return None

    def _search(
        self, sweeps: Sweeps, model: Model, arena_bytes: int
    ) -> Iterator[tuple[Sweeps, Model, Holding]]:
        """Yields a few holdings that fit. One search can get stuck, so each has its own seed."""
        aim, wanted, far_misses = arena_bytes, FITTING_SEARCHES, 0
        for seed in range(MOST_SEARCHES):
            search = Search(model, seed)
            holding = search.within(aim, MOST_WORK * search.current.seconds)
            excess = self._tiling(sweeps, model, holding, arena_bytes).arena_bytes - arena_bytes
            if excess <= 0:
                wanted -= 1
                yield sweeps, model, holding
            elif max(holding.peaks) <= aim:  # its strips need more than it supposed
                aim = max(max(holding.peaks) - excess, arena_bytes // 2)
            else:
                far_misses += 2 * excess > arena_bytes
            if not wanted or far_misses == 2:
                return
            aim -= aim // 32

    def leanest(self, extra_seconds: float) -> StripTiling | None:
        """Returns the tiling with the smallest arena found for that much more time, if any."""
        found: list[StripTiling] = []
        for sweeps, model in self._models:
            search = Search(model)
            allowed = sum(model.seconds) + self._traffic(model) + extra_seconds
            holding = search.within(0, min(allowed, MOST_WORK * search.current.seconds))
            thinnest = self._tiling(sweeps, model, holding, 0)
            rooms = [int(more * thinnest.arena_bytes) for more in MORE_ROOM]
            thicker = (self._tiling(sweeps, model, holding, room) for room in rooms)
            affordable = (x for x in chain([thinnest], thicker) if x.extra_seconds <= extra_seconds)
            found += islice(affordable, 1)
            if extra_seconds == math.inf:  # only this grows with a picture's side, and not its area
                found.append(self._tiling(sweeps, model, model.holding_nothing(), 0))
        return min(found, key=lambda tiling: tiling.arena_bytes, default=None)

    def _traffic(self, model: Model) -> float:
        """The time to store each heavy map and to read it back, as a step without strips does."""
        heavy = sum(x.value.type.nbytes for x in model.maps if x.is_heavy)
        return self._target.seconds(0, 0, heavy)

    def _tiling(self, sweeps: Sweeps, model: Model, holding: Holding, room: int) -> StripTiling:
        """Gives each sweep the fastest strips that fit in the room, or else the smallest."""
        planned: list[PlannedSweep | None] = []
        for number, sweep in enumerate(holding.sweeps):
            choices = self._choices(sweeps.pictures, model, holding, number, room)
            options = list(choices) if sweep.made else []
            best = min(options, key=lambda x: (max(x.peak_bytes, room), x.seconds), default=None)
            planned.append(best)
        seconds = sum(x.seconds for x in planned if x)
        extra = seconds - sum(model.seconds) - self._traffic(model)
        return StripTiling(sweeps, planned, self._late, extra)

    def _choices(
        self, pictures: Pictures, model: Model, holding: Holding, number: int, room: int
    ) -> Iterator[PlannedSweep]:
        """Yields ways to run one sweep. It tries shorter histories only while nothing fits."""
        sweep, after, target = holding.sweeps[number], holding.held_after(number), self._target
        seconds = {model.maps[at]: model.seconds[at] for at in members(sweep.made)}
        stored = sweep.made & after
        results = [model.maps[at] for at in members(stored | model.required[number])]
        pairs = list(model.in_place(number, stored, sweep.given & ~after))
        overwrites = {model.maps[written]: model.maps[read] for written, read in pairs}
        traffic = target.seconds(0, 0, model.size(sweep.given | stored))
        lags = Lags(pictures, list(seconds), results, overwrites)

        inner = [x for x in seconds if x.is_heavy and x not in results]
        whole = sum(x.value.type.nbytes for x in inner) + sum(model.bytes[at] for at, _ in pairs)
        light = [x.node for each in seconds for x in each.light if x.node.op.kind is Kind.LOOP_NEST]
        whole += max([node.outputs[0].type.nbytes for node in light], default=0)
        whole += max(x.scratch_bytes for x in seconds)
        moving = traffic + target.seconds(0, 0, whole)
        yield PlannedSweep(lags, 0, sum(seconds.values()) + moving, sweep.held_bytes + whole)

        widest = max(x.part.row_bytes for x in seconds)
        for longest in math.inf, *[rows * widest for rows in HISTORIES]:
            if any(x.history * x.map.part.row_bytes > longest for x in lags):
                lags = Lags(pictures, list(seconds), results, overwrites, longest)
            elif longest < math.inf:
                continue
            options = list(self._heights(lags, seconds, traffic, sweep.held_bytes))
            yield from options
            if any(x.peak_bytes <= room for x in options):
                return

    def _heights(
        self, lags: Lags, seconds: dict[Map, float], traffic: float, held_bytes: int
    ) -> Iterator[PlannedSweep]:
        """Yields the sweep with strips of many heights, each of which leaves few rows over."""
        target, streams, unit, length = self._target, list(lags), lags.unit, lags.length
        cuts = [(stream.map, stream.map.work.cut) for stream in streams]
        for_a_row = sum(seconds[each] * cut.rate / cut.slicing.extent for each, cut in cuts)
        again = sum(2 * x.map.scratch_bytes + 4 * x.history * x.map.part.row_bytes for x in streams)
        heavy = [
            (x.part.row_bytes * float(cut.rate)) for x, cut in cuts if x.is_heavy and x.part.cut
        ]
        counts = {round(2 ** (n / 3)) for n in range(3, 3 * MOST_TRIPS.bit_length() - 2)}
        for height in sorted({unit, *[-(-length // (count * unit)) * unit for count in counts]}):
            if (trips := -(-length // height)) > 1:
                cached = sum(size for size in heavy if size * height <= target.cached_bytes)
                moved = trips * (CACHED_COST * again - 2 * (1 - CACHED_COST) * cached * height)
                total = trips * height * for_a_row + traffic + target.seconds(0, 0, moved)
                total += target.slicing_seconds(len(streams), trips, 0, in_python=True)
                yield PlannedSweep(lags, height, total, held_bytes + lags.strip_bytes(height))
