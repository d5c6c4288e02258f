"""A budget holds for the memory that the process really takes, and not only in its plan.

Each test runs this file as a script, since a process's peak never falls. Each model would take
over four times its budget under `auto`, so a budget that is ignored cannot pass.
"""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from refold.torch import prepare, train_step

STATUS = Path("/proc/self/status")
pytestmark = pytest.mark.skipif(not STATUS.exists(), reason="reads the peak from /proc")

MIB = 2**20
BEYOND_THE_PLAN = 100 * MIB  # for the graph, planning and machine code, which take up to 50
TRAINING_BUDGET = 160 * MIB
PAGING_BUDGET = 32 * MIB


class Deep(nn.Module):
    """Each activation of `batch()` takes 16 MiB. BatchNorm rules out streaming the whole step."""

    def __init__(self):
        super().__init__()
        blocks = [(nn.Linear(256, 256, bias=False), nn.BatchNorm1d(256)) for _ in range(20)]
        self.layers = nn.Sequential(*[nn.Sequential(*block, nn.Tanh()) for block in blocks])

    def forward(self, x):
        return self.layers(x).square().mean()

    @staticmethod
    def batch():
        return torch.randn(16384, 256)


class Adapted(nn.Module):
    """A small layer that learns, before 384 MiB of frozen weights."""

    def __init__(self):
        super().__init__()
        self.adapter = nn.Linear(8, 2048)
        self.frozen = nn.Sequential(*[nn.Linear(2048, 2048, bias=False) for _ in range(24)])
        self.frozen.requires_grad_(False)

    def forward(self, x):
        return self.frozen(self.adapter(x)).square().mean()


def train_prepared():
    model, batch = prepare(Deep(), TRAINING_BUDGET), Deep.batch()
    for _ in range(2):
        model.zero_grad()
        model(batch).backward()
    assert model.layers[0][0].weight.grad.any()


def train_by_steps():
    model, batch = Deep(), Deep.batch()
    step = train_step(model, torch.optim.AdamW(model.parameters()), TRAINING_BUDGET)
    first, second = step(batch), step(batch)
    assert second < first


def train_paged(weights):
    with torch.device("meta"):
        model = Adapted()
    model.load_state_dict(torch.load(weights, mmap=True), assign=True)
    prepare(model, PAGING_BUDGET)
    for _ in range(2):
        model.zero_grad()
        model(torch.randn(16, 8)).backward()
    assert model.adapter.weight.grad.any()


def status_bytes(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+) kB", STATUS.read_text())[1])


def print_growth(train, *arguments):
    """Prints how far `train` raises the resident memory, with the pages of mapped files."""
    tiny = nn.Linear(1, 1)
    step = train_step(tiny, torch.optim.AdamW(tiny.parameters()), loss=lambda f, x: f(x).sum())
    step(torch.ones(1))  # loads the libraries that are imported on first use
    before = status_bytes("VmRSS")
    train(*arguments)
    print(status_bytes("VmHWM") - before)


def growth_in_a_fresh_process(train, *arguments):
    command = [sys.executable, __file__, train.__name__, *arguments]
    return int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def test_a_prepared_model_keeps_to_its_budget():
    assert growth_in_a_fresh_process(train_prepared) < TRAINING_BUDGET + BEYOND_THE_PLAN


@pytest.mark.slow
def test_a_training_step_keeps_to_its_budget():
    assert growth_in_a_fresh_process(train_by_steps) < TRAINING_BUDGET + BEYOND_THE_PLAN


def test_paged_weights_never_become_resident(tmp_path):
    weights = tmp_path / "weights.pt"
    torch.save(Adapted().state_dict(), weights)
    try:
        assert growth_in_a_fresh_process(train_paged, weights) < PAGING_BUDGET + BEYOND_THE_PLAN
    finally:
        weights.unlink()  # pytest would keep it for three runs


if __name__ == "__main__":
    print_growth(globals()[sys.argv[1]], *sys.argv[2:])
