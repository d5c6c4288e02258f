"""Networks that MXNet 2.0 exports in NumPy mode:  python exports.py FOLDER"""

import sys

import numpy


def stacks(mx):
    nn, rnn = mx.gluon.nn, mx.gluon.rnn
    images, words = nn.HybridSequential(), nn.HybridSequential()
    images.add(
        *(nn.Conv2D(4, 3, padding=1), nn.BatchNorm(), nn.PReLU(), nn.GroupNorm(2)),
        *(nn.ReflectionPad2D(1), nn.MaxPool2D(), nn.Conv2DTranspose(8, 2, 2), nn.Swish()),
        *(nn.PixelShuffle2D(2), nn.InstanceNorm(), nn.ELU(), nn.AvgPool2D(ceil_mode=True)),
        *(nn.GELU(), nn.Activation("mish"), nn.Dropout(0.5), nn.GlobalAvgPool2D()),
        *(nn.Flatten(), nn.Dense(3), nn.SiLU()),
    )
    words.add(nn.Embedding(5, 4), rnn.LSTM(3, 2, bidirectional=True), rnn.GRU(3))
    return images, words


def layers(mx, block, x):
    return [block.images(x), block.words(mx.np.abs(x[0, 0]) * 4)]


def arithmetic(mx, block, x):
    np, y = mx.np, x[:1, :, :1] + 2
    whole = (x * 9).astype("int32")
    names = """sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh exp expm1 cbrt
        degrees radians abs sign square negative reciprocal ceil floor rint trunc fix copy isnan
        isinf isfinite logical_not log1p"""
    return [
        *(getattr(np, name)(x) for name in names.split()),
        *(np.log(y), np.log2(y), np.log10(y), np.sqrt(y), np.arccosh(y)),
        *(x + y, x - y, x * y, x / y, x % y, y**x, x // y, np.maximum(x, y), np.minimum(x, 0.1)),
        *(x + 1, 1 - x, x / 3, 3 / y, 2**x, y**1.5, x % 0.3, whole / 2, whole * 0.5, whole + x),
        *(x > y - 2, x <= 0, x == y, x != 0, whole >= 2, np.logical_and(x > 0, x < 0.5)),
        *(np.where(x > 0, x, y), np.where(x > 0, x, 3), np.where(x > 0, 3, x), (x > 0) * x),
        *(np.where(x > 0, 1, 2), np.clip(x, 0, 0.5), mx.npx.sigmoid(x), mx.npx.relu(x)),
        *(x.sum(), x.mean(axis=(0, 2)), x.max(axis=1, keepdims=True), x.min(), np.prod(y, axis=1)),
        *(x.var(axis=1, ddof=1), x.std(), x.argmax(axis=2), x.argmin(), np.cumsum(x, 1)),
        *(np.any(x > 0.9, axis=1), np.all(x > -2), (x > 0).sum(axis=0), x - x.mean()),
    ]


def shapes(mx, block, x):
    np, npx = mx.np, mx.npx
    m = x[0][0]
    return [
        *(x.reshape(-1, 6), m.T, np.moveaxis(x, (0, 1), (-1, 0)), np.swapaxes(x, 1, 2)),
        *(npx.reshape(x, (-5, -6, 2, -1, -4)), npx.reshape(x[:1], (-3, -2, -1)), x[1], x[:, -1]),
        *(x[:, :, 1::2], np.squeeze(x[:1]), np.expand_dims(x, 1), np.flip(x, 1)),
        *(np.flip(x), np.roll(x, 2, 3), np.roll(x, -1), np.tile(m, (2, 1)), np.repeat(x, 2, 1)),
        *(
            np.broadcast_to(m, (2, 6, 6)),
            np.stack([m, m * 2], 1),
            np.concatenate([-x, x * 2], None),
        ),
        *(np.hstack([m, m]), np.vstack([m, m]), np.tril(x, 1), np.triu(x)),
        *(
            np.pad(x, ((0, 0), (0, 0), (1, 2), (0, 1)), mode)
            for mode in ("constant", "edge", "reflect")
        ),
        *(np.zeros_like(m), np.ones((6,)) + m, np.zeros((6,)) + m, np.full((6,), 2.5) * m),
        *(np.arange(6) * m, npx.arange_like(x, axis=1)),
        *(x @ x, x @ m, m[0] @ x, np.dot(x, m), np.tensordot(x, m, 2), npx.batch_dot(x, x)),
        np.tensordot(x, x, ((0, 3), (0, 2))),
        *(
            np.einsum("bhqd,bhkd->bhqk", x, x),
            np.einsum("...ij,jk", x, m),
            np.einsum("abcd->ca", x),
        ),
        *(npx.masked_softmax(x, x > 0), npx.masked_log_softmax(x, x > -0.9, axis=2)),
        *(npx.topk(x, k=2), npx.pick(m, m[0] * 0), np.take(x, np.arange(2), axis=1)),
    ]


def pieces(mx, block, x):
    return [*mx.np.split(x, 2, 1), *mx.np.split(x, [1, 4], 3), *mx.np.array_split(x, 4, 3)]


NETWORKS = {function.__name__: function for function in (layers, arithmetic, shapes, pieces)}


def main(folder):
    import mxnet as mx

    class Block(mx.gluon.HybridBlock):
        def forward(self, x):
            return NETWORKS[self.network](mx, self, x)

    data = numpy.random.RandomState(0).uniform(-1, 1, (2, 4, 6, 6)).astype("float32")
    for name, network in NETWORKS.items():
        block = Block()
        block.network = name
        if network is layers:
            block.images, block.words = stacks(mx)
            block.initialize(mx.init.Normal(0.5))
        block.hybridize()
        outputs = block(mx.np.array(data))
        block.export(f"{folder}/{name}")
        numpy.savez(f"{folder}/{name}.npz", *[y.asnumpy() for y in outputs], data=data)


if __name__ == "__main__":
    main(sys.argv[1])
