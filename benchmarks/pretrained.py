"""Published models with their real weights, on Refold's kernels beside eager PyTorch.

    python benchmarks/pretrained.py [--half] [NAME ...]

Each must give eager's loss and gradients with no fallback, under `auto` and with half the memory
that `auto` takes for activations. Dropout is off, since the two draw different numbers.

In a ReLU network, rounding alone flips a few units, which moves the gradient by about 1e-3. Past
the tolerance, Refold must therefore be about as near to a run in float64 as eager PyTorch is.

With --half, both run under bfloat16 autocast, and Refold's gradient must be no further from that of
float64 than eager's is.
"""

import argparse
import copy
import re
import sys

import torch
import transformers as hf
from huggingface_hub import hf_hub_download
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import refold.torch

TOLERANCE = 1e-3
REVISIONS = {  # commit hashes, so that what is downloaded cannot change
    "distilbert/distilgpt2": "2290a62682d06624634c1f46a6ad5be0f47f38aa",
    "HuggingFaceTB/SmolLM2-135M-Instruct": "12fd25f77366fa6b3b4b768ec3050bf629380bac",
    "google-bert/bert-base-uncased": "86b5e0934494bd15c9632b12f734a8a67f723594",
    "google-t5/t5-small": "df1b051c49625cf57a3d0d8d3863ed4d13564fe4",
    "google/vit-base-patch16-224": "3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
    "openai/whisper-tiny": "169d4a4341b33bc18d8881c4b69c2e104e1cc0af",
    "timm/resnet18.a1_in1k": "491b427b45c94c7fb0e78b5474cc919aff584bbf",
}


def text(rows=4, length=128):
    mask = torch.arange(length) < torch.linspace(length // 2, length, rows)[:, None]
    tokens = torch.randint(1000, 20000, (rows, length))
    return {"input_ids": tokens, "attention_mask": mask.long(), "labels": tokens.where(mask, -100)}


def loaded(kind, name):
    """In evaluation mode, which turns dropout off."""
    return kind.from_pretrained(name, revision=REVISIONS[name], dtype=torch.float32)


def decoder(name):
    return loaded(hf.AutoModelForCausalLM, name), text()


def adapted(name):
    model, batch = decoder(name)
    settings = LoraConfig(r=8, target_modules="all-linear", init_lora_weights=False)
    model = get_peft_model(model, settings).eval()
    for key, weight in model.named_parameters():
        weight.data *= 0.05 if "lora_B" in key else 1  # as after some training
    return model, batch


def speech(name):
    batch = {"input_features": torch.randn(2, 80, 3000), "labels": text(2, 32)["labels"]}
    return loaded(hf.WhisperForConditionalGeneration, name), batch


def pictures(rows):
    return {"pixel_values": torch.randn(rows, 3, 224, 224), "labels": torch.randint(1000, (rows,))}


def resnet18(name):
    """timm's weights in transformers' class, since timm needs torchvision, whose wheels do not
    load beside every build of PyTorch."""
    sizes = {"depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    model = hf.ResNetForImageClassification(hf.ResNetConfig(layer_type="basic", **sizes))
    weights = load_file(hf_hub_download(name, "model.safetensors", revision=REVISIONS[name]))
    for theirs, ours in {
        r"^conv1": "resnet.embedder.embedder.convolution",
        r"^bn1": "resnet.embedder.embedder.normalization",
        r"^layer(\d)": lambda found: f"resnet.encoder.stages.{int(found[1]) - 1}.layers",
        r"conv(\d)": lambda found: f"layer.{int(found[1]) - 1}.convolution",
        r"bn(\d)": lambda found: f"layer.{int(found[1]) - 1}.normalization",
        r"downsample.0": "shortcut.convolution",
        r"downsample.1": "shortcut.normalization",
        r"^fc": "classifier.1",
    }.items():
        weights = {re.sub(theirs, ours, key): x for key, x in weights.items()}
    model.load_state_dict(weights)
    return model.train(), pictures(8)  # it has no dropout, and its BatchNorm trains


MODELS = {
    "distilbert/distilgpt2": decoder,
    "HuggingFaceTB/SmolLM2-135M-Instruct": adapted,
    "google-bert/bert-base-uncased": lambda name: (loaded(hf.AutoModelForMaskedLM, name), text()),
    "google-t5/t5-small": lambda name: (loaded(hf.AutoModelForSeq2SeqLM, name), text()),
    "google/vit-base-patch16-224": lambda name: (
        loaded(hf.AutoModelForImageClassification, name),
        pictures(4),
    ),
    "openai/whisper-tiny": speech,
    "timm/resnet18.a1_in1k": resnet18,
}


def loss_and_gradients(model, batch, casts=False):
    model.zero_grad()
    with torch.autocast("cpu", torch.bfloat16, enabled=casts):
        loss = model(**batch).loss
    loss.backward()
    gradients = [p.grad.flatten() for p in model.parameters() if p.grad is not None]
    model.zero_grad()
    return loss.detach(), torch.cat(gradients).double()


def distance(actual, expected):
    return float((actual - expected).norm() / expected.norm())


def in_float64(eager, batch):
    wide = {name: x.double() if x.is_floating_point() else x for name, x in batch.items()}
    return loss_and_gradients(copy.deepcopy(eager).double(), wide)[1]


def compare_under_autocast(name):
    torch.manual_seed(0)
    eager, batch = MODELS[name](name)
    exact, models = in_float64(eager, batch), (refold.torch.prepare(copy.deepcopy(eager)), eager)
    ours, theirs = (distance(loss_and_gradients(x, batch, casts=True)[1], exact) for x in models)
    verdict = "ok  " if ours <= theirs else "FAIL"
    print(f"{verdict} {name}: {ours:.2%} from float64, and eager {theirs:.2%}", flush=True)
    yield ours <= theirs


def compare(name):
    torch.manual_seed(0)
    eager, batch = MODELS[name](name)
    model, expected, memory = copy.deepcopy(eager), loss_and_gradients(eager, batch), "auto"
    for _ in range(2):
        plan = refold.torch.plan(refold.torch.prepare(model, memory), **batch)
        found = loss_and_gradients(model, batch)
        errors, note = list(map(distance, found, expected)), ""
        holds = max(errors) < TOLERANCE
        if not holds and errors[0] < TOLERANCE:
            exact = in_float64(eager, batch)
            ours, theirs = (distance(run[1], exact) for run in (found, expected))
            holds, note = ours < 2 * theirs, f"; from float64 {ours:.1e}, and eager {theirs:.1e}"
        holds &= not plan.fallbacks
        print(
            f"{'ok  ' if holds else 'FAIL'} {name}: arena {plan.arena_bytes >> 20} MiB, errors "
            f"{errors[0]:.0e} (loss) and {errors[1]:.0e} (gradients){note}",
            *plan.fallbacks,
            flush=True,
        )
        yield holds
        memory = plan.peak_bytes - plan.arena_bytes // 2


if __name__ == "__main__":
    hf.logging.set_verbosity_error()
    hf.logging.disable_progress_bar()
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*", default=list(MODELS))
    parser.add_argument("--half", action="store_true", help="under bfloat16 autocast")
    chosen = parser.parse_args()
    check = compare_under_autocast if chosen.half else compare
    sys.exit(not all([holds for name in chosen.names for holds in check(name)]))  # noqa: C419
