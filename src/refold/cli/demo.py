"""`refold demo`: one model trained twice, each time in a process of its own."""

import statistics
import time
from dataclasses import dataclass, replace
from functools import partial
from pydoc_data.topics import topics

import numpy as np

import refold
from refold.cli.measure import Meter, in_new_process
from refold.cli.terminal import Advance, Rows, format_seconds, heading, progress_bar, say
from refold.ir.dtypes import Array
from refold.mx import initializer, io, metric, module, random, symbol
from refold.mx.model import BatchEndParam
from refold.mx.symbol.symbol import Symbol
from refold.report.findings import format_setting
from refold.support.text import format_bytes

ALPHABET = 128  # ASCII
LENGTH = 128  # of a sample, in characters
WIDTH = 64
LOSSES_SHOWN = 6


@dataclass(frozen=True)
class Demonstration:
    memory: str | int
    steps: int
    layers: int
    batch: int


@dataclass(frozen=True)
class Outcome:
    losses: list[float]
    step_seconds: float
    planned_bytes: int
    measured_bytes: int


def character_model(layers: int) -> Symbol:
    """Residual blocks, each of which sees a position and an earlier one, ever further back."""
    dense = partial(symbol.FullyConnected, flatten=False)
    x = symbol.Embedding(symbol.Variable("data"), input_dim=ALPHABET, output_dim=WIDTH, name="in")
    for layer in range(layers):
        name, reach = f"block{layer}", 2 ** (layer % 4)
        here = symbol.LayerNorm(x, name=f"{name}_norm")
        blank = symbol.zeros_like(symbol.slice_axis(here, axis=1, begin=0, end=reach))
        earlier = symbol.concat(blank, symbol.slice_axis(here, axis=1, begin=0, end=-reach), dim=1)
        wide = dense(symbol.concat(here, earlier, dim=2), num_hidden=4 * WIDTH, name=f"{name}_up")
        x = x + dense(wide * symbol.sigmoid(wide), num_hidden=WIDTH, name=f"{name}_down") / layers
    scores = dense(symbol.LayerNorm(x, name="norm"), num_hidden=ALPHABET, name="out")
    model: Symbol = symbol.SoftmaxOutput(scores, preserve_shape=True, name="softmax")
    return model


def samples(count: int) -> tuple[Array, Array]:
    """Passages of Python's own reference manual, and the same passages one character later."""
    manual = " ".join(" ".join(topics.values()).split())
    text = np.frombuffer(manual.encode("ascii", "ignore"), np.uint8)
    starts = np.random.default_rng(0).integers(len(text) - LENGTH, size=(count, 1))
    passages = text[starts + np.arange(LENGTH + 1)].astype(np.float32)
    return passages[:, :-1], passages[:, 1:]


def train(recipe: Demonstration, advance: Advance) -> Outcome:
    batches = io.NDArrayIter(*samples(recipe.steps * recipe.batch), batch_size=recipe.batch)
    meter = Meter()
    losses: list[float] = []
    ends = [time.perf_counter()]

    def record(state: BatchEndParam) -> None:
        ends.append(time.perf_counter())
        losses.append(float(np.log(state.eval_metric.get()[1])))
        state.eval_metric.reset()
        label = f"memory={format_setting(recipe.memory)}: loss {losses[-1]:.3f}"
        advance(label, len(losses) / recipe.steps)

    random.seed(0)
    with refold.options(memory=recipe.memory):
        model = module.Module(character_model(recipe.layers))
        model.fit(
            batches,
            eval_metric=metric.Perplexity(ignore_label=None),
            batch_end_callback=record,
            optimizer="adam",
            optimizer_params={"learning_rate": 0.01},
            initializer=initializer.Xavier(),
            num_epoch=1,
        )
    planned = model._exec_group.executor.plan.peak_bytes
    return Outcome(losses, statistics.median(np.diff(ends)), planned, meter.peak_bytes())


def demo(memory: str | int, steps: int, layers: int, batch: int) -> None:
    label = format_setting(memory)
    say(f"Training a {layers}-layer character model on Python's reference manual:", "bold")
    say(f"{steps} steps of {batch} x {LENGTH} characters, with memory=keep, then memory={label}.")
    kept, reduced = (
        _measure(Demonstration(setting, steps, layers, batch)) for setting in ("keep", memory)
    )

    heading("Loss")
    rows = Rows(">step", ">keep", f">{label}")
    for step in sorted({round(at) for at in np.linspace(0, steps - 1, LOSSES_SHOWN)}):
        rows.add(str(step + 1), f"{kept.losses[step]:.3f}", f"{reduced.losses[step]:.3f}")
    rows.show()

    heading("Cost")
    rows = Rows("memory", ">step time", ">planned peak", ">measured peak")
    for setting, run in (("keep", kept), (label, reduced)):
        sizes = map(format_bytes, (run.planned_bytes, run.measured_bytes))
        rows.add(setting, format_seconds(run.step_seconds), *sizes)
    rows.show()
    say()
    say(
        f"With memory={label}, training took {reduced.measured_bytes / kept.measured_bytes:.0%} of "
        f"the memory and {reduced.step_seconds / kept.step_seconds:.0%} of the time.",
        "bold green",
    )
    say("Planned: the tensors. Measured: all that the process gained after its imports.")


def _measure(recipe: Demonstration) -> Outcome:
    """Trains in a new process, after another has filled the cache, so that no compiler is
    measured."""
    with progress_bar() as advance:
        advance(f"memory={format_setting(recipe.memory)}: planning and compiling", None)
        in_new_process(partial(train, replace(recipe, steps=1)), lambda *_: None)
        return in_new_process(partial(train, recipe), advance)
