"""Small versions of the five workloads."""

import numpy as np
from networks import initial
from workloads_mx import WORKLOADS

from refold import mx

SMALL = {
    "resnet50": {"samples": 4, "size": 32, "stages": (2, 1), "width": 8},
    "concat_split": {"samples": 4, "size": 20, "layers": 3},
    "lstm_attention": {"samples": 6, "source": 9, "steps": 3, "width": 24, "words": 50},
    "transformer": {"samples": 4, "length": 24, "width": 16, "heads": 2, "layers": 2, "words": 50},
    "densenet121": {"samples": 4, "size": 32, "stages": (2, 2), "growth": 8},
}


def training(name, **sizes):
    """The loss, its requests for gradients, and the shapes of its inputs."""
    net, shapes = WORKLOADS[name](mx, **sizes)
    return net, {n: "null" if n in shapes else "write" for n in net.list_arguments()}, shapes


def bind(name, context, **sizes):
    net, requests, shapes = training(name, **sizes)
    executor = net.simple_bind(context, requests, **shapes)
    for key, array in {**executor.arg_dict, **executor.aux_dict}.items():
        array[:] = initial(key, array.shape)
    return executor


def results(executor):
    """The loss, the gradients and the states."""
    arrays = [*executor.outputs, *executor.grad_arrays, *executor.aux_arrays]
    return [np.asarray(array) for array in arrays if array is not None]
