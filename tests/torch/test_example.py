import re
import runpy
import sys
from pathlib import Path

import pytest
import transformers
from safetensors.torch import load_file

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


@pytest.mark.slow
def test_lora_under_trainer_learns_and_saves_its_adapter(tmp_path, monkeypatch, capsys):
    letters = {letter: number for number, letter in enumerate("abcdefghijklmnopqrstuvwxyzĠ")}
    tokenizer = transformers.GPT2Tokenizer(letters, [], pad_token="<|endoftext|>")
    tokenizer.chat_template = "{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    sizes = {"vocab_size": 32, "hidden_size": 32, "intermediate_size": 32}
    config = transformers.LlamaConfig(num_hidden_layers=1, num_attention_heads=2, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    arguments = ["--model", str(tmp_path), "--steps", "10", "--save", str(tmp_path / "tuned")]
    monkeypatch.setattr(sys, "argv", ["finetune_lora.py", *arguments])
    runpy.run_path(str(ROOT / "examples" / "finetune_lora.py"), run_name="__main__")

    first, last = map(float, re.findall(r"'loss': '?([\d.]+)", capsys.readouterr().out))
    assert last < first
    saved = load_file(tmp_path / "tuned" / "adapter_model.safetensors")
    assert saved["base_model.model.model.layers.0.mlp.up_proj.lora_B.weight"].any()
