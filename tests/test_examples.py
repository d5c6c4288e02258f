import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from mx.networks import convnet, started, values

from refold import mx

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_finetune_learns_new_classes_within_a_budget(tmp_path):
    pictures = np.random.default_rng(0).integers(0, 100, (16, 16, 16, 3))
    labels = np.arange(16) % 2
    pictures[labels == 1, :, :, 1] += 150
    records = mx.recordio.MXRecordIO(tmp_path / "train.rec", "w")
    for number, (picture, label) in enumerate(zip(pictures, labels, strict=True)):
        records.write(mx.recordio.pack_img((0, label, number, 0), picture))
    records.close()
    pretrained = started(convnet(3, 8, classes=5), mx.io.NDArrayIter(np.zeros((1, 3, 16, 16))))
    pretrained.save_checkpoint(tmp_path / "old", 0)

    def finetune(memory):
        settings = "--classes 2 --cut pool_output --train-from conv1 --size 16 --batch-size 8"
        command = f"old 0 train.rec {settings} --epochs 10 --learning-rate 0.1 --memory {memory}"
        arguments = [sys.executable, EXAMPLES / "finetune.py", *command.split()]
        return subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True)

    refused = finetune("1kB")
    assert refused.returncode == 1
    smallest = int(re.match(r"error: .*budget found is (\d+) bytes", refused.stderr)[1])
    budget = 1.25 * smallest
    tuned = finetune(budget)
    assert tuned.returncode == 0, tuned.stderr
    assert "Epoch[9] Train-accuracy=1.0" in tuned.stderr
    assert float(re.search(r"peak +([\d.]+) KiB", tuned.stdout)[1]) <= budget / 1024

    before, after = values(pretrained), values(mx.mod.Module.load(tmp_path / "tuned", 10))
    assert after["new_head_weight"].shape == (2, 8)
    assert "fc_weight" not in after
    for name, frozen in {"conv0_weight": True, "bn0_gamma": True, "conv1_weight": False}.items():
        assert np.array_equal(before[name], after[name]) == frozen
