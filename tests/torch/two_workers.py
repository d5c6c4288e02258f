"""Run by torchrun. Writes how far each way of training ends from one process with both batches."""

import json
import sys
from pathlib import Path

import torch
from torch import distributed, nn, optim

import refold.torch


def net(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(*[x for _ in range(10) for x in (nn.Linear(512, 512), nn.Tanh())])


def loss(model, x):
    return model(x).square().sum(1).mean()


def in_a_loop(model, optimizer):
    def step(x):
        loss(model, x).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        optimizer.zero_grad()

    return step


def in_one_step(memory):
    return lambda *given: refold.torch.train_step(*given, memory, loss=loss, max_grad_norm=1)


def in_ddp(model, optimizer):
    return in_a_loop(nn.parallel.DistributedDataParallel(refold.torch.prepare(model)), optimizer)


class Unknown(optim.SGD):
    pass


def trained(model, way, batches, kind=optim.SGD):
    step = way(model, kind(model.parameters(), 0.5))
    for batch in batches:
        step(batch)
    return nn.utils.parameters_to_vector(model.parameters())


distributed.init_process_group("gloo")
rank, both = distributed.get_rank(), torch.randn(3, 8, 512, generator=torch.manual_seed(1))
expected, own = trained(net(), in_a_loop, both), both[:, 4 * rank : 4 * rank + 4]
found = {
    "step": trained(net(rank), in_one_step("auto"), own),
    "one short of memory": trained(net(rank), in_one_step(["auto", "17MiB"][rank]), own),
    "another optimizer": trained(net(rank), in_one_step("auto"), own, Unknown),
    "ddp": trained(net(rank), in_ddp, own),
}
errors = {name: (weights - expected).abs().max().item() for name, weights in found.items()}
Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(errors))
distributed.destroy_process_group()
