"""Short uses of the optimizers, update functions, metrics and monitor, for either library.

Each of `RUNS` takes `mx`, and gives arrays or names to compare.
"""

import struct
import tempfile
from functools import partial

import gluon_layers
import gluon_parts
import numpy as np

SHAPE = (2, 3)
COMMON = {"learning_rate": 0.1, "wd": 0.2, "rescale_grad": 0.5}
NAMES = """sgd nag signum adam adamax nadam adagrad adadelta rmsprop ftrl ftml lamb lars lbsgd
dcasgd ccsgd test"""
OPTIMIZERS = [
    *[(name, {}) for name in NAMES.split()],
    *[(name, {"momentum": 0.9}) for name in ("sgd", "nag")],
    ("signum", {"momentum": 0}),
    ("signum", {"wd_lh": 0.1}),
    ("rmsprop", {"centered": True, "clip_weights": 0.8}),
    ("lamb", {"bias_correction": False, "lower_bound": 5}),
    ("lamb", {"upper_bound": 0.5}),
    ("lars", {"momentum": 0.9, "eta": 0.5, "eps": 0.1}),
    ("lbsgd", {"momentum": 0.9, "batch_scale": 2, "updates_per_epoch": 2}),
    ("lbsgd", {"warmup_strategy": "lars"}),
    ("groupadagrad", {"wd": 0}),
]


def flat(state):
    if isinstance(state, tuple | list):
        return [array for part in state for array in flat(part)]
    return [] if state is None else [state]


def drawn(mx, count, dtype="float32"):
    generator = np.random.RandomState(0)
    return [mx.nd.array(generator.uniform(-2, 2, SHAPE), dtype=dtype) for _ in range(count)]


def optimize(name, settings, mx):
    """A weight and a bias after four steps at a changing rate, for each way to clip."""
    results = []
    for clip in (None, 0.6, 0):
        own = COMMON | settings | {"clip_gradient": clip}
        optimizer = mx.optimizer.create(name, param_idx2name={0: "a_weight", 1: "a_bias"}, **own)
        update, (*grads, weight, bias) = mx.optimizer.get_updater(optimizer), drawn(mx, 6)
        for grad in grads:
            update([0, 1], [grad, -grad], [weight, bias])
            optimizer.set_learning_rate(optimizer.learning_rate * 0.9)
        # MXNet's Adamax divides 0 by 0.
        results += [] if (name, clip) == ("adamax", 0) else [weight, bias]
    return results


def keep_master_copy(name, mx):
    optimizer = mx.optimizer.create(name, momentum=0.9, multi_precision=True, **COMMON)
    update, (*grads, weight) = mx.optimizer.get_updater(optimizer), drawn(mx, 3, "float16")
    for grad in grads:
        update(0, grad, weight)
    return [weight, *flat(update.states[0])]


SCALING = {"rescale_grad": 0.5, "clip_gradient": 0.6}
PLAIN = {"lr": 0.1, "wd": 0.2, **SCALING}
MOMENTUM = {"momentum": 0.9, **PLAIN}
# The number of states, and the settings.
UPDATES = {
    "{}sgd_update": (0, PLAIN),
    "{}sgd_mom_update": (1, MOMENTUM),
    "{}nag_mom_update": (1, MOMENTUM),
    "{}lamb_update_phase1": (2, {"t": 3, "wd": 0.2, **SCALING}),
    "contrib.{}adamw_update": (2, {"eta": 0.7, **PLAIN}),
}
UPDATES = {name.format(mp): rest for name, rest in UPDATES.items() for mp in ("", "mp_")}
UPDATES |= {
    "signsgd_update": (0, PLAIN),
    "signum_update": (1, {"wd_lh": 0.1, **MOMENTUM}),
    "adam_update": (2, PLAIN),
    "rmsprop_update": (1, {"clip_weights": 1, **PLAIN}),
    "rmspropalex_update": (3, PLAIN),
    "ftrl_update": (2, PLAIN),
    "ftml_update": (3, {"lr": 0.1, "t": 2, "wd": 0.2, "rescale_grad": 0.5, "clip_grad": 0.6}),
}
LISTS = {"lrs": [0.1, 0.3], "wds": [0.2, 0]}
MULTI_UPDATES = {
    "multi_{}sgd_update": (0, LISTS | SCALING),
    "multi_{}sgd_mom_update": (1, {"momentum": 0.9, **LISTS, **SCALING}),
    "preloaded_multi_{}sgd_update": (0, SCALING),
    "preloaded_multi_{}sgd_mom_update": (1, {"momentum": 0.9, **SCALING}),
    "contrib.multi_{}adamw_update": (2, {"etas": [1, 0.7], **LISTS, **SCALING}),
    "contrib.multi_{}lamb_update": (2, {"step_count": [1, 3], **LISTS, **SCALING}),
}


def function(mx, name):
    return getattr(mx.nd.contrib if "." in name else mx.nd, name.rpartition(".")[2])


def operands(mx, name, states):
    weight, grad = drawn(mx, 2, "float16" if "mp_" in name else "float32")
    master = [weight.astype("float32")] * ("mp_" in name)
    return [weight, grad, *[mx.nd.full(SHAPE, 0.5**i) for i in range(states)], *master]


def update(name, states, settings, mx):
    """Into a new array, and then in place."""
    arrays = operands(mx, name, states)
    fresh = function(mx, name)(*operands(mx, name, states), **settings)
    out = fresh.copy() if "phase1" in name else arrays[0]  # a direction, which is no weight
    function(mx, name)(*arrays, out=out, **settings)
    return [fresh, out, *arrays[2:]]


def update_several(name, states, settings, mx):
    rows = [operands(mx, name, states) for _ in range(2)]
    out = [row[0] for row in rows]
    if "." in name:
        function(mx, name)(*map(list, zip(*rows, strict=True)), out=out, **settings)
    else:
        last = map(mx.nd.array, LISTS.values() if "preloaded" in name else ())
        function(mx, name)(*flat(rows), *last, num_weights=2, out=out, **settings)
    return flat(rows)


def other_updates(mx):
    nd, (weight, grad) = mx.nd, drawn(mx, 2)
    norms, half = (weight.norm(), grad.norm()), weight.astype("float16")
    sums, rates = nd.multi_sum_sq(weight, grad, num_arrays=2), nd.array([0.1, 0.3])
    return [
        nd.lamb_update_phase2(weight, grad, *norms, lr=0.1, upper_bound=1),
        nd.mp_lamb_update_phase2(half, grad, *norms, weight.copy(), lr=0.1, lower_bound=9),
        nd.multi_lars(rates, sums, nd.array([2, 0]), rates, eta=0.5, eps=0.1, rescale_grad=0.5),
        nd.sgd_update(weight, grad, lr=0.1, clip_gradient=0),
        sums,
    ]


def pooled_metric(name, settings, mx):
    """Its value, sum and count after each update, of which the last has two pairs."""
    generator, metric, seen = np.random.RandomState(0), mx.metric.create(name, **settings), []
    for step in range(3):
        classes = 2 + step * (name == "pcc")
        labels = [mx.nd.array(generator.randint(0, classes, 9)) for _ in range(1 + step // 2)]
        metric.update(labels, [mx.nd.array(generator.rand(9, classes)) for _ in labels])
        seen += [metric.get()[1], metric.get_global()[1], metric.sum_metric, metric.num_inst]
        if step == 0:
            metric.reset_local()
    return [np.array(seen, float)]


def monitored(mx):
    net = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=2, name="first")
    net = mx.sym.Activation(net, act_type="sigmoid", name="sigmoid")
    net = mx.sym.FullyConnected(net, num_hidden=3, name="second")
    module = mx.mod.Module(mx.sym.LinearRegressionOutput(net, name="softmax"))
    module.bind([("data", SHAPE)], [("softmax_label", SHAPE)], inputs_need_grad=True)
    monitor = mx.mon.Monitor(1, lambda x: x.abs().mean(), "(?!softmax_backward_output1)")
    module.install_monitor(monitor)
    module.init_params(mx.init.Constant(0.3))
    monitor.tic()
    module.forward_backward(mx.io.DataBatch(*[[x] for x in drawn(mx, 2)]))
    return [x for _, name, text in monitor.toc() for x in (name, np.float32(text))]


def python_loss(mx):
    net = mx.sym.FullyConnected(mx.sym.var("data"), num_hidden=3, name="fc")
    loss = mx.mod.PythonLossModule(grad_func=lambda scores, labels: (scores - labels).asnumpy())
    module = mx.mod.SequentialModule().add(mx.mod.Module(net, label_names=None))
    module.add(loss, take_labels=True, auto_wiring=True)
    batches = mx.io.NDArrayIter(*drawn(mx, 2), batch_size=2)
    module.fit(batches, eval_metric="mse", initializer=mx.init.Constant(0.3), num_epoch=3)
    return [module.get_params()[0]["fc_weight"], module.predict(batches)]


def clipped_together(mx):
    arrays = drawn(mx, 2)
    norms = [mx.gluon.utils.clip_global_norm(arrays, most) for most in (100, 1)]
    parts = mx.gluon.utils.split_data(arrays[0], 2, batch_axis=1, even_split=False)
    return [np.array(norms, float), *arrays, *parts]


def convolutional_cell(kind, mx):
    cell = getattr(mx.rnn, kind)((1, 2, 5, 5), 2, i2h_stride=(2, 2), h2h_dilate=(2, 1))
    net = cell.unroll(2, mx.sym.var("data"), merge_outputs=True)[0]
    exe, generator = net.simple_bind(mx.cpu(), data=(1, 2, 2, 5, 5)), np.random.RandomState(0)
    for array in exe.arg_arrays:
        array[:] = generator.uniform(-0.5, 0.5, array.shape)
    return [*net.list_arguments(), exe.forward()[0]]


_BITMAP_4_BY_2 = b"BM" + struct.pack("<6I2H6I", 78, 0, 54, 40, 4, 2, 1, 24, *[0] * 6)


def detection_batches(mx):
    """Two pictures of a single colour each, with one object and with two."""
    boxes = [[1, 0.1, 0.2, 0.5, 0.6]], [[0, 0, 0, 1, 1], [2, 0.5, 0.25, 0.75, 0.5]]
    with tempfile.TemporaryDirectory() as folder:
        writer = mx.recordio.MXRecordIO(path := f"{folder}/a.rec", "w")
        for number, rows in enumerate(boxes):
            picture = _BITMAP_4_BY_2 + bytes([10, 20, 30 + number] * 8)
            writer.write(mx.recordio.pack((0, [3, 5, 9, *np.ravel(rows)], number, 0), picture))
        writer.close()
        common = {"path_imgrec": path, "batch_size": 2, "data_shape": (3, 2, 2)}
        flip = [mx.image.DetHorizontalFlipAug(1), *mx.image.CreateDetAugmenter((3, 2, 2))]
        iterators = [
            mx.io.ImageDetRecordIter(**common, mean_r=3, std_g=2),
            mx.io.ImageDetRecordIter(**common, label_pad_width=15, rand_mirror_prob=1),
            mx.image.ImageDetIter(**common, mean=True),
            mx.image.ImageDetIter(**common, aug_list=flip),
        ]
        batches = [iterator.next() for iterator in iterators]
        return [array.copy() for batch in batches for array in (*batch.data, *batch.label)]


def observe(mx, name):
    """What a run gives, with its arrays in NumPy."""
    return [x.asnumpy() if isinstance(x, mx.nd.NDArray) else x for x in RUNS[name](mx)]


RUNS = {"other updates": other_updates, "monitor": monitored, "Python loss": python_loss}
RUNS |= {"clip_global_norm": clipped_together, "detection": detection_batches}
RUNS |= {"pcc": partial(pooled_metric, "pcc", {})}
RUNS |= {
    f"{name} {average}": partial(pooled_metric, name, {"average": average})
    for name in ("f1", "mcc")
    for average in ("macro", "micro")
}
RUNS |= {
    kind: partial(convolutional_cell, kind)
    for kind in ("ConvRNNCell", "ConvLSTMCell", "ConvGRUCell")
}
RUNS |= {f"{name} {own}": partial(optimize, name, own) for name, own in OPTIMIZERS}
RUNS |= {f"{name} in float16": partial(keep_master_copy, name) for name in ("sgd", "nag", "signum")}
RUNS |= {name: partial(update, name, *rest) for name, rest in UPDATES.items()}
RUNS |= {
    name.format(mp): partial(update_several, name.format(mp), *rest)
    for name, rest in MULTI_UPDATES.items()
    for mp in ("", "mp_")
}
RUNS |= gluon_layers.RUNS | gluon_parts.RUNS
