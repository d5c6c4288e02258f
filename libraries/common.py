"""What the programs here share. They run alike on MXNet 1.9.1 and under `refold run`."""

import json
import sys
import zlib
from pathlib import Path

import numpy as np


def made_up(name, shape):
    """Returns the values of a parameter, which depend on its name and shape alone."""
    values = np.random.RandomState(zlib.crc32(name.encode())).uniform(-0.2, 0.2, shape)
    return (values + name.endswith(("gamma", "running_var"))).astype("float32")


def fill(net):
    for name, parameter in net._collect_params_with_prefix().items():
        if parameter.grad_req != "null":
            parameter.set_data(made_up(name, parameter.shape))


def main(*cases):
    """Runs the case that the first argument names, and writes its result to the second."""
    name, path = sys.argv[1:]
    np.random.seed(0)
    result = {case.__name__: case for case in cases}[name]()
    Path(path).write_text(json.dumps(result, default=lambda x: x.tolist()))
