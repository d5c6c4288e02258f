"""The commands and their options. Each imports its work when it runs, so that help is quick."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import click

from refold.cli.values import INPUT, MEMORY, SETTINGS, SHAPE, TYPE
from refold.errors import Error
from refold.settings import MOST_THREADS
from refold.support.text import printable

_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
_NEW_FILE = click.Path(dir_okay=False, path_type=Path)
_MODEL_HELP = (
    "MODEL is a symbol's JSON file, a checkpoint prefix, or a folder with one checkpoint. "
    "PARAMS is a parameter file; the default is the checkpoint's last."
)


class _Mistake(click.ClickException):
    """A user's mistake, which Click prints as one line."""

    def __init__(self, message: str, exit_code: int) -> None:
        super().__init__(printable(message))
        self.exit_code = exit_code  # type: ignore[misc]


@contextmanager
def _mistakes_in_one_line() -> Iterator[None]:
    try:
        yield
    except click.UsageError as error:
        raise _Mistake(error.format_message(), error.exit_code) from None
    except Error as error:
        raise _Mistake(str(error), 1) from None
    except MemoryError:
        raise _Mistake("this machine has too little memory for that", 1) from None


class _Commands(click.Group):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _mistakes_in_one_line():
            return super().parse_args(ctx, args or ["--help"])

    def invoke(self, ctx: click.Context) -> Any:
        with _mistakes_in_one_line():
            return super().invoke(ctx)

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def _together(*decorators: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Combines several decorators into one."""

    def decorate(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return decorate


def _examples(*lines: str) -> str:
    return "\b\nExamples:\n" + "\n".join(f"  refold {line}" for line in lines)


_model = _together(
    click.argument("model"),
    click.argument("params", type=_FILE, required=False),
    click.option("--epoch", type=click.IntRange(0), metavar="N", help="The checkpoint to load."),
    click.option("--dtype", "dtypes", type=TYPE, multiple=True, help="The type of an input."),
)
_shapes = click.option(
    "-s", "--shape", "shapes", type=SHAPE, multiple=True, help="The shape of an input; repeatable."
)
_settings = _together(
    click.option(
        "-m", "--memory", type=MEMORY, help="keep, auto (the default), sublinear, or a budget: 2GB."
    ),
    click.option(
        "--threads", type=click.IntRange(1, MOST_THREADS), metavar="N", help="Default: every CPU."
    ),
)
_step = _together(
    click.option("--inference", is_flag=True, help="A forward pass, not a training step."),
    click.option("--joint", is_flag=True, help="Forward and backward as one call, as in fit()."),
    click.option("--json", "as_json", is_flag=True, help="Print JSON, not tables."),
)


@contextmanager
def _opened(given: dict[str, Any]) -> Iterator[Any]:
    """Pops the model and the settings from a command's parameters.

    Gives the model's files, with those settings in force.
    """
    from refold.cli.model import find_files
    from refold.settings import options

    with options(memory=given.pop("memory", None), threads=given.pop("threads", None)):
        yield find_files(given.pop("model"), given.pop("params"), given.pop("epoch"))


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=_examples(
        "demo",
        "plan resnet-symbol.json --shape data=16,3,224,224 --memory 500MiB --html plan.html",
        "run --memory 2GiB train.py --epochs 10",
    ),
)
@click.version_option(package_name="refold", message="refold %(version)s")
def main() -> None:
    """Refold runs neural-network graphs in the memory that you have."""


@main.command(
    help=f"Show where the memory of a step goes, without running it.\n\n{_MODEL_HELP}",
    epilog=_examples(
        "plan resnet-symbol.json --shape data=16,3,224,224",
        "plan resnet --shape data=16,3,224,224 --memory 500MiB --html plan.html",
        "plan resnet --shape data=1,3,224,224 --memory 2GiB --max-batch",
    ),
)
@_model
@_shapes
@_settings
@_step
@click.option("--html", type=_NEW_FILE, help="Also write the report, as one page.")
@click.option("--max-batch", is_flag=True, help="Find the largest batch that fits --memory.")
@click.option("--compare", type=SETTINGS, help="The settings to show beside it: auto,1GB,500MB.")
@click.option("--gpu", is_flag=True, help="Plan for a GPU. This machine need not have one.")
def plan(gpu: bool, **given: Any) -> None:
    from refold.cli.plan import plan
    from refold.mx.context import Context

    with _opened(given) as files, Context("gpu" if gpu else "cpu"):
        plan(files, **given)


@main.command(
    help=f"Run a model on arrays from .npy or .npz files.\n\n{_MODEL_HELP}",
    epilog=_examples(
        "predict resnet --input images.npy --output scores.npy",
        "predict bert-symbol.json bert.params -i words=w.npy -i lengths=n.npy -o outputs.npz",
    ),
)
@_model
@click.option(
    "-i",
    "--input",
    "sources",
    type=INPUT,
    multiple=True,
    required=True,
    help="An .npy file, or an .npz file of arrays by name; repeatable.",
)
@click.option("-o", "--output", type=_NEW_FILE, help="An .npz file, or .npy for one output.")
@_settings
def predict(**given: Any) -> None:
    from refold.cli.predict import predict

    with _opened(given) as files:
        predict(files, **given)


@main.command(
    help=f"Write a model as ONNX, and check that it gives the same results.\n\n{_MODEL_HELP}",
    epilog=_examples("export resnet --shape data=1,3,224,224 --dynamic-batch -o resnet.onnx"),
)
@_model
@_shapes
@click.option("-o", "--output", type=_NEW_FILE, help="Default: the model's name, with .onnx.")
@click.option("--dynamic-batch", is_flag=True, help="Leave the first axis of the inputs open.")
@click.option("--fp16", is_flag=True, help="Products and convolutions in half precision.")
@click.option("--no-check", is_flag=True, help="Do not compare it with the native result.")
def export(**given: Any) -> None:
    from refold.cli.export import export

    with _opened(given) as files:
        export(files, **given)


@main.command(
    help=f"Measure the time and peak of a step, and its slowest kernels.\n\n{_MODEL_HELP}",
    epilog=_examples(
        "bench resnet --shape data=16,3,224,224 --memory 500MiB",
        "bench resnet --shape data=1,3,224,224 --inference --json",
    ),
)
@_model
@_shapes
@_settings
@_step
@click.option("--steps", type=click.IntRange(1), metavar="N", help="Default: three seconds' worth.")
def bench(**given: Any) -> None:
    from refold.cli.bench import bench

    with _opened(given) as files:
        bench(files, **given)


@main.command(
    context_settings={"allow_interspersed_args": False},
    epilog=_examples("run train.py --epochs 10", "run --memory 2GiB --gpu-as-cpu train.py"),
)
@_settings
@click.option("--gpu-as-cpu", is_flag=True, help="Let the CPU stand in for mx.gpu().")
@click.argument("script", type=_FILE)
@click.argument("arguments", nargs=-1, type=click.UNPROCESSED)
def run(**given: Any) -> None:
    """Run an MXNet script, unchanged, on Refold.

    Whatever follows SCRIPT is passed to it.
    """
    from refold.cli.run import run

    run(**given)


@main.command(
    context_settings={"show_default": True}, epilog=_examples("demo", "demo --memory sublinear")
)
@click.option("-m", "--memory", type=MEMORY, default="64MiB", help="For the second run.")
@click.option("--steps", type=click.IntRange(2), default=40, help="Of each run.")
@click.option("--layers", type=click.IntRange(1), default=24, help="The depth of the model.")
@click.option("--batch", type=click.IntRange(1), default=32, help="Samples in a step.")
def demo(**given: Any) -> None:
    """Train a deep model twice: keeping everything, then in far less memory."""
    from refold.cli.demo import demo

    demo(**given)
