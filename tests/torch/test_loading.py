"""`load_pretrained`, beside transformers' own loader."""

import copy
import io
import json
import os
import sys

import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from gguf_models import write_gguf
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch_memory import gradient_error

import refold
from refold.passes import paging
from refold.support import mappings
from refold.support.placeholders import File, Piece, Pieces, placeholder
from refold.torch import last_plan, load_pretrained, plan, prepare
from refold.torch.loading import gguf_files, piecewise
from refold.torch.loading.weights import StoredWeight

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs preadv")

AUTO, KINDS = hf.AutoModelForCausalLM, gguf.GGMLQuantizationType
TOKENS = torch.tensor([[5, 9, 200, 3, 9]])
SIZES = {"vocab_size": 256, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 64}


def from_gguf(path):
    return load_pretrained(AUTO, path.parent, gguf_file=path.name)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    """A folder of shards, in which each expert's matrices lie apart."""
    torch.manual_seed(0)
    config = hf.MixtralConfig(**SIZES, num_local_experts=8, num_experts_per_tok=1)
    folder = tmp_path_factory.mktemp("mixture")
    hf.MixtralForCausalLM(config).bfloat16().save_pretrained(folder, max_shard_size="500KB")
    return folder


def assert_same_weights(ours, theirs):
    assert ours.state_dict().keys() == theirs.state_dict().keys()
    for name, weight in theirs.state_dict().items():
        assert torch.equal(ours.state_dict()[name], weight), name


def assert_same_step(ours, theirs):
    for model in (ours, theirs):
        model.requires_grad_(False).model.layers[0].input_layernorm.requires_grad_()
        model(TOKENS, labels=TOKENS).loss.backward()
    norms = [model.model.layers[0].input_layernorm for model in (ours, theirs)]
    assert gradient_error(*norms) < 1e-4


def test_a_split_gguf_file_trains_and_generates(tmp_path, monkeypatch):
    monkeypatch.setattr(piecewise, "PANEL", 64 * 64)
    theirs = AUTO.from_pretrained(tmp_path, gguf_file=write_gguf(tmp_path / "whole.gguf").name)
    write_gguf(tmp_path / "split.gguf", split_max_tensors=5)
    ours = from_gguf(tmp_path / "split-00001-of-00003.gguf")
    assert_same_weights(ours, theirs)
    assert_same_step(prepare(ours), theirs)
    assert last_plan(ours).paged_bytes > 60_000
    assert not last_plan(ours).fallbacks
    with torch.inference_mode():
        assert torch.equal(*[x.generate(TOKENS, max_new_tokens=2) for x in (ours, theirs)])


def test_a_vocabulary_is_counted_but_not_read(tmp_path, monkeypatch):
    def add_words(file, size):
        file.add_token_list([f"w{n}" for n in range(size)]), file.add_token_types([1] * size)

    monkeypatch.setattr(gguf.GGUFWriter, "add_vocab_size", add_words)
    monkeypatch.setattr(gguf_files, "LONGEST_LIST", 100)
    theirs = AUTO.from_pretrained(tmp_path, gguf_file=write_gguf(tmp_path / "a.gguf").name)
    ours = from_gguf(tmp_path / "a.gguf")
    assert ours.config.to_dict().items() <= theirs.config.to_dict().items()
    assert_same_weights(ours, theirs)
    assert len(gguf_files._Reader(tmp_path / "a.gguf").fields["tokenizer.ggml.tokens"].parts) < 9


def test_threads_share_a_read_and_any_of_them_may_fail(tmp_path, monkeypatch):
    monkeypatch.setattr(mappings, "LEAST_SHARED", 100)
    (content := np.random.default_rng(0).integers(256, size=1001, dtype="u1")).tofile(
        path := tmp_path / "bytes"
    )
    source, into = placeholder(Pieces([Piece(File(path), 0, 1001)])), np.zeros(1001, "u1")
    mappings.read_all([(source, into)], [(source.ctypes.data, 2000)], threads=3)
    assert np.array_equal(into, content)
    os.truncate(path, 0)
    with pytest.raises(refold.Error, match="cut short"):
        mappings.read_all([(source, into)], [], threads=3)


def test_a_size_leaves_room_for_the_optimizer_if_it_can(mixture):
    model = load_pretrained(AUTO, mixture)
    weight = model.model.layers[0].self_attn.k_proj.weight.requires_grad_()
    tokens = torch.arange(256).view(1, -1)

    def peak(memory):
        return plan(prepare(model, memory=memory), tokens, labels=tokens).peak_bytes

    with pytest.raises(refold.BudgetError) as refusal:
        peak(1)
    assert peak(refusal.value.smallest_bytes) == refusal.value.smallest_bytes
    most = peak("1GiB")
    assert peak(most + weight.nbytes) <= most - weight.nbytes


def test_only_the_chosen_experts_are_read_and_once_in_a_pass(mixture, monkeypatch):
    monkeypatch.setattr(paging, "GROUPS_BYTES", 2**18)
    ours, theirs = load_pretrained(AUTO, mixture), AUTO.from_pretrained(mixture, dtype=torch.float)
    assert_same_weights(ours, theirs)
    with torch.no_grad():
        output = theirs(TOKENS, output_router_logits=True)
        torch.testing.assert_close(ours(TOKENS).logits, output.logits)
    chosen = output.router_logits[0].argmax(1).unique().tolist()

    reads, read = [], File.read
    monkeypatch.setattr(File, "read", lambda *args: reads.append(args[:2]) or read(*args))
    assert_same_step(prepare(ours, memory="keep"), theirs)
    pieces = ours.model.layers[0].mlp.experts.down_proj.place.parts[0].pieces.pieces
    assert [reads.count(x[:2]) for x in pieces] == [2 * (n in chosen) for n in range(8)]


def test_fp8_with_a_scale_for_each_block(tmp_path):
    theirs = hf.MixtralForCausalLM(hf.MixtralConfig(**SIZES, num_local_experts=2))
    theirs.save_pretrained(tmp_path)
    plain, quantised = load_file(tmp_path / "model.safetensors"), {}
    for name in [name for name in plain if "_proj" in name or ".experts." in name]:
        codes = (plain[name] * 100).to(torch.float8_e4m3fn)
        scales = torch.rand(codes.shape[0] // 32, codes.shape[1] // 64) / 50
        quantised |= {name: codes, f"{name}_scale_inv": scales}
        plain[name] = codes.float() * torch.kron(scales, torch.ones(32, 64))
    theirs = type(theirs).from_pretrained(None, config=theirs.config, state_dict=dict(plain))
    settings = json.loads((tmp_path / "config.json").read_text())
    settings["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [32, 64]}
    (folder := tmp_path / "fp8").mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    save_file(plain | quantised, folder / "model.safetensors")
    ours = load_pretrained(AUTO, folder)
    assert_same_weights(ours, theirs)
    with torch.no_grad():
        torch.testing.assert_close(ours(TOKENS).logits, theirs(TOKENS).logits)
    assert_same_step(prepare(ours), theirs)


def test_a_stored_weight_is_copied_cast_saved_and_unfrozen(mixture):
    model = load_pretrained(AUTO, mixture)
    values = model.lm_head.weight.clone()
    head = copy.deepcopy(model.lm_head).bfloat16()
    assert isinstance(head.weight, StoredWeight)
    assert torch.equal(head.weight.T[3:5], values.bfloat16().T[3:5])
    torch.save(head.state_dict(), file := io.BytesIO())
    assert torch.equal(torch.load(io.BytesIO(file.getvalue()))["weight"], values.bfloat16())
    with pytest.raises(refold.Error, match="Save only what has been trained"):
        model.lm_head.weight.untyped_storage()
    torch.nn.utils.parametrize.register_parametrization(head, "weight", torch.nn.Tanh())
    assert torch.equal(head.weight, values.bfloat16().tanh())
    weight = model.lm_head.weight.requires_grad_()
    assert type(weight) is torch.nn.Parameter
    model(TOKENS, labels=TOKENS).loss.backward()
    assert torch.equal(weight, values)
    assert weight.grad.any()


def test_a_stored_weight_is_never_written_or_trained(tmp_path):
    weight = from_gguf(write_gguf(tmp_path / "a.gguf")).lm_head.weight
    with pytest.raises(refold.Error, match=r"output.weight \(Q8_0, in .*a.gguf\) is quantised"):
        weight.requires_grad = True
    with pytest.raises(refold.Error, match=r"would write to output\.weight"):
        weight.data.T[0] = 0


def test_a_file_that_changes_or_is_cut_short(tmp_path):
    model = from_gguf(path := write_gguf(tmp_path / "a.gguf"))
    os.utime(path, ns=(0, 0))
    with pytest.raises(refold.Error, match=r"a\.gguf, which holds .* has changed"):
        model(TOKENS)
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(refold.Error, match=r"a\.gguf is cut short"):
        from_gguf(path)
    hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES)).save_pretrained(tmp_path)
    os.truncate(tmp_path / "model.safetensors", 100_000)
    with pytest.raises(refold.Error, match=r"model\.safetensors is cut short"):
        load_pretrained(AUTO, tmp_path)


def test_what_cannot_be_loaded_is_named(tmp_path):
    with pytest.raises(refold.Error, match=r"attn_q\.weight, in .* has the type IQ4_NL"):
        from_gguf(write_gguf(tmp_path / "a.gguf", kind=KINDS.IQ4_NL))
    with pytest.raises(refold.Error, match="whose architecture is alpaca"):
        from_gguf(write_gguf(tmp_path / "b.gguf", "alpaca"))
    with pytest.raises(refold.Error, match="is big-endian"):
        from_gguf(write_gguf(tmp_path / "b.gguf", endianess=gguf.GGUFEndian.BIG))
    with pytest.raises(refold.Error, match=r"has no file c\.gguf"):
        from_gguf(tmp_path / "c.gguf")
    for mistake in tmp_path, tmp_path / "a.gguf":
        with pytest.raises(refold.Error, match=r"gguf_file='a\.gguf'"):
            load_pretrained(AUTO, mistake)
    with pytest.raises(refold.Error, match="there is no folder"):
        load_pretrained(AUTO, tmp_path / "absent")


def test_an_adapter_on_the_head_is_saved(mixture, tmp_path):
    model = load_pretrained(AUTO, mixture, torch_dtype=torch.bfloat16)
    head = model.lm_head.weight
    with pytest.warns(UserWarning, match="save_embedding_layers"):
        get_peft_model(model, LoraConfig(target_modules=["lm_head"])).save_pretrained(tmp_path)
    saved = load_file(tmp_path / "adapter_model.safetensors")
    assert torch.equal(saved["base_model.model.lm_head.base_layer.weight"], head)
    assert isinstance(head, StoredWeight)
    assert head.dtype == torch.bfloat16


class Integers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        codes = torch.randint(-127, 128, (1024, 512), dtype=torch.int8)
        self.codes = torch.nn.Parameter(codes, requires_grad=False)
        self.scales, self.x = (torch.nn.Parameter(torch.rand(n)) for n in ((1024, 1), (4, 512)))

    def forward(self):
        y = self.x @ self.codes.float().mul_(self.scales.detach()).T
        return (y * (self.x @ self.codes.T.float())).mean()


def test_int8_weights_that_the_model_decodes_are_not_stored():
    eager = Integers()
    model = prepare(copy.deepcopy(eager), memory="keep")
    for each in (model, eager):
        each().backward()
    torch.testing.assert_close(model.x.grad, eager.x.grad, rtol=1e-3, atol=1e-3)
    assert last_plan(model).peak_bytes < 4 * eager.codes.numel()
