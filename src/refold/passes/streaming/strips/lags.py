"""Finds how far each map lags in one sweep, and the histories that this takes.

None of it depends on the height of the strips. Each map is made as late as its readers allow, so
that few rows wait.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from refold.ir.graph import Kind, Stage
from refold.passes.streaming.strips.margins import Rows
from refold.passes.streaming.strips.pictures import Map, Part, Pictures

NEARBY = 16  # rows, within which two readers share one strip of a whole value


@dataclass(eq=False)
class Stream:
    """The strips of a map, each `shift` rows from the trip's own. A map has a second stream for a
    reader that lags so far that making it again beats keeping the rows between."""

    map: Map
    shift: int
    history: int = 0  # the rows before its strip that are still read
    sources: list["Stream"] = field(default_factory=list)

    @property
    def rows(self) -> Rows:
        return Rows(self.shift, self.shift)

    def keep_from(self, start: int) -> None:
        self.history = max(self.history, self.shift - start)


class Lags:
    """The streams of one sweep, which `makes` some maps in order to give the `results` whole.

    `overwrites` has the map whose memory a result may take. A forward map is made again where its
    history would otherwise exceed `longest_history` bytes.
    """

    def __init__(
        self,
        pictures: Pictures,
        makes: Sequence[Map],
        results: Sequence[Map],
        overwrites: Mapping[Map, Map],
        longest_history: float = math.inf,
    ) -> None:
        self.pictures, self.overwrites, self._longest = pictures, overwrites, longest_history
        self.streams: dict[Map, list[Stream]] = {each: [] for each in makes}
        self.given: dict[Part, list[Rows]] = {}  # the rows that are read of each whole value
        self.results: dict[Map, int] = {}  # with the shift at which each is written
        self._served: dict[tuple[Map, Rows], Stream] = {}
        for each in reversed(results):
            if not self.streams[each]:
                self._place(each, self._furthest(each))
            self.results[each] = self.streams[each][0].shift
        self.results = {each: self.results[each] for each in results}
        for written, read in overwrites.items():  # it may take only rows that no later trip reads
            first = min(rows.start for rows in self.given[read.part])
            self.results[written] = min(self.results[written], first)
        for each, shift in self.results.items():
            self.streams[each][0].keep_from(shift)
            self._served[each, Rows(shift, shift)] = self._served.get(
                (each, Rows(shift, shift)), self.streams[each][0]
            )
        for stream in self:
            routes = [(self.made(x.source), x.read_by(stream.rows)) for x in stream.map.routes]
            stream.sources = [self._served[each, rows] for each, rows in routes if each]

    def __iter__(self) -> Iterator[Stream]:
        """The streams, each after those that it reads."""
        return (stream for streams in self.streams.values() for stream in streams)

    def made(self, part: Part) -> Map | None:
        """The map that gives those strips, if this sweep makes it."""
        found = self.pictures.map_of(part)
        return found if found in self.streams else None

    def serving(self, each: Map, rows: Rows) -> Stream:
        return self._served[each, rows]

    def _furthest(self, result: Map) -> int:
        """The largest shift at which a map asks for no stream to be further on than it is."""
        wanted = {result}
        for each in reversed(self.streams):
            if each in wanted and not self.streams[each]:
                wanted.update(filter(None, (self.made(route.source) for route in each.routes)))
        shifts: dict[Map | None, int] = {None: 0}
        for each in filter(wanted.__contains__, self.streams):
            if self.streams[each]:
                shifts[each] = max(stream.shift for stream in self.streams[each])
                continue
            limits = [x.furthest(shifts[self.made(x.source)]) for x in each.routes if x.source.cut]
            shifts[each] = min([0, *limits]) // _alignment(each) * _alignment(each)
        return shifts[result]

    def _place(self, result: Map, shift: int) -> None:
        """Adds a stream of the result, and those that it needs."""
        demands = {result: {Rows(shift, shift)}}
        for each in reversed(self.streams):
            for rows in sorted(demands.pop(each, ()), key=lambda rows: (-rows.stop, rows.start)):
                if (each, rows) in self._served:
                    continue
                if (stream := self._near(each, rows)) is None:
                    stream = Stream(each, -(-rows.stop // _alignment(each)) * _alignment(each))
                    self.streams[each].append(stream)
                    for route in each.routes:
                        if source := self.made(route.source):
                            demands.setdefault(source, set()).add(route.read_by(stream.rows))
                        elif route.source.cut:
                            self._give(route.source, route.read_by(stream.rows))
                stream.keep_from(rows.start)
                self._served[each, rows] = stream

    def _near(self, each: Map, rows: Rows) -> Stream | None:
        """The stream that has passed those rows most recently, unless that was too long ago."""
        ahead = [stream for stream in self.streams[each] if stream.shift >= rows.stop]
        if not ahead:
            return None
        stream = min(ahead, key=lambda stream: stream.shift)
        gap = stream.shift - rows.stop
        is_far = gap >= _alignment(each) and gap * each.part.row_bytes > self._longest
        is_kept = stream.shift - stream.history <= rows.start
        return None if is_far and not is_kept and each.stage is Stage.FORWARD else stream

    def _give(self, part: Part, rows: Rows) -> None:
        strips = self.given.setdefault(part, [])
        for at, (start, stop) in enumerate(strips):
            if rows.start <= stop + NEARBY and start <= rows.stop + NEARBY:
                strips[at] = Rows(min(start, rows.start), max(stop, rows.stop))
                return
        strips.append(rows)

    @property
    def unit(self) -> int:
        """The rows of the picture that a strip must be a multiple of."""
        return math.lcm(*[x.unit for x in self.streams])

    @property
    def length(self) -> int:
        """The rows of the picture that the sweep goes through, until all results are complete."""
        cuts = [(each.work.cut, shift) for each, shift in self.results.items()]
        return max(math.ceil((cut.slicing.extent - shift) / cut.rate) for cut, shift in cuts)

    def strip_bytes(self, height: int) -> int:
        """Guesses the memory of a trip whose strips take that many rows of the picture."""

        def size(part: Part, more: int = 0) -> int:
            return int(height * part.cut.rate + more) * part.row_bytes if part.cut else 0

        streams = list(self)
        slots = sum(size(x, stop - start) for x, all in self.given.items() for start, stop in all)
        slots += sum(size(each.part) for each in self.results)
        slots += sum(stream.history * stream.map.part.row_bytes for stream in streams)
        last_reader = {source: stream for stream in streams for source in stream.sources}
        alive: dict[Stream, int] = {}
        total = peak = 0
        for stream in streams:
            each, history = stream.map, stream.history
            stored = [x for x in each.light if x.node.op.kind is Kind.LOOP_NEST]
            working = sum(size(Part(x.node.outputs[0], x.cut), 2) for x in stored)
            peak = max(peak, total + size(each.part, history) + working + each.scratch_bytes)
            if stream in last_reader:
                alive[stream] = size(each.part, min(history, NEARBY))
                total += alive[stream]
            total -= sum(alive.pop(x, 0) for x in stream.sources if last_reader[x] is stream)
        return slots + peak


def _alignment(each: Map) -> int:
    """Only forward values must keep their bits."""
    return each.work.passage.alignment if each.stage is Stage.FORWARD else 1
