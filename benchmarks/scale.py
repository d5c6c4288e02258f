"""How long planning takes, from a symbol to a checked plan, as graphs grow.

python benchmarks/scale.py
"""

import os
import resource
import time

import networks

import refold
from refold import mx


def deep_resnet(layers):
    """The pre-activation bottleneck ResNet for 32x32 images."""
    b, x = networks.SymbolBuilder(mx), mx.sym.Variable("data")
    x = b.conv(x, 16, 3)
    for width in 16, 32, 64:
        for number in range((layers - 2) // 9):
            stride, y = 2 if number == 0 and width > 16 else 1, x
            for filters, size, step in (width, 1, stride), (width, 3, 1), (4 * width, 1, 1):
                y = b.conv(b.relu(b.norm(y)), filters, size, step)
            x = y + (x if number else b.conv(x, 4 * width, 1, stride))
    return b.loss(b.classify(x)), {"data": (32, 3, 32, 32)}


def dense_chain(layers):
    x = mx.sym.Variable("data")
    for _ in range(layers):
        x = mx.sym.tanh(mx.sym.FullyConnected(x, num_hidden=64, no_bias=True))
    return mx.sym.sum(x), {"data": (4096, 64)}


def report(name, graph, **options):
    net, shapes = graph
    requests = {n: "null" if n in shapes else "write" for n in net.list_arguments()}
    start = time.perf_counter()
    with refold.options(**options):
        plan = net.plan(requests, **shapes)
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    figures = f"{len(plan.steps)} | {plan.extra_time:+.0%} | {seconds:.1f} | {peak // 1024}"
    print(f"| {name} | {options['memory']} | {figures} |", flush=True)


if __name__ == "__main__":
    os.environ["REFOLD_CACHE"] = ""
    print("| Graph | Setting | Kernels run | Extra time | Seconds to plan | Process so far, MiB |")
    print("|---" * 6 + "|")
    report("ResNet-50", networks.as_symbol(mx, "resnet50"), memory="500MiB")
    report("ResNet-101, 32x32", deep_resnet(101), memory="120MiB")
    report("ResNet-1001, 32x32", deep_resnet(1001), memory="600MiB")
    report("667 dense layers", dense_chain(667), memory="120MiB", stream=False)
    report("6,667 dense layers", dense_chain(6667), memory="600MiB", stream=False)
