"""Chooses which maps are held whole between sweeps, and which a later sweep makes again.

The planner cannot make this choice: to it, whatever is made again is stored again. Inside a sweep a
map takes next to no memory, however long the chain that makes it.

Sets of maps are the bits of an int here, in the graph's order.
"""

import math
import random
from collections.abc import Iterator
from typing import NamedTuple

from refold.ir.contractions import Convolution
from refold.ir.graph import Kind, Stage, Value
from refold.passes.streaming.strips.pictures import Map
from refold.passes.streaming.strips.sweeps import Sweeps, sources_of
from refold.target import Target

WINOGRAD_GAIN = 2.5
THINNEST = 1 / 128  # the share of a picture below which a strip is taken to be too slow
STRIPS_ALIVE = 4  # in a trip at once, in sizes of the largest
SHRINKING = 0.8  # of the peak that is aimed at, from one round of the search to the next
MOVES = 12  # in a round, for each sweep
LAST_ROUNDS = 8  # the effort of the last round, in rounds
MOST_MOVES = 600


class Sweep(NamedTuple):
    """What one sweep does with the maps."""

    made: int
    given: int  # the maps that it reads whole
    held: int  # those that must exist before it, for its own sake or for later sweeps
    seconds: float
    held_bytes: int  # of all that is whole while it runs
    strip_bytes: int  # a guess at the least that its trips need


class Holding(NamedTuple):
    """A choice for every sweep."""

    again: tuple[int, ...]  # the maps that each makes again, if it needs them
    sweeps: tuple[Sweep, ...]

    @property
    def seconds(self) -> float:
        return sum(x.seconds for x in self.sweeps)

    @property
    def peaks(self) -> list[int]:
        return [x.held_bytes + x.strip_bytes for x in self.sweeps]

    def held_after(self, number: int) -> int:
        return self.sweeps[number + 1].held if number + 1 < len(self.sweeps) else 0


def members(maps: int) -> Iterator[int]:
    """The numbers in a set, in ascending order."""
    while maps:
        lowest = maps & -maps
        yield lowest.bit_length() - 1
        maps ^= lowest


def map_seconds(each: Map, target: Target) -> float:
    """Guesses the time of a map and of the light work before it."""
    nodes = [work.node for work in (each.work, *each.light)]
    products = nodes[0].op.multiply_adds(nodes[0])
    op = nodes[0].op
    gain = WINOGRAD_GAIN if isinstance(op, Convolution) and op.mixes_pixels else 1
    stored = [node for node in nodes if node.op.kind not in (Kind.VIEW, Kind.ELEMENTWISE)]
    moved = 2 * sum(node.outputs[0].type.nbytes for node in stored)
    return target.seconds(products / gain, sum(x.op.operations(x) for x in nodes), moved)


class Model:
    """The time and the memory of sweeps, as far as they can be told from sets of maps."""

    def __init__(self, sweeps: Sweeps, target: Target) -> None:
        pictures, self.count, self._target = sweeps.pictures, sweeps.count, target
        self.maps = maps = list(sweeps.own)
        bit = {each: 1 << number for number, each in enumerate(maps)}
        self.sources = [sum(map(bit.__getitem__, sources_of(pictures, x))) for x in maps]
        self.seconds = [map_seconds(x, target) for x in maps]
        results = set(pictures.graph.results)  # which lie outside the arena
        self.bytes = [0 if x.value in results else x.value.type.nbytes for x in maps]
        self.own, self.required = [0] * self.count, [0] * self.count
        for each, number in sweeps.own.items():
            self.own[number] |= bit[each]
            self.required[number] |= bit[each] if each.is_required else 0
        self.fixed = sum(bit[x] for x in maps if x.work.node.origin.remat_hint is False)
        self._forward = sum(bit[x] for x in maps if x.stage is Stage.FORWARD)
        self._kinds = [kind_of(x) for x in maps]
        self._needs = list(map(_needs_of, maps))
        self.pinned, self._outside_bytes = self._whole_for_others(sweeps, bit)
        self._closures: dict[tuple[int, int], tuple[int, int, float, int]] = {}
        self._sweeps: dict[tuple[int, int, int], Sweep] = {}

    def _whole_for_others(self, sweeps: Sweeps, bit: dict[Map, int]) -> tuple[list[int], list[int]]:
        """For each sweep: the maps that nodes outside are yet to read, and the bytes of what those
        nodes have made."""
        pictures = sweeps.pictures
        last: dict[Value, int] = {}  # the last sweep during which a value must exist
        for each, number in sweeps.own.items():
            for route in each.routes:
                if pictures.map_of(route.source) is None:
                    last[route.source.value] = max(last.get(route.source.value, 0), number)
        pinned, sizes = [0] * self.count, [0] * self.count
        results = set(pictures.graph.results)
        for node in reversed(pictures.graph.nodes):
            y = node.outputs[0]
            if node in pictures.outside:
                first, is_view = sweeps.waits_for[node], node.op.kind is Kind.VIEW
                for x in node.inputs:
                    last[x] = max(last.get(x, -1), first - 1, last.get(y, -1) if is_view else -1)
                for number in () if is_view or y in results else range(first, last.get(y, -1) + 1):
                    sizes[number] += y.type.nbytes
            elif (found := pictures.maps.get(y)) and found.is_required:
                first = sweeps.own[found]
                for number in range(first, max(last.get(y, first), first) + 1):
                    pinned[number] |= bit[found]
        return pinned, sizes

    def holding(self, again: tuple[int, ...]) -> Holding:
        """Follows the sweeps backwards. A map is stored by the last that makes it before it is
        read."""
        sweeps, held = [], 0
        for number in reversed(range(self.count)):
            key = number, again[number], held
            if (sweep := self._sweeps.get(key)) is None:
                sweep = self._sweeps[key] = self._sweep(*key)
            sweeps.append(sweep)
            held = sweep.held
        return Holding(again, tuple(sweeps[::-1]))

    def holding_nothing(self) -> Holding:
        """Every sweep makes all that it can from the arguments."""
        return self.holding((((1 << len(self.maps)) - 1) & ~self.fixed,) * self.count)

    def _sweep(self, number: int, again: int, after: int) -> Sweep:
        own = self.own[number]
        key = self.required[number] | (after & own), own | again
        if key not in self._closures:
            self._closures[key] = self._closure(*key)
        made, given, seconds, strip_bytes = self._closures[key]
        stored = made & after
        size = self.size(after | given | self.pinned[number]) + self._outside_bytes[number]
        size -= sum(self.bytes[x] for x, _ in self.in_place(number, stored, given & ~after))
        seconds += self._target.seconds(0, 0, self.size(given | stored))
        return Sweep(made, given, (after & ~made) | given, seconds, size, strip_bytes)

    def _closure(self, wanted: int, repeatable: int) -> tuple[int, int, float, int]:
        """The maps that are made and given to get those wanted, the time and the strips' bytes."""
        made = given = read_back = histories = largest = 0
        seconds, lag, share = 0.0, 0.0, THINNEST
        while wanted:
            number = wanted.bit_length() - 1
            bit = 1 << number
            wanted ^= bit
            if not bit & repeatable:
                given |= bit
                continue
            made |= bit
            wanted |= self.sources[number]
            read_back |= 0 if bit & self._forward else self.sources[number]
            needs = self._needs[number]
            seconds += self.seconds[number]
            lag, histories = lag + needs.lag, histories + needs.history_bytes
            share, largest = max(share, needs.share), max(largest, needs.largest_bytes)
        waiting = min(lag / 2, 1) * self.size(read_back & made & self._forward)
        strip_bytes = histories + waiting + STRIPS_ALIVE * share * largest
        return made, given, seconds * (1 + lag), int(strip_bytes)

    def size(self, maps: int) -> int:
        return sum(self.bytes[x] for x in members(maps))

    def in_place(self, number: int, stored: int, dying: int) -> Iterator[tuple[int, int]]:
        """Pairs maps that a sweep stores with maps of the same kind that it reads last."""
        free = [x for x in members(dying & ~self.pinned[number]) if self.bytes[x]]
        for written in members(stored) if free else ():
            alike = [x for x in free if self._kinds[x] == self._kinds[written]]
            if alike and self.bytes[written]:
                free.remove(alike[-1])
                yield written, alike[-1]


def kind_of(each: Map) -> object:
    """Maps of one kind can lie in the same memory, strip for strip."""
    cut = each.part.cut
    return (
        (cut.slicing.flat_shape(each.value.shape), each.part.row_bytes, cut.rate) if cut else each
    )


class _Needs(NamedTuple):
    """What a map adds to a sweep. `lag` and `share` are fractions of the picture."""

    lag: float
    share: float  # of its thinnest strip
    history_bytes: int
    largest_bytes: int


def _needs_of(each: Map) -> _Needs:
    alignment, extent = each.work.passage.alignment, each.work.cut.slicing.extent
    lag, histories = 0.0, 0
    for route in each.routes:
        margin = sum(reach.margin for reach in route.reaches)
        if margin and route.source.cut and not each.work.passage.sums:
            rows = max(margin / 2, alignment if each.stage is Stage.FORWARD else 0)
            lag = max(lag, min(rows / route.source.cut.slicing.extent, 1))
            histories += int(rows + margin / 2) * route.source.row_bytes
    sizes = [each.value.type.nbytes, *[x.source.value.type.nbytes for x in each.routes]]
    return _Needs(lag, alignment / extent if extent > alignment else 0, histories, max(sizes))


class Search:
    """Anneals the time of the sweeps, with a penalty for each that exceeds a falling peak.

    The effort is counted in moves and the seed is fixed, so a step always gets the same answer.
    """

    def __init__(self, model: Model, seed: int = 0) -> None:
        self._model, self._random = model, random.Random(seed)
        self.current = model.holding((0,) * model.count)
        self._moves = min(MOVES * model.count, MOST_MOVES)

    def within(self, peak: int, most_seconds: float) -> Holding:
        """Returns the fastest holding found within the peak, or the nearest to it in that time."""
        aim: float = max(self.current.peaks)
        while (aim := aim * SHRINKING) > peak:
            self._anneal(aim, most_seconds, self._moves)
            if max(self.current.peaks) > aim / SHRINKING**2:
                break  # it has stopped following
        self._anneal(max(peak, aim), most_seconds, LAST_ROUNDS * self._moves)
        return self.current

    def _anneal(self, aim: float, most_seconds: float, moves: int) -> None:
        def energy(holding: Holding) -> float:
            excess = [peak / aim - 1 for peak in holding.peaks if peak > aim]
            penalty = 2 * max(excess) + sum(excess) + 0.03 * len(excess) if excess else 0
            return math.log(holding.seconds) + penalty

        def rank(holding: Holding) -> tuple[float, float]:
            return max(*holding.peaks, aim), holding.seconds

        best, level = self.current, energy(self.current)
        for move in range(moves):
            moved = self._moved(self.current, aim)
            heat = 0.02 * (1 - move / moves)
            if moved.seconds > most_seconds:
                continue
            if (found := energy(moved)) <= level - heat * math.log(1 - self._random.random()):
                self.current, level = moved, found
                best = min(best, moved, key=rank)
        if max(best.peaks) <= aim or moves > self._moves:
            self.current = best

    def _moved(self, holding: Holding, aim: float) -> Holding:
        if self._random.random() < 0.6:
            holding = self._holding_one_more(holding)
        for _ in range(self._random.choice([0, 1, 1, 2, 4])):
            if crowded := [at for at, peak in enumerate(holding.peaks) if peak > aim]:
                holding = self._letting_one_go(holding, self._random.choice(crowded))
        return holding

    def _holding_one_more(self, holding: Holding) -> Holding:
        """Has a sweep read a map that it made again, and perhaps some of its neighbours too."""
        count, pick = self._model.count, self._random
        number = pick.randrange(count)
        if not (repeated := [*members(holding.sweeps[number].made & holding.again[number])]):
            return holding
        bit, reach = 1 << pick.choice(repeated), pick.choice([0, 1, 3, count])
        chosen = range(number - pick.randint(0, reach), number + pick.randint(0, reach) + 1)
        again = [x & ~bit if at in chosen else x for at, x in enumerate(holding.again)]
        return self._model.holding(tuple(again))

    def _letting_one_go(self, holding: Holding, number: int) -> Holding:
        """Frees a map during one sweep. Its next readers make it again, from maps that are held
        anyway or, by chance, from others."""
        model, pick = self._model, self._random
        present = holding.sweeps[number].held | holding.held_after(number)
        choices = [x for x in members(present & ~model.fixed) if model.bytes[x]]
        if not choices:
            return holding
        (freed,) = pick.choices(choices, [model.bytes[x] for x in choices])
        dropped, pending, boldness = 0, 1 << freed, pick.choice([0.3, 0.8, 1])
        while pending:
            at = pending.bit_length() - 1
            pending ^= 1 << at
            is_smaller = model.bytes[at] < model.bytes[freed]
            if at == freed or pick.random() < (boldness**2 if is_smaller else boldness):
                dropped |= 1 << at
                pending |= model.sources[at] & ~present & ~model.fixed
        readers = [
            at for at, x in enumerate(holding.sweeps) if at >= number and x.given >> freed & 1
        ]
        again = [x & sweep.made for x, sweep in zip(holding.again, holding.sweeps, strict=True)]
        for at in readers[: pick.choice([1 + (number in readers)] * 2 + [model.count])]:
            again[at] |= dropped
        return model.holding(tuple(again))
