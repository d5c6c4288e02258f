"""Models that bitsandbytes and torchao have quantised, and the formats against their decoders."""

import bitsandbytes.functional as bnb
import pytest
import torch
import transformers as hf
from peft import LoraConfig, get_peft_model
from torchao.quantization import Int8WeightOnlyConfig

from refold.torch import last_plan, prepare
from refold.torch.decoding import decode

TOKENS = torch.arange(8)[None]
WIDTH, INNER = 512, 4096
CONFIGS = {
    "nf4": hf.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    ),
    "fp4": hf.BitsAndBytesConfig(load_in_4bit=True),
    "int8": hf.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": hf.TorchAoConfig(Int8WeightOnlyConfig()),
}

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("format", ["nf4", "fp4"])
def test_four_bits(format):
    codes, state = bnb.quantize_4bit(torch.randn(16, 256), quant_type=format)
    ours = decode([codes.view(16, -1), state.absmax.view(16, -1)], format)
    torch.testing.assert_close(ours, bnb.dequantize_4bit(codes, state), rtol=1e-6, atol=0)


def test_eight_bits():
    codes, largest, _ = bnb.int8_vectorwise_quant(torch.randn(16, 256).half())
    ours = decode([codes, largest[:, None] / 127], "int8")
    torch.testing.assert_close(ours, bnb.int8_vectorwise_dequant(codes, largest))


@pytest.mark.parametrize("name", CONFIGS)
def test_no_weight_is_expanded(name, tmp_path):
    sizes = {"hidden_size": WIDTH, "intermediate_size": INNER, "num_attention_heads": 4}
    config = hf.LlamaConfig(vocab_size=16, num_hidden_layers=1, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained(tmp_path)

    def gradients(prepare):
        model = hf.AutoModelForCausalLM.from_pretrained(
            tmp_path, quantization_config=CONFIGS[name], device_map="cpu"
        )
        torch.manual_seed(0)
        lora = LoraConfig(target_modules=["q_proj", "down_proj"], init_lora_weights=False)
        model = prepare(get_peft_model(model, lora).train())
        model(TOKENS, labels=TOKENS).loss.backward()
        return model, [x.grad for x in model.parameters() if x.requires_grad]

    model, ours = gradients(lambda model: prepare(model, memory="keep"))
    torch.testing.assert_close(ours, gradients(lambda model: model)[1], rtol=1e-3, atol=1e-4)
    weights = 3 * WIDTH * INNER + 4 * WIDTH**2
    stored = weights * (0.5 if name.endswith("4") else 1)
    assert not last_plan(model).fallbacks
    assert last_plan(model).peak_bytes < stored + 4 * WIDTH * INNER
