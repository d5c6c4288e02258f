"""The five workloads as PyTorch modules, for the tests and the benchmark.

Each takes the tensors that its `batch` makes, and returns the loss. With `checkpoints` set, each
block goes through torch.utils.checkpoint.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint


class Network(nn.Module):
    checkpoints = False

    def block(self, function, *args):
        if self.checkpoints:
            return checkpoint(function, *args, use_reentrant=False)
        return function(*args)


def convolution(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, padding=size // 2, bias=False)


def normalised(inputs, outputs, size, stride=1):
    return nn.Sequential(convolution(inputs, outputs, size, stride), nn.BatchNorm2d(outputs))


class Classifier(Network):
    def __init__(self, samples, size, width):
        super().__init__()
        self.shape = samples, 3, size, size
        self.stem = nn.Sequential(normalised(3, width, 7, 2), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))

    def batch(self):
        return torch.randn(self.shape), torch.randint(1000, self.shape[:1])

    def forward(self, images, labels):
        features = self.features(self.block(self.stem, images))
        return functional.cross_entropy(self.head(features.mean((2, 3))), labels)


class Bottleneck(nn.Module):
    def __init__(self, inputs, width, stride):
        super().__init__()
        self.narrow = normalised(inputs, width, 1, stride)
        self.mix = normalised(width, width, 3)
        self.widen = normalised(width, 4 * width, 1)
        same = (inputs, stride) == (4 * width, 1)
        self.shortcut = nn.Identity() if same else normalised(inputs, 4 * width, 1, stride)

    def forward(self, x):
        y = self.widen(self.mix(self.narrow(x).relu_()).relu_())
        y += self.shortcut(x)
        return y.relu_()


class ResNet(Classifier):
    def __init__(self, samples=16, size=224, width=64, stages=(3, 4, 6, 3)):
        super().__init__(samples, size, width)
        self.units, channels = nn.ModuleList(), width
        for stage, count in enumerate(stages):
            for number in range(count):
                stride = 2 if stage and not number else 1
                self.units.append(Bottleneck(channels, width << stage, stride))
                channels = 4 * width << stage
        self.head = nn.Linear(channels, 1000)

    def features(self, x):
        for unit in self.units:
            x = self.block(unit, x)
        return x


def preactivated(inputs, outputs, size):
    return [nn.BatchNorm2d(inputs), nn.ReLU(True), convolution(inputs, outputs, size)]


class Joining(nn.Sequential):
    """Concatenates inside the block, as memory-efficient DenseNets do."""

    def forward(self, *features):
        return super().forward(torch.cat(features, 1))


class DenseNet(Classifier):
    def __init__(self, samples=8, size=224, growth=32, stages=(6, 12, 24, 16)):
        channels = 2 * growth
        super().__init__(samples, size, channels)
        self.stages, self.transitions = nn.ModuleList(), nn.ModuleList()
        for stage, count in enumerate(stages, 1):
            self.stages.append(layers := nn.ModuleList())
            for _ in range(count):
                wide = preactivated(channels, 4 * growth, 1)
                layers.append(Joining(*wide, *preactivated(4 * growth, growth, 3)))
                channels += growth
            if stage < len(stages):
                halving = preactivated(channels, channels // 2, 1)
                self.transitions.append(Joining(*halving, nn.AvgPool2d(2)))
                channels //= 2
        self.last = Joining(nn.BatchNorm2d(channels), nn.ReLU(True))
        self.head = nn.Linear(channels, 1000)

    def features(self, x):
        features = [x]
        for stage, layers in enumerate(self.stages):
            for layer in layers:
                features.append(self.block(layer, *features))
            if stage < len(self.transitions):
                features = [self.block(self.transitions[stage], *features)]
        return self.last(*features)


class Halves(nn.Module):
    def __init__(self, inputs):
        super().__init__()
        self.left, self.right = (nn.Conv2d(inputs, 3, 3, bias=False) for _ in range(2))
        for half in self.left, self.right:
            nn.init.kaiming_uniform_(half.weight)

    def forward(self, x):
        left, right = x.chunk(2, 1)
        return torch.cat([self.left(left).relu_(), self.right(right).relu_()], 1)


class ConcatSplit(Network):
    def __init__(self, samples=32, size=256, layers=10):
        super().__init__()
        self.shape = samples, 2, size, size
        self.layers = nn.ModuleList(Halves(3 if layer else 1) for layer in range(layers))

    def batch(self):
        return (torch.randn(self.shape),)

    def forward(self, x):
        for layer in self.layers:
            x = self.block(layer, x)
        return x.square().sum()


class LstmAttention(Network):
    def __init__(self, samples=64, source=50, steps=50, width=512, words=2000):
        super().__init__()
        self.shapes = (samples, source, width), (steps, samples)
        self.embed, self.out = nn.Embedding(words, width), nn.Linear(width, words)
        self.cell = nn.Linear(3 * width, 4 * width)
        self.key, self.query = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.score = nn.Linear(width, 1, bias=False)
        self.mix = nn.Linear(2 * width, width, bias=False)

    def batch(self):
        tokens, labels = torch.randint(self.embed.num_embeddings, (2, *self.shapes[1]))
        return torch.randn(self.shapes[0]), tokens.clone(), labels.clone()

    def step(self, x, fed, hidden, cell, keys, source):
        enter, stay, new, leave = self.cell(torch.cat([x, fed, hidden], 1)).chunk(4, 1)
        cell = stay.sigmoid() * cell + enter.sigmoid() * new.tanh()
        hidden = leave.sigmoid() * cell.tanh()
        scores = self.score((keys + self.query(hidden)[:, None]).tanh()).reshape(len(x), 1, -1)
        context = torch.bmm(scores.softmax(-1), source).squeeze(1)
        return self.mix(torch.cat([hidden, context], 1)).tanh(), hidden, cell

    def forward(self, source, tokens, labels):
        keys, outputs = self.key(source), []
        state = (torch.zeros_like(source[:, 0]),) * 3
        for x in self.embed(tokens).unbind(0):
            state = self.block(self.step, x, *state, keys, source)
            outputs.append(state[0])
        return functional.cross_entropy(self.out(torch.cat(outputs)), labels.flatten())


class Attention(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.first, self.second = nn.LayerNorm(width), nn.LayerNorm(width)
        self.parts = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.merge = nn.Linear(width, width)
        self.widen, self.narrow = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        y = self.first(x)
        q, k, v = (part(y).unflatten(2, (self.heads, -1)).transpose(1, 2) for part in self.parts)
        y = ((q * q.shape[-1] ** -0.5) @ k.transpose(2, 3)).softmax(-1) @ v
        x = x + self.merge(y.transpose(1, 2).flatten(2))
        return x + self.narrow(self.widen(self.second(x)).relu())


class Transformer(Network):
    def __init__(self, samples=8, length=512, width=384, heads=6, layers=6, words=8000):
        super().__init__()
        self.shape = samples, length
        self.embed = nn.Embedding(words, width)
        self.positions = nn.Parameter(torch.randn(length, width))
        self.layers = nn.ModuleList(Attention(width, heads) for _ in range(layers))
        self.out = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, words))

    def batch(self):
        return tuple(torch.randint(self.embed.num_embeddings, self.shape) for _ in range(2))

    def forward(self, tokens, labels):
        x = self.embed(tokens) + self.positions
        for layer in self.layers:
            x = self.block(layer, x)
        return functional.cross_entropy(self.out(x).flatten(0, 1), labels.flatten())


NETWORKS = {
    "resnet50": ResNet,
    "concat_split": ConcatSplit,
    "lstm_attention": LstmAttention,
    "transformer": Transformer,
    "densenet121": DenseNet,
}
