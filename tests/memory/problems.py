"""Seeded random problems, for the tests and the benchmark."""

from random import Random

from refold.memory import ALIGNMENT, Buffer, Problem, Repeat, Task


def with_every_feature(random: Random, tasks: int) -> Problem:
    """Homes, replaced inputs, in-place pairs, empty buffers, stages, forced and banned repeats."""
    sizes = [0, 1, 64, 100, 100, 100, 640, 640, 4096]
    buffers = [Buffer(random.choice(sizes), home) for home in range(3)]
    readable = [0, 1, 2]
    replaceable = [0, 1, 2]
    backward = random.randint(0, tasks)
    made = []
    for number in range(tasks):
        pool = readable[-4:] if random.random() < 0.5 else readable
        reads = random.choices(pool, k=random.randint(0, 3)) if pool else []
        writes = []
        for _ in range(random.choice([0, 1, 1, 1, 1, 2, 3])):
            size = buffers[random.choice(reads)].size if reads else 0
            size = size if random.random() < 0.5 else random.choice(sizes)
            kind = random.random()
            if kind < 0.08 and replaceable:
                replaced = replaceable.pop()
                readable.remove(replaced)
                buffers.append(buffers[replaced])
            else:
                buffers.append(Buffer(size, len(buffers) if kind < 0.25 else None))
            writes.append(len(buffers) - 1)
        pairs = [(w, r) for w in writes for r in reads if buffers[w].size == buffers[r].size]
        made.append(
            Task(
                tuple(reads),
                tuple(writes),
                cost=random.choice([0.0, 0.01, 1.0, 3.0]),
                scratch=random.choice([0, 0, 0, 30, 1000]),
                overwrites=tuple(pair for pair in pairs if random.random() < 0.7),
                repeat=random.choices(list(Repeat), [1, 6, 1])[0],
                stage=int(number >= backward),
                after=(random.randrange(number),) if number and random.random() < 0.1 else (),
            )
        )
        readable += writes
    return Problem(tuple(buffers), tuple(made), pauses=random.random() < 0.5)


def small_training_step(random: Random, layers: int) -> Problem:
    """A random branching forward pass and its gradient: two tasks a layer."""
    sizes = [ALIGNMENT * random.randint(1, 8) for _ in range(layers)]
    sources = [
        {layer - 1, random.randrange(layer)} if random.random() < 0.4 else {layer - 1}
        for layer in range(1, layers)
    ]
    sources.insert(0, set())
    tasks = [
        Task(tuple(sorted(sources[layer])), (layer,), random.randint(1, 8))
        for layer in range(layers)
    ]
    for layer in reversed(range(layers)):
        gradients = [layers + user for user in range(layers) if layer in sources[user]]
        saved = sources[layer] if gradients and random.random() < 0.6 else {layer}
        reads = (*gradients, *sorted(saved))
        tasks.append(Task(reads, (layers + layer,), random.randint(2, 16), stage=1))
    gradient_sizes = [ALIGNMENT * random.randint(1, 4) for _ in range(layers)]
    return Problem(tuple(Buffer(size) for size in sizes + gradient_sizes), tuple(tasks))


def uniform_chain(layers: int, size: int = ALIGNMENT) -> Problem:
    """Each layer costs 1 forward and 2 backward, and its gradient reads its own output."""
    forward = [Task((layer - 1,) if layer else (), (layer,), 1.0) for layer in range(layers)]
    backward = []
    for layer in reversed(range(layers)):
        gradient = layers + layer
        reads = (layer, gradient + 1) if layer < layers - 1 else (layer,)
        backward.append(Task(reads, (gradient,), 2.0, overwrites=((gradient, layer),), stage=1))
    return Problem((Buffer(size),) * (2 * layers), (*forward, *backward))
