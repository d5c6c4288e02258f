"""`load_pretrained`: transformers' own loader, given weights that stay in their files."""

from __future__ import annotations

import copy
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from refold.errors import Error, needs_extra
from refold.torch.loading.weights import StoredWeight, loading

if TYPE_CHECKING:
    from refold.torch.loading.repositories import Repository


def load_pretrained(
    kind: Any,
    name_or_folder: str | os.PathLike[str],
    *,
    gguf_file: str | None = None,
    dtype: torch.dtype | str = torch.float32,
    **options: Any,
) -> Any:
    """As `kind.from_pretrained`, but the weights are frozen and stay in their files, as stored.

    `kind` is a class of transformers, such as AutoModelForCausalLM. `dtype` is the type that the
    weights appear to have, which takes no memory.
    """
    with needs_extra("pretrained", "load_pretrained"):
        from refold.torch.loading.repositories import HUB_OPTIONS, Repository
    if not hasattr(kind, "from_pretrained"):
        raise Error(f"load_pretrained takes a class such as AutoModelForCausalLM, not {kind!r}")
    if not hasattr(os, "preadv"):
        raise Error("load_pretrained needs Linux or macOS")
    for name in {"quantization_config", "state_dict", "output_loading_info"} & options.keys():
        raise Error(f"load_pretrained leaves weights as they are stored, and takes no {name}")
    hub = {name: options.pop(name) for name in HUB_OPTIONS if name in options}
    repository = Repository(os.fspath(name_or_folder), hub)
    repository.require_a_model(gguf_file)
    dtype = options.pop("torch_dtype", None) or dtype  # transformers' older name for it
    with loading():
        if gguf_file is None:
            model = _from_safetensors(kind, repository, dtype, options)
        else:
            model = _from_gguf(kind, repository, os.fspath(gguf_file), dtype, options)
    model.name_or_path = model.config.name_or_path = repository.name
    return model


def _from_safetensors(kind: Any, repository: Repository, dtype: Any, options: Any) -> Any:
    from transformers import GenerationConfig

    from refold.torch.loading.safetensors_files import weights_in

    config, options = _config(kind, repository, options)
    weights = weights_in(repository, vars(config).pop("quantization_config", None) or {})
    model, _ = _loaded(_on_meta(kind, config, options), config, weights, dtype, options)
    if model.can_generate() and repository.find("generation_config.json"):
        settings = GenerationConfig.from_pretrained(repository.name, **repository.options)
        model.generation_config = options.get("generation_config") or settings
    return model


def _from_gguf(kind: Any, repository: Repository, file: str, dtype: Any, options: Any) -> Any:
    with needs_extra("pretrained", "a GGUF file"):
        from refold.torch.loading.gguf_files import Checkpoint

    checkpoint = Checkpoint(repository, file)
    try:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint.write_summary(summary := Path(folder, "summary.gguf"))
            here = replace(repository, name=folder, options={})
            config, options = _config(kind, here, options | {"gguf_file": summary.name})
    except (ValueError, KeyError) as error:
        raise Error(
            f"transformers cannot describe {file}, whose architecture is "
            f"{checkpoint.architecture}: {error}"
        ) from None
    checkpoint.complete(config)
    empty = _on_meta(kind, config, options)
    model, missing = _loaded(empty, config, checkpoint.weights_for(empty), dtype, options)
    if lost := sorted(name for name in missing if name.startswith(f"{model.base_model_prefix}.")):
        raise Error(f"{file}, of architecture {checkpoint.architecture}, has nothing for {lost[0]}")
    return model


def _config(kind: Any, repository: Repository, options: Any) -> tuple[Any, dict[str, Any]]:
    """Returns the model's configuration, and the options that are not part of it."""
    from transformers import AutoConfig

    if (config := options.pop("config", None)) is not None:
        config = copy.deepcopy(config)
    else:
        reader = getattr(kind, "config_class", None) or AutoConfig
        trust = {name: options[name] for name in {"trust_remote_code"} & options.keys()}
        config, options = reader.from_pretrained(
            repository.name, return_unused_kwargs=True, **repository.options, **options
        )
        options |= trust
    read = {"gguf_file", "name_or_path", *repository.options}
    return config, {name: x for name, x in options.items() if name not in read}


def _on_meta(kind: Any, config: Any, options: Any) -> Any:
    """Returns the model without weights, which shows what class an Auto class stands for."""
    config = copy.deepcopy(config)
    with torch.device("meta"):
        if isinstance(kind, type) and issubclass(kind, torch.nn.Module):
            return kind(config)
        return kind.from_config(config, trust_remote_code=options.get("trust_remote_code"))


def _loaded(
    empty: Any, config: Any, weights: Any, dtype: Any, options: Any
) -> tuple[Any, set[str]]:
    """Returns the model, and the names of the weights that are new. Only those learn."""
    if isinstance(empty.config, type(config.get_text_config())):  # an Auto class may take that part
        config = config.get_text_config()
    model, report = type(empty).from_pretrained(
        None, config=config, state_dict=weights, dtype=dtype, output_loading_info=True, **options
    )
    missing = set(report["missing_keys"])
    for name, weight in model.named_parameters():
        weight.requires_grad_(weight.requires_grad and name in missing)
    embeddings = [layer for layer in model.modules() if isinstance(layer, torch.nn.Embedding)]
    for layer in *embeddings, model.get_output_embeddings():
        if isinstance(weight := getattr(layer, "weight", None), StoredWeight):
            weight.may_be_saved = True
    return model, missing
