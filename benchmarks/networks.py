"""The benchmarks' networks, written once for both MXNet's API and PyTorch.

A network is a function of a builder and an input. Both builders name parameters alike, so every
framework runs the same network on the same weights.
"""

import zlib

import numpy as np

CLASSES = 50  # that labels and tokens are drawn from; any workload has so many


def initial(name, shape):
    """The value of a parameter or input, which depends only on its name and shape."""
    if name in ("tokens", "label"):
        return np.random.default_rng(len(name)).integers(0, CLASSES, shape).astype("float32")
    if name.endswith(("_gamma", "_moving_var")):
        return np.ones(shape, "float32")
    if name.endswith(("_beta", "_bias", "_moving_mean")):
        return np.zeros(shape, "float32")
    bound = (6 / np.prod(shape[1:])) ** 0.5 if name.endswith("_weight") else 1
    values = np.random.default_rng(zlib.crc32(name.encode())).random(shape, "float32")
    values -= 0.5
    values *= 2 * bound
    return values


class Builder:
    def __init__(self):
        self.count = 0

    def name(self, kind):
        self.count += 1
        return f"{kind}{self.count}"

    def block(self, x, filters, size, stride=1, groups=1, relu=True):
        x = self.norm(self.conv(x, filters, size, stride, groups))
        return self.relu(x) if relu else x


class SymbolBuilder(Builder):
    def __init__(self, mx):
        super().__init__()
        self.sym = mx.sym

    def conv(self, x, filters, size, stride=1, groups=1):
        window = {"kernel": (size, size), "stride": (stride, stride), "pad": (size // 2,) * 2}
        name = self.name("conv")
        return self.sym.Convolution(
            x, num_filter=filters, num_group=groups, no_bias=True, name=name, **window
        )

    def double(self, x, filters):
        return self.sym.Deconvolution(
            x, num_filter=filters, kernel=(2, 2), stride=(2, 2), name=self.name("up")
        )

    def norm(self, x):
        return self.sym.BatchNorm(x, fix_gamma=False, eps=1e-5, name=self.name("norm"))

    def relu(self, x):
        return self.sym.Activation(x, act_type="relu")

    def pool(self, x, size, pad):
        return self.sym.Pooling(
            x, kernel=(size, size), stride=(2, 2), pad=(pad, pad), pool_type="max"
        )

    def join(self, a, b, size):
        """Concatenates, cropping both to `size`."""
        crops = [self.sym.slice(x, begin=(None,) * 4, end=(None, None, size, size)) for x in (a, b)]
        return self.sym.concat(*crops, dim=1)

    def classify(self, x):
        x = self.sym.Pooling(x, kernel=(1, 1), global_pool=True, pool_type="avg")
        return self.sym.FullyConnected(x, num_hidden=1000, no_bias=True, name=self.name("dense"))

    def loss(self, x):
        return self.sym.MakeLoss(self.sym.mean(self.sym.square(x - 1)))

    def stage(self, function, x):
        return function(x)


class TorchBuilder(Builder):
    """Runs the network as it goes. With `checkpoints`, each stage is recomputed in backward."""

    def __init__(self, checkpoints=False):
        import torch.utils.checkpoint

        super().__init__()
        self.torch, self.functional = torch, torch.nn.functional
        self.parameters, self.checkpoints = {}, checkpoints

    def parameter(self, name, *shape):
        if name not in self.parameters:
            self.parameters[name] = self.torch.from_numpy(initial(name, shape)).requires_grad_()
        return self.parameters[name]

    def conv(self, x, filters, size, stride=1, groups=1):
        weight = self.parameter(
            self.name("conv") + "_weight", filters, x.shape[1] // groups, size, size
        )
        return self.functional.conv2d(x, weight, None, stride, size // 2, 1, groups)

    def double(self, x, filters):
        weight = self.parameter(self.name("up") + "_weight", x.shape[1], filters, 2, 2)
        return self.functional.conv_transpose2d(x, weight, stride=2)

    def norm(self, x):
        name = self.name("norm")
        gamma, beta = (self.parameter(f"{name}_{part}", x.shape[1]) for part in ("gamma", "beta"))
        return self.functional.batch_norm(x, None, None, gamma, beta, training=True)

    def relu(self, x):
        return x.relu_()

    def pool(self, x, size, pad):
        return self.functional.max_pool2d(x, size, 2, pad)

    def join(self, a, b, size):
        return self.torch.cat([x[:, :, :size, :size] for x in (a, b)], 1)

    def classify(self, x):
        return x.mean((2, 3)) @ self.parameter(self.name("dense") + "_weight", 1000, x.shape[1]).T

    def loss(self, x):
        return (x - 1).square().mean()

    def stage(self, function, x):
        if not self.checkpoints:
            return function(x)
        first = self.count

        def numbered(x):
            self.count = first
            return function(x)

        return self.torch.utils.checkpoint.checkpoint(numbered, x, use_reentrant=False)


def resnet50(b, x):
    x = b.stage(lambda x: b.pool(b.block(x, 64, 7, 2), 3, 1), x)
    for blocks, width in (3, 64), (4, 128), (6, 256), (3, 512):
        for number in range(blocks):

            def residual(x, width=width, first=number == 0):
                stride = 2 if first and width > 64 else 1
                y = b.block(
                    b.block(b.block(x, width, 1, stride), width, 3), 4 * width, 1, relu=False
                )
                return b.relu(y + (b.block(x, 4 * width, 1, stride, relu=False) if first else x))

            x = b.stage(residual, x)
    return b.classify(x)


def mobilenet_v2(b, x):
    x, channels = b.block(x, 32, 3, 2), 32
    for growth, width, blocks, first_stride in [
        (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2),
        (6, 320, 1, 1),
    ]:  # fmt: skip
        for stride in [first_stride] + [1] * (blocks - 1):
            wide = growth * channels
            y = b.block(x, wide, 1) if growth > 1 else x
            y = b.block(b.block(y, wide, 3, stride, groups=wide), width, 1, relu=False)
            x, channels = x + y if (stride, channels) == (1, width) else y, width
    return b.classify(b.block(x, 1280, 1))


def unet(b, x, size=157):
    skips = []
    for width in 32, 64, 128, 256:
        x = b.block(b.block(x, width, 3), width, 3)
        skips.append((x, width, size))
        x, size = b.pool(x, 2, 0), size // 2
    x = b.block(b.block(x, 512, 3), 512, 3)
    for skip, width, _ in reversed(skips):
        size *= 2
        x = b.block(b.block(b.join(skip, b.double(x, width), size), width, 3), width, 3)
    return b.conv(x, 2, 1)


NETWORKS = {
    "resnet50": (resnet50, (16, 3, 224, 224)),
    "mobilenet_v2": (mobilenet_v2, (16, 3, 211, 197)),
    "unet": (unet, (4, 3, 157, 157)),
}


def as_symbol(mx, name):
    """The loss, and the shape of its input."""
    network, shape = NETWORKS[name]
    builder = SymbolBuilder(mx)
    return builder.loss(network(builder, mx.sym.Variable("data"))), {"data": shape}
