"""Scripts that hybridize nothing: Refold beside real MXNet, in one run.

    python benchmarks/imperative.py --mxnet PYTHON [--threads N] [--rounds N] [--scale X] [NAME ...]

The peer may be MXNet 1.9.1 or 2.0. Each figure comes from a fresh process, and the libraries take
turns. Refold starts with an empty cache, so "all steps" includes whatever it compiles. "Late step"
is the median of the last quarter. Both are the best of the rounds, and are CPU time if there is one
thread. The losses come from equal weights and data.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time


def drawn(rng, *shape):
    return (rng.standard_normal(shape) / shape[0] ** 0.5).astype("float32")


def from_scratch(mx, rng, shapes, loss_of):
    """Returns a step of SGD on bare arrays. `loss_of` takes the weights."""
    weights = [mx.np.array(drawn(rng, *shape)) for shape in shapes]
    for weight in weights:
        weight.attach_grad()

    def step():
        with mx.autograd.record():
            loss = loss_of(*weights).mean()
        loss.backward()
        for weight in weights:
            weight[:] = weight - 0.1 * weight.grad
        return float(loss)

    return step


def mlp(mx, rng, batch=256, inputs=784, hidden=256):
    """Two layers in `mx.np`, with the softmax and the loss written out."""
    np = mx.np
    x = np.array(rng.uniform(size=(batch, inputs)).astype("float32"))
    y = np.array(rng.randint(0, 10, batch), dtype="int32")

    def loss_of(w1, b1, w2, b2):
        odds = np.exp(np.dot(np.maximum(np.dot(x.reshape(-1, inputs), w1) + b1, 0), w2) + b2)
        chances = odds / odds.sum(axis=1, keepdims=True)
        return -np.log(chances[list(range(batch)), y])

    return from_scratch(mx, rng, [(inputs, hidden), (hidden,), (hidden, 10), (10,)], loss_of)


def small_mlp(mx, rng):
    """The same, so small that only the cost of a call counts."""
    return mlp(mx, rng, batch=16, inputs=20, hidden=32)


def scratch_lstm(mx, rng, length=35, batch=32, letters=28, hidden=256):
    """A language model of letters in `mx.np`, with each gate written out."""
    np, npx = mx.np, mx.npx
    text = np.array(rng.randint(0, letters, (length + 1, batch)))

    def loss_of(out, out_bias, *gates):
        h, c, scores = np.zeros((batch, hidden)), np.zeros((batch, hidden)), []
        for x in npx.one_hot(text[:-1], letters):
            layers = zip(gates[::3], gates[1::3], gates[2::3], strict=True)
            i, f, o, new = (np.dot(x, w) + np.dot(h, u) + b for w, u, b in layers)
            c = npx.sigmoid(f) * c + npx.sigmoid(i) * np.tanh(new)
            h = npx.sigmoid(o) * np.tanh(c)
            scores.append(np.dot(h, out) + out_bias)
        return -npx.pick(npx.log_softmax(np.concatenate(scores)), text[1:].reshape(-1))

    gate = [(letters, hidden), (hidden, hidden), (hidden,)]
    return from_scratch(mx, rng, [(hidden, letters), (letters,), *gate * 4], loss_of)


def language_model(mx, rng, recurrent, run, words=2000, length=35, batch=20, width=200):
    """Returns a step of a Gluon model of words. `run` applies its `recurrent` block."""
    gluon, is_two = mx.gluon, hasattr(mx.gluon.Block, "share_parameters")
    mx.npx.set_np(is_two, is_two)  # Gluon 2 takes only mx.np arrays
    array = mx.np.array if is_two else mx.nd.array
    net = gluon.nn.Sequential()
    net.add(gluon.nn.Embedding(words, width), recurrent, gluon.nn.Dense(words, flatten=False))
    net.initialize()
    text = array(rng.randint(0, words, (length + 1, batch)))

    def scores():
        return net[2](run(net[0](text[:-1])))

    scores()  # which settles the shapes
    for weight in net.collect_params().values():
        weight.set_data(array(drawn(rng, *weight.shape)))
    criterion = gluon.loss.SoftmaxCrossEntropyLoss()
    trainer = gluon.Trainer(net.collect_params(), "sgd", {"learning_rate": 0.1})

    def step():
        with mx.autograd.record():
            loss = criterion(scores(), text[1:]).mean()
        loss.backward()
        gluon.utils.clip_global_norm([x.grad() for x in net.collect_params().values()], 0.25)
        trainer.step(1)
        return loss.asnumpy().item()

    return step


def lstm(mx, rng):
    """Two layers of `gluon.rnn.LSTM`."""
    layer = mx.gluon.rnn.LSTM(200, 2)
    return language_model(mx, rng, layer, layer)


def lstm_cell(mx, rng):
    """An `LSTMCell`, unrolled."""
    cell = mx.gluon.rnn.LSTMCell(200, input_size=200)
    return language_model(
        mx, rng, cell, lambda x: cell.unroll(len(x), x, layout="TNC", merge_outputs=True)[0]
    )


def shapes(mx, rng):
    """Self-attention and its gradient, on another length at every step."""
    np, npx = mx.np, mx.npx
    text = np.array(rng.standard_normal((1000, 256)).astype("float32"))
    lengths = iter(rng.permutation(600).tolist() * 1000)

    def loss_of(query, key, value):
        x = text[: 40 + next(lengths)]
        shares = npx.softmax(np.dot(np.dot(x, query), np.dot(x, key).T) / 16)
        return np.square(np.tanh(np.dot(shares, np.dot(x, value))) - x)

    return from_scratch(mx, rng, [(256, 256)] * 3, loss_of)


# How many steps of each are run.
STEPS = {mlp: 500, small_mlp: 1000, scratch_lstm: 50, lstm: 200, lstm_cell: 200, shapes: 150}
SCRIPTS = {script.__name__: script for script in STEPS}


def measure_here(library, name, threads, scale):
    os.environ.update(OMP_NUM_THREADS=threads, REFOLD_THREADS=threads, REFOLD_CACHE="")
    import numpy

    if library == "mxnet":
        import mxnet as mx
    else:
        from refold import mx
    mx.npx.set_np()
    clock = time.process_time if threads == "1" else time.perf_counter
    marks, losses, script = [clock()], [], SCRIPTS[name]
    step = script(mx, numpy.random.RandomState(0))
    for _ in range(max(4, round(STEPS[script] * float(scale)))):
        losses.append(step())
        mx.nd.waitall()
        marks.append(clock())
    late = statistics.median(numpy.diff(marks)[-len(losses) // 4 :])
    return {"all": marks[-1] - marks[0], "late": late, "loss": losses[3], "steps": len(losses)}


def compare(name, chosen):
    pythons = {"refold": sys.executable, "mxnet": chosen.mxnet}
    runs = {library: [] for library in pythons}
    for _ in range(chosen.rounds):
        for library, python in pythons.items():
            command = [python, __file__, "--here", library, name, chosen.threads, chosen.scale]
            done = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True)
            runs[library].append(json.loads(done.stdout.splitlines()[-1]))
    ours, peer = ({key: min(x[key] for x in each) for key in each[0]} for each in runs.values())
    print(
        f"{name}: all {ours['steps']} steps {ours['all']:.2f} s against {peer['all']:.2f} "
        f"({ours['all'] / peer['all']:.2f}x); late step {ours['late'] * 1e3:.2f} ms against "
        f"{peer['late'] * 1e3:.2f} ({ours['late'] / peer['late']:.2f}x); "
        f"the fourth loss differs by {abs(ours['loss'] / peer['loss'] - 1):.0e}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(SCRIPTS))
    parser.add_argument("--mxnet", help="a Python that has MXNet")
    parser.add_argument("--threads", default=str(len(os.sched_getaffinity(0))))
    parser.add_argument("--rounds", type=int, default=1)
    parser.add_argument("--scale", default="1", help="multiplies the number of steps")
    parser.add_argument("--here", nargs=4, help=argparse.SUPPRESS)
    chosen = parser.parse_args()
    if chosen.here:
        print(json.dumps(measure_here(*chosen.here)))
    elif not chosen.mxnet or not set(chosen.names) <= set(SCRIPTS):
        parser.error(f"give --mxnet, and any of {', '.join(SCRIPTS)}")
    else:
        for name in chosen.names:
            compare(name, chosen)


if __name__ == "__main__":
    main()
