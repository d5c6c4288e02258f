import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers

ROOT = Path(__file__).parents[2]


def test_finetuning_gives_the_losses_of_eager_pytorch(tmp_path, monkeypatch, capsys):
    letters = {letter: number for number, letter in enumerate("abcdefghijklmnopqrstuvwxyzĠ")}
    transformers.GPT2Tokenizer(letters, []).save_pretrained(tmp_path)
    config = transformers.GPT2Config(vocab_size=32, n_positions=64, n_embd=32, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    settings = "--length 64 --steps 4 --learning-rate 0.01 --memory 900KiB --device cpu --compare"
    arguments = [str(ROOT / "LICENSE"), "--model", str(tmp_path), *settings.split()]
    monkeypatch.setattr(sys, "argv", ["finetune_gpt2.py", *arguments])
    runpy.run_path(str(ROOT / "examples" / "finetune_gpt2.py"), run_name="__main__")

    shown = capsys.readouterr().out
    assert re.search(r"recomputed +\d+ nodes", shown)
    ours, eager = ([*map(float, re.findall(rf"{x} ([\d.]+)", shown))] for x in ("refold", "eager"))
    assert ours == pytest.approx(eager, rel=1e-4)
    assert ours[3] < ours[0]
