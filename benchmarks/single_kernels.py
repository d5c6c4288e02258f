"""Single kernels as a share of the machine's limits, beside NumPy, and PyTorch if it is installed;
then fusion against `fuse=False`, and the costs of starting and of calling.

    python benchmarks/single_kernels.py

The limits are measured here: NumPy's 2048^3 product, and a copy of 128 MiB on every thread.
"""

import operator
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np

import refold
from refold import mx
from refold.settings import current_options

try:
    import torch
    from torch.nn import functional
except ImportError:
    torch = None

S = mx.sym
x, y, z = (S.Variable(name) for name in "xyz")


def best_seconds(function, seconds=0.4):
    function()
    time.sleep(0.15)  # lets the threads of whichever library ran last stop spinning
    times = []
    while sum(times) < seconds or len(times) < 3:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def arrays_of(shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.uniform(1, 2, shape).astype(dtype) for shape in shapes]


def bind(net, arrays, **options):
    bound = {name: mx.nd.array(a, dtype=a.dtype) for name, a in zip("xyz", arrays, strict=False)}
    with refold.options(**options):
        return net.bind(mx.cpu(), bound, grad_req="null")


def limits():
    """Operations a second, and bytes read plus written a second."""
    a, b, c = arrays_of([(2048, 2048)] * 3)
    product = 2 * 2048**3 / best_seconds(lambda: np.matmul(a, b, out=c), 1)
    threads = current_options().threads
    sources, targets = (np.ones((threads, 2**25), "float32") for _ in range(2))
    with ThreadPoolExecutor(threads) as pool:
        seconds = best_seconds(lambda: list(pool.map(np.copyto, targets, sources)), 1)
    return product, 2 * sources.nbytes / seconds


def product(m, k, n):
    return (
        f"product {m}x{k}x{n}",
        S.dot(x, y),
        [(m, k), (k, n)],
        2 * m * k * n,
        operator.matmul,
        operator.matmul,
    )


def convolution(pixels, channels, filters, size, stride=1, groups=1):
    """Its input and result are channels first, so Refold's time includes turning both."""
    window = {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2,) * 2}
    net = S.Convolution(x, y, num_filter=filters, num_group=groups, no_bias=True, **window)
    shapes = [(16, channels, pixels, pixels), (filters, channels // groups, size, size)]
    operations = 2 * 16 * (pixels // stride) ** 2 * int(np.prod(shapes[1]))
    name = f"conv {size}x{size}/{stride}, {pixels}px, {channels}>{filters}" + ", depthwise" * (
        groups > 1
    )
    theirs = lambda a, b: functional.conv2d(a, b, None, stride, size // 2, 1, groups)  # noqa: E731
    return name, net, shapes, operations if groups == 1 else 0, None, theirs


def numpy_softmax(a):
    weights = np.exp(a - a.max(1, keepdims=True))
    return weights / weights.sum(1, keepdims=True)


def kernel_table(product_limit, copy_limit):
    large = (8192, 2048)
    rows = [
        product(2048, 2048, 2048),
        product(4096, 384, 1536),
        product(64, 1536, 2048),
        convolution(56, 64, 64, 3),
        convolution(14, 256, 256, 3),
        convolution(28, 128, 256, 3, stride=2),
        convolution(14, 1024, 256, 1),
        convolution(224, 3, 64, 7, stride=2),
        convolution(56, 144, 144, 3, groups=144),
        (
            "tanh(x * y + x)",
            S.tanh(x * y + x),
            [large] * 2,
            0,
            lambda a, b: np.tanh(a * b + a),
            lambda a, b: (a * b + a).tanh(),
        ),
        ("softmax of rows", S.softmax(x), [large], 0, numpy_softmax, lambda a: a.softmax(1)),
        ("sum of rows", S.sum(x, axis=1), [large], 0, lambda a: a.sum(1), lambda a: a.sum(1)),
        ("sum of columns", S.sum(x, axis=0), [large], 0, lambda a: a.sum(0), lambda a: a.sum(0)),
        ("transpose", S.transpose(x), [large], 0, lambda a: a.T.copy(), lambda a: a.T.contiguous()),
    ]
    print("| Kernel | ms | Share of the limit | Time over NumPy's | Over PyTorch's |")
    print("|---" * 5 + "|")
    for name, net, shapes, operations, in_numpy, in_torch in rows:
        arrays = arrays_of(shapes)
        executor = bind(net, arrays)
        ours = best_seconds(executor.forward)
        share = f"{operations / ours / product_limit:.0%} of product"
        if not operations:
            share = f"{moved_bytes(executor) / ours / copy_limit:.0%} of copy"
        tensors = torch and [torch.from_numpy(array) for array in arrays]
        ratios = [
            f"{ours / best_seconds(partial(peer, *given)):.2f}" if peer and given else ""
            for peer, given in ((in_numpy, arrays), (in_torch, tensors))
        ]
        print(f"| {name} | {ours * 1e3:.1f} | {share} | {' | '.join(ratios)} |")


def moved_bytes(executor):
    return sum(
        a.size * np.dtype(a.dtype).itemsize for a in (*executor.arg_arrays, *executor.outputs)
    )


def fusion_table(copy_limit):
    """MindSpore's five nets, in which one producer has two consumers."""
    wide, root, row, square = S.cast(x, dtype="float32"), S.sqrt(x), (1, 1024), (1024, 1024)
    nets = [
        ([S.sum(wide, axis=0), S.sum(wide, axis=1)], "float16", [square]),
        ([-root, S.sum(S.broadcast_add(y, root), axis=0, keepdims=True)], "float32", [row, square]),
        ([-root, S.broadcast_add(y, root)], "float32", [row, square]),
        ([S.sum(-root, axis=0), S.sum(-root, axis=1)], "float16", [square]),
        (
            [S.broadcast_add(root, y), S.broadcast_add(root, z)],
            "float16",
            [row, square, (2048, 1024)],
        ),
    ]
    print("| Net | Fused, ms | Times faster than `fuse=False` | Share of the copy limit |")
    print("|---" * 4 + "|")
    for number, (heads, dtype, shapes) in enumerate(nets, start=1):
        executors = [bind(S.Group(heads), arrays_of(shapes, dtype), fuse=f) for f in (True, False)]
        fused, apart = (best_seconds(executor.forward) for executor in executors)
        share = moved_bytes(executors[0]) / fused / copy_limit
        print(f"| {number} | {fused * 1e3:.2f} | {apart / fused:.1f} | {share:.0%} |")


def overheads():
    """Must come first, while nothing is compiled."""
    start = time.perf_counter()
    executor = bind(S.tanh(x * y + x), arrays_of([(4, 8)] * 2))
    executor.forward()
    cold = time.perf_counter() - start
    call = best_seconds(lambda: [executor.forward() for _ in range(1000)]) / 1000
    print(f"Three operators: {cold * 1e3:.0f} ms to a first result, then {call * 1e6:.1f} us")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["REFOLD_CACHE"]:
        overheads()
        product_limit, copy_limit = limits()
        print(f"Limits: {product_limit / 1e9:.0f} GFLOP/s, {copy_limit / 1e9:.0f} GB/s\n")
        kernel_table(product_limit, copy_limit)
        print()
        fusion_table(copy_limit)
