"""Training steps shaped like real networks after fusion, with roofline costs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count

from refold.memory import Buffer, Problem, Repeat, Task

BYTES_PER_SECOND = 20e9
FLOPS = 150e9
MIB = 2**20


class Tape:
    """Records forward kernels, each with a function that emits its backward kernels."""

    def __init__(self) -> None:
        self.buffers: list[Buffer] = []
        self.tasks: list[Task] = []
        self.homes = count()
        self.stage = 0
        self.backward: list[tuple[int, Callable[[int], None]]] = []
        self.gradients: dict[int, int] = {}
        self.weights_used: set[int] = set()

    def size(self, buffer: int) -> int:
        return self.buffers[buffer].size

    def buffer(self, size: int, home: int | None = None) -> int:
        self.buffers.append(Buffer(size, home))
        return len(self.buffers) - 1

    def input(self, size: int) -> int:
        return self.buffer(size, next(self.homes))

    def kernel(self, reads: Sequence[int], size: int, flops: float = 0, home=None) -> int:
        result = self.buffer(size, home)
        traffic = size + sum(map(self.size, reads))
        same_size = [read for read in reads if self.size(read) == size]
        self.tasks.append(
            Task(
                tuple(reads),
                (result,),
                max(traffic / BYTES_PER_SECOND, flops / FLOPS),
                scratch=MIB if flops else 0,
                overwrites=() if flops else tuple((result, read) for read in same_size),
                stage=self.stage,
            )
        )
        return result

    def add_gradient(self, x: int, reads: Sequence[int], flops: float = 0, home=None) -> None:
        """A kernel that adds to the gradient of `x` in place."""
        so_far = [self.gradients[x]] if x in self.gradients else []
        gradient = self.gradients[x] = self.kernel([*so_far, *reads], self.size(x), flops, home)
        if so_far and flops:
            self.tasks[-1] = replace(self.tasks[-1], overwrites=((gradient, so_far[0]),))

    def pass_gradient(self, x: int, reads: Sequence[int], flops: float = 0) -> None:
        if self.buffers[x].home is None:
            self.add_gradient(x, reads, flops)

    def linear(self, x: int, size: int, flops: float, weight: int | None = None) -> int:
        weight = self.input(MIB // 4) if weight is None else weight
        is_first_use = weight not in self.weights_used
        self.weights_used.add(weight)

        def backward(dy: int) -> None:
            self.add_gradient(weight, [dy, x], flops, next(self.homes) if is_first_use else None)
            self.pass_gradient(x, [dy, weight], flops)

        return self.record(self.kernel([x, weight], size, flops), backward)

    def product(self, a: int, b: int, size: int, flops: float) -> int:
        def backward(dy: int) -> None:
            self.pass_gradient(a, [dy, b], flops)
            self.pass_gradient(b, [dy, a], flops)

        return self.record(self.kernel([a, b], size, flops), backward)

    def loop(self, xs: Sequence[int], size: int, saves: str = "nothing") -> int:
        """A cheap kernel whose gradient reads its "inputs", its "output" or "nothing"."""
        y = self.kernel(xs, size)
        saved = {"inputs": xs, "output": [y], "nothing": []}[saves]

        def backward(dy: int) -> None:
            for x in xs:
                self.pass_gradient(x, [dy, *saved])

        return self.record(y, backward)

    def normalise(self, x: int, shortcut: int | None = None) -> int:
        """Batch normalisation with running statistics, an optional shortcut, and ReLU."""
        statistics = self.kernel([x], 2048)
        state = self.input(2048)
        self.kernel([state, statistics], 2048, home=self.buffers[state].home)
        self.tasks[-1] = replace(self.tasks[-1], repeat=Repeat.NEVER)
        y = self.kernel([x, statistics, *([] if shortcut is None else [shortcut])], self.size(x))

        def backward(dy: int) -> None:
            if shortcut is not None:
                self.pass_gradient(shortcut, [dy, y])
                dy = self.gradients[shortcut]
            sums = self.kernel([dy, x, statistics], 2048, home=next(self.homes))
            self.pass_gradient(x, [dy, x, statistics, sums])

        return self.record(y, backward)

    def record(self, y: int, backward: Callable[[int], None]) -> int:
        self.backward.append((y, backward))
        return y

    def finish(self, y: int) -> Problem:
        self.kernel([y], 4, home=next(self.homes))
        self.stage = 1
        self.add_gradient(y, [y])
        for value, backward in reversed(self.backward):
            backward(self.gradients[value])
        return Problem(tuple(self.buffers), tuple(self.tasks), pauses=True)


def _convolve(tape: Tape, x: int, pixels: int, fan_in: int, channels: int) -> int:
    return tape.linear(x, 4 * pixels * channels, 2 * pixels * fan_in * channels)


def _stem(tape: Tape, batch: int) -> int:
    x = _convolve(tape, tape.input(4 * batch * 3 * 224**2), batch * 112**2, 147, 64)
    return tape.loop([tape.normalise(x)], tape.size(x) // 4, saves="inputs")


def resnet(blocks: Sequence[int] = (3, 4, 6, 3), batch: int = 16) -> Problem:
    tape = Tape()
    x, channels = _stem(tape, batch), 64
    for stage, repeats in enumerate(blocks):
        pixels, width = batch * (56 >> stage) ** 2, 64 << stage
        for block in range(repeats):
            y = tape.normalise(_convolve(tape, x, pixels, channels, width))
            y = tape.normalise(_convolve(tape, y, pixels, 9 * width, width))
            y = _convolve(tape, y, pixels, width, 4 * width)
            if block == 0:
                x = tape.normalise(_convolve(tape, x, pixels, channels, 4 * width))
            x, channels = tape.normalise(y, shortcut=x), 4 * width
    return tape.finish(tape.loop([x], 4 * batch * channels))


def densenet(layers: Sequence[int] = (6, 12, 24, 16), batch: int = 8) -> Problem:
    tape = Tape()
    x, channels = _stem(tape, batch), 64
    for stage, repeats in enumerate(layers):
        pixels = batch * (56 >> stage) ** 2
        if stage:
            x = _convolve(tape, tape.normalise(x), 4 * pixels, channels, channels // 2)
            x, channels = tape.loop([x], tape.size(x) // 4), channels // 2
        for _ in range(repeats):
            y = _convolve(tape, tape.normalise(x), pixels, channels, 128)
            y = _convolve(tape, tape.normalise(y), pixels, 9 * 128, 32)
            x, channels = tape.loop([x, y], tape.size(x) + tape.size(y)), channels + 32
    return tape.finish(tape.loop([tape.normalise(x)], 4 * batch * channels))


def transformer(layers: int = 6, tokens: int = 4096, width: int = 384) -> Problem:
    tape = Tape()
    size, scores, dense = 4 * tokens * width, 4 * tokens * 6 * 512, 2 * tokens * width**2
    attend = 2 * tokens * 512 * width
    x = tape.linear(tape.input(4 * tokens), size, 0)
    for _ in range(layers):
        y = tape.loop([x], size, saves="inputs")
        q, k, v = (tape.linear(y, size, dense) for _ in "qkv")
        y = tape.loop([tape.product(q, k, scores, attend)], scores, saves="output")
        x = tape.loop([x, tape.linear(tape.product(y, v, size, attend), size, dense)], size)
        y = tape.linear(tape.loop([x], size, saves="inputs"), 4 * size, 4 * dense)
        y = tape.linear(tape.loop([y], 4 * size, saves="output"), size, 4 * dense)
        x = tape.loop([x, y], size)
    y = tape.loop([x], size, saves="inputs")
    return tape.finish(tape.linear(y, 4 * tokens * 8000, 2 * tokens * width * 8000))


def lstm(steps: int = 50, batch: int = 64, hidden: int = 512) -> Problem:
    """With additive attention, and weights whose gradients are summed over the steps."""
    tape = Tape()
    size, dense = 4 * batch * hidden, 2 * batch * hidden**2
    cell, query, score, mix = (tape.input(n * 4 * hidden**2) for n in (12, 1, 1, 2))
    memory = tape.input(50 * size)
    keys = tape.linear(memory, 50 * size, 50 * dense)
    h = c = feed = tape.input(size)
    outputs = []
    for _ in range(steps):
        gates = tape.linear(tape.loop([feed, h], 3 * size), 4 * size, 12 * dense, cell)
        c = tape.loop([gates, c], size, saves="inputs")
        h = tape.loop([gates, c], size, saves="inputs")
        energy = tape.loop([keys, tape.linear(h, size, dense, query)], 50 * size, saves="output")
        weights = tape.linear(energy, 200 * batch, 25 * size, score)
        context = tape.product(weights, memory, size, 25 * size)
        feed = tape.linear(tape.loop([h, context], 2 * size), size, 2 * dense, mix)
        outputs.append(feed)
    y = tape.loop(outputs, steps * size)
    return tape.finish(tape.linear(y, 4 * steps * size, 4 * steps * dense))


def forward_cost(problem: Problem) -> float:
    return sum(task.cost for task in problem.tasks if task.stage == 0)
