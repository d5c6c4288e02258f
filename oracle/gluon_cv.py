"""GluonCV's own networks, targets and losses on real MXNet and on Refold. Both need GluonCV 0.10.5.

    python oracle/gluon_cv.py record FOLDER [network ...]       # with MXNet 1.9.1
    refold run oracle/gluon_cv.py check FOLDER [network ...]

Each network predicts and then takes three steps of SGD, hybridized and not. A difference is the
length of the error over the length of MXNet's array, and the worst array of each kind is printed.
"""

import re
import sys
import warnings
import zlib
from pathlib import Path

import numpy as np

warnings.simplefilter("ignore")

import mxnet as mx  # noqa: E402
from gluoncv import loss as losses  # noqa: E402
from gluoncv.model_zoo import get_model  # noqa: E402
from gluoncv.model_zoo.ssd.target import SSDTargetGenerator  # noqa: E402
from gluoncv.model_zoo.yolo.yolo_target import YOLOV3PrefetchTargetGenerator  # noqa: E402

TOLERANCE, STEPS, BATCH = 1e-3, 3, 2
BOXES = np.array(
    [[[0.1, 0.2, 0.6, 0.9], [0.5, 0.1, 0.9, 0.4]], [[0.3, 0.3, 0.7, 0.6], [0, 0.5, 0.4, 1]]]
)
CLASSES = np.array([[[3], [11]], [[0], [19]]])


def generator(name):
    return np.random.RandomState(zlib.crc32(name.encode()))


def classification(net, x):
    loss, labels = losses.FocalLoss(num_class=1000), mx.nd.array([7, 500])
    return lambda: [loss(net(x), labels)]


def ssd(net, x):
    with mx.autograd.train_mode():
        anchors = net(x)[2]
    boxes, match = mx.nd.array(BOXES * x.shape[-1]), SSDTargetGenerator(negative_mining_ratio=-1)
    found = [
        match(anchors, None, boxes[i : i + 1], mx.nd.array(CLASSES[i : i + 1]))
        for i in range(BATCH)
    ]
    targets = [mx.nd.concat(*parts, dim=0) for parts in zip(*found, strict=True)][:2]
    return lambda: losses.SSDMultiBoxLoss()(*net(x)[:2], *targets)[0]


def yolo(net, x):
    """The network holds its YOLOV3Loss."""
    with mx.autograd.train_mode():
        _, anchors, offsets, maps, *_ = net(x[:1])
    boxes, match = mx.nd.array(BOXES * x.shape[-1]), YOLOV3PrefetchTargetGenerator(len(net.classes))
    targets = match(x, maps, anchors, offsets, boxes, mx.nd.array(CLASSES), None)
    return lambda: list(net(x, boxes, *targets))


def segmentation(net, x):
    loss = losses.MixSoftmaxCrossEntropyLoss(aux=True)
    labels = mx.nd.array(generator("labels").randint(-1, 21, (BATCH, *x.shape[2:])))
    return lambda: [loss(*net(x), labels)]


UNTRAINED = {"pretrained_base": False}
NETWORKS = {  # the task, the side of a picture, the learning rate, and the network's settings
    "resnet18_v1b": (classification, 64, 0.1, {}),
    "ssd_300_mobilenet0.25_voc": (ssd, 300, 1e-5, UNTRAINED),
    "yolo3_mobilenet0.25_voc": (yolo, 128, 1e-5, UNTRAINED),
    "fcn_resnet50_voc": (segmentation, 48, 1e-3, UNTRAINED | {"crop_size": 48}),
}


def fill(net):
    """Draws each array by its place in the network.

    The offsets keep most rectifiers away from their kink. With offsets near 0, rounding flips so
    many that MXNet's gradients with and without MKL-DNN differ from each other by 3% to 12%.
    """
    ranges = {"gamma": (0.4, 0.6), "beta": (1, 2), "var": (0.25, 0.45), "mean": (-0.2, 0.2)}
    for name, parameter in net._collect_params_with_prefix().items():
        draw, shape, kind = generator(name), parameter.shape, re.split("[._]", name)[-1]
        if kind == "weight":
            parameter.set_data(mx.nd.array(draw.randn(*shape) / np.prod(shape[1:]) ** 0.5))
        elif kind in (*ranges, "bias"):
            parameter.set_data(mx.nd.array(draw.uniform(*ranges.get(kind, (-0.2, 0.2)), shape)))


def without_dropout(block):
    if isinstance(block, mx.gluon.nn.Dropout):  # whose masks differ by design
        block._rate = 0


def observe(name, hybridized):
    task, size, rate, settings = NETWORKS[name]
    net, x = get_model(name, **settings), mx.nd.array(generator(name).randn(BATCH, 3, size, size))
    net.apply(without_dropout)
    net.initialize()
    net(x)
    objective = task(net, x)
    fill(net)
    net.hybridize(hybridized)
    outputs = net(x)
    net.hybridize(hybridized)  # anew, since a detector's graph for training is another
    outputs = outputs if isinstance(outputs, list | tuple) else [outputs]
    seen = {f"outputs/{number}": y.asnumpy() for number, y in enumerate(outputs)}
    parameters = net._collect_params_with_prefix()
    trainer = mx.gluon.Trainer(
        net.collect_params(), "sgd", {"learning_rate": rate, "momentum": 0.9}
    )
    for step in range(STEPS):
        with mx.autograd.record():
            parts = objective()
        mx.autograd.backward(parts)
        seen[f"losses/{step}"] = np.concatenate([part.asnumpy() for part in parts])
        if step == 0:
            learning = {key: p for key, p in parameters.items() if p.grad_req != "null"}
            seen |= {f"gradients/{key}": p.grad().asnumpy() for key, p in learning.items()}
        trainer.step(BATCH)
    # MXNet overwrites a fixed gamma with ones.
    moved = {key: p for key, p in parameters.items() if np.any(seen.get(f"gradients/{key}", 1))}
    return seen | {f"weights/{key}": p.data().asnumpy() for key, p in moved.items()}


def worst_differences(seen, recorded):
    """An array that should be zero holds only rounding, so it is measured against its fellows."""
    if seen.keys() != recorded.keys():
        raise SystemExit(f"only one side has {sorted(seen.keys() ^ recorded.keys())}")
    worst = {}
    for kind in ("outputs", "gradients", "losses", "weights"):
        lengths = {key: np.linalg.norm(x) for key, x in recorded.items() if key.startswith(kind)}
        least = 1e-2 * np.median(list(lengths.values()))
        errors = [np.linalg.norm(seen[k] - recorded[k]) / max(n, least) for k, n in lengths.items()]
        worst[kind] = np.max(errors)
    return worst


def main(command, folder, *names):
    Path(folder).mkdir(parents=True, exist_ok=True)
    passed = True
    for name in names or NETWORKS:
        for mode in ("hybridized", "imperative"):
            path, seen = Path(folder, f"{name}-{mode}.npz"), observe(name, mode == "hybridized")
            if command == "record":
                np.savez(path, **seen)
                continue
            worst = worst_differences(seen, dict(np.load(path)))
            passed &= (agrees := all(error <= TOLERANCE for error in worst.values()))
            figures = ", ".join(f"{kind} {error:.1e}" for kind, error in worst.items())
            totals = " ".join(f"{seen[f'losses/{step}'].sum():.5g}" for step in range(STEPS))
            print(
                f"{'ok' if agrees else 'FAILED'} {name}, {mode}: {figures}; loss {totals}",
                flush=True,
            )
    return int(not passed)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[1] not in ("record", "check"):
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
