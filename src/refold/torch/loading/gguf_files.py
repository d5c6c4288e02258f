"""The weights in GGUF files, as stored weights under the names that transformers gives them."""

import re
import struct
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import gguf
import numpy as np
import torch
from transformers import modeling_gguf_pytorch_utils as conversions
from transformers.integrations.gguf.utils import is_gguf_arch_supported

from refold.errors import Error
from refold.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32
from refold.ir.quantised import GGUF_FORMATS
from refold.ir.types import TensorType
from refold.support.placeholders import File
from refold.torch.decoding import FLOATS
from refold.torch.loading.repositories import Repository
from refold.torch.loading.storage import Part, Storage, bytes_at
from refold.torch.loading.weights import StoredWeight, weight_at

LONGEST_LIST = 1024  # among the settings, where one may have an item for each layer

_FLOAT_TYPES = {"F32": FLOAT32, "F16": FLOAT16, "BF16": BFLOAT16}
_SPLIT = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
_EXPERTS = re.compile(r"(blk\.\d+\.ffn_)(gate|up|down|gate_up)_exps\.weight")


class _Reader(gguf.GGUFReader):
    """Leaves long lists empty. The package makes arrays for each of their items, which for a
    vocabulary takes many seconds and hundreds of MiB."""

    def _get_field_parts(self, orig_offs: int, raw_type: int) -> Any:
        if raw_type == gguf.GGUFValueType.ARRAY and self.byte_order == "I":
            data = self.data.data
            kind, count = struct.unpack_from("=IQ", data, orig_offs)
            number = self.gguf_scalar_to_np.get(kind)
            if count > LONGEST_LIST and (number or kind == gguf.GGUFValueType.STRING):
                end = orig_offs + 12 + (count * number().itemsize if number else 0)
                for _ in range(0 if number else count):  # each string follows its length
                    end += 8 + struct.unpack_from("=Q", data, end)[0]
                parts = [np.array([kind], np.uint32), np.array([count], np.uint64)]
                return end - orig_offs, parts, [], [gguf.GGUFValueType.ARRAY]
        return super()._get_field_parts(orig_offs, raw_type)


class Checkpoint:
    """A GGUF file, or all the files that it has been split into."""

    def __init__(self, repository: Repository, file: str) -> None:
        names = [file]
        if split := _SPLIT.fullmatch(file):
            names = [f"{split[1]}-{n + 1:05}-of-{split[2]}.gguf" for n in range(int(split[2]))]
        self._places, self._settings = dict[str, Storage](), dict[str, gguf.GGUFValue]()
        for name in names:
            self._add(repository.file(name))
        self.architecture: str = self._setting("general.architecture") or "unnamed"
        if is_gguf_arch_supported(self.architecture):  # transformers converts these another way
            raise Error(f"Refold cannot load {file}, whose architecture is {self.architecture}")

    def _add(self, path: Path) -> None:
        file = File(path)
        try:
            reader = _Reader(path)
        except (ValueError, IndexError, KeyError, struct.error) as error:
            raise Error(
                f"{path} is cut short, or is no GGUF file that the gguf package can read: {error}"
            ) from None
        if reader.endianess is not gguf.GGUFEndian.LITTLE:
            raise Error(f"{path} is big-endian, which Refold cannot decode")
        for key, field in reader.fields.items():
            if key == "tokenizer.ggml.tokens":  # transformers takes this key for any architecture
                words = gguf.GGUFValue(int(field.parts[4][0]), gguf.GGUFValueType.UINT32)
                if not any(name.endswith(".vocab_size") for name in reader.fields):
                    self._settings.setdefault("llama.vocab_size", words)
            elif field.data and not key.startswith(("GGUF.", "split.", "general.alignment")):
                self._settings.setdefault(key, gguf.GGUFValue(field.contents(), *field.types[:2]))
        for tensor in reader.tensors:
            kind, offset = tensor.tensor_type.name, int(tensor.data_offset)
            if kind in _FLOAT_TYPES:
                type = TensorType(tuple(tensor.shape[::-1].tolist()), _FLOAT_TYPES[kind])
                format, part = FLOATS, Part.at(file, offset, type)
            elif kind in GGUF_FORMATS:
                format, part = kind, bytes_at(file, offset, tensor.data.shape)
            else:
                raise Error(
                    f"{tensor.name}, in {path}, has the type {kind}, which Refold cannot decode. "
                    f"It knows {', '.join([*_FLOAT_TYPES, *GGUF_FORMATS])}"
                )
            self._places[tensor.name] = Storage(tensor.name, format, (part,))

    def _setting(self, key: str) -> Any:
        return self._settings[key].value if key in self._settings else None

    def write_summary(self, path: Path) -> None:
        """Writes one small file from which transformers can make the configuration. It has the
        settings and the names of the weights, but no vocabulary."""
        writer = gguf.GGUFWriter(path, self.architecture)
        for key, setting in self._settings.items():
            if key != "general.architecture":
                writer.add_key_value(key, setting.value, setting.type, setting.sub_type)
        for name in self._places:
            writer.add_tensor(name, np.zeros(1, FLOAT32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()

    def complete(self, config: Any) -> None:
        """Sets what transformers does not read."""
        width = self._setting(f"{self.architecture}.expert_feed_forward_length")
        if width and hasattr(config, "moe_intermediate_size"):
            config.moe_intermediate_size = width

    def weights_for(self, model: Any) -> dict[str, torch.Tensor]:
        """Returns the weights under the model's names, and arranged as it has them."""
        kind: Any = conversions.TENSOR_PROCESSORS.get(
            self.architecture, conversions.TensorProcessor
        )
        processor = kind(config=model.config.to_dict())
        names = conversions.get_gguf_hf_weights_map(_outline(model, depth=2), processor)
        found: dict[str, Any] = {}
        for name, place in self._places.items():
            weight: Any = weight_at(place)
            if experts := _EXPERTS.fullmatch(name):  # a processor would copy them
                stem, role = experts.groups()
                key = names.get(f"{stem}{role}_exps") or names.get(f"{stem}gate_up_exps")
                if role == "gate" and (up := self._places.get(f"{stem}up_exps.weight")):
                    weight = torch.cat([weight, weight_at(up)], 1)
                if key and role != "up":
                    found[key] = weight
                continue
            # A processor is written for NumPy, but its views are a stored weight's too.
            weight = weight if isinstance(weight, StoredWeight) else weight.float().numpy()
            weight, name, _ = processor.process(
                weight, name, tensor_key_mapping=names, parsed_parameters={"tensors": found}
            )
            if name in names:
                is_array = isinstance(weight, np.ndarray)
                found[names[name]] = torch.from_numpy(weight.copy()) if is_array else weight
        return found


def _outline(module: Any, depth: int) -> SimpleNamespace:
    """A module with only its upper levels. Transformers builds its map of names anew for each."""
    children = module.named_children() if depth else ()
    inner = [(name, _outline(child, depth - 1)) for name, child in children]
    config = getattr(module, "config", None)
    return SimpleNamespace(
        config=config, state_dict=module.state_dict, named_children=lambda: inner
    )
