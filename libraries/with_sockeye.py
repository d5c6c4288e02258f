"""Sockeye's own commands learn to reverse rows of digits, and translate some."""

import importlib
import sys
import tempfile
from contextlib import chdir
from pathlib import Path

import common
import mxnet as mx
import numpy as np

TRAIN = """
    --source train.source --target train.target --validation-source test.source
    --validation-target test.target --use-cpu --num-layers 1 --num-embed 16
    --transformer-model-size 16 --transformer-attention-heads 2
    --transformer-feed-forward-num-hidden 32 --batch-type sentence --batch-size 16 --max-seq-len 7
    --embed-dropout 0 --transformer-dropout-attention 0 --transformer-dropout-act 0
    --transformer-dropout-prepost 0 --initial-learning-rate 0.01 --decode-and-evaluate 0 --quiet
"""


def command(module, arguments):
    sys.argv = [module, *arguments.split()]
    importlib.import_module(f"sockeye.{module}").main()


def write_rows(name, count):
    rows = [np.random.randint(0, 8, np.random.randint(3, 7)) for _ in range(count)]
    for side, step in (("source", 1), ("target", -1)):
        lines = (" ".join(map(str, row[::step])) + "\n" for row in rows)
        Path(f"{name}.{side}").write_text("".join(lines))


def translation():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_rows("train", 160)
        write_rows("test", 8)
        command("train", f"{TRAIN} --output first --max-updates 1 --checkpoint-interval 1")
        first = mx.nd.load("first/params.best")
        equal = {name: mx.nd.array(common.made_up(name, x.shape)) for name, x in first.items()}
        mx.nd.save("equal.params", equal)
        length = "--max-updates 30 --checkpoint-interval 10"
        command("train", f"{TRAIN} --output model --params equal.params {length}")
        search = "--beam-size 3 --batch-size 4 --output-type translation_with_score"
        command("translate", f"--models model --input test.source --output out --use-cpu {search}")
        fields = [field.partition("=") for field in Path("model/metrics").read_text().split()]
        scores, rows = zip(
            *[line.split("\t") for line in Path("out").read_text().splitlines()], strict=True
        )
    return {
        "losses": [float(x) for name, _, x in fields if name.startswith("perplexity")],
        "scores": list(map(float, scores)),
        "rows": rows,
    }


if __name__ == "__main__":
    common.main(translation)
