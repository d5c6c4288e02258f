"""Finding the published weights of a network, under the name that MXNet gave their file."""

from pathlib import Path

from refold.errors import Error
from refold.mx.base import data_dir
from refold.mx.compat.exceptions import InvalidValue
from refold.mx.formats.files import FileName, as_path

__all__ = ["get_model_file", "purge", "short_hash"]

# How each file's SHA-1 begins. GluonCV keeps other weights for the same names in the same folder.
HASHES = {
    "alexnet": "44335d1f",
    "densenet121": "f27dbf2d",
    "densenet161": "b6c8a957",
    "densenet169": "2603f878",
    "densenet201": "1cdbc116",
    "inceptionv3": "ed47ec45",
    "mobilenet0.25": "9f83e440",
    "mobilenet0.5": "8e9d539c",
    "mobilenet0.75": "529b2c7f",
    "mobilenet1.0": "6b8c5106",
    "mobilenetv2_0.25": "ae8f9392",
    "mobilenetv2_0.5": "aabd26cd",
    "mobilenetv2_0.75": "e2be7b72",
    "mobilenetv2_1.0": "36da4ff1",
    "resnet18_v1": "a0666292",
    "resnet34_v1": "48216ba9",
    "resnet50_v1": "0aee57f9",
    "resnet101_v1": "d988c13d",
    "resnet152_v1": "671c637a",
    "resnet18_v2": "a81db45f",
    "resnet34_v2": "9d6b80bb",
    "resnet50_v2": "ecdde353",
    "resnet101_v2": "18e93e4f",
    "resnet152_v2": "f2695542",
    "squeezenet1.0": "264ba497",
    "squeezenet1.1": "33ba0f93",
    "vgg11": "dd221b16",
    "vgg11_bn": "ee79a809",
    "vgg13": "6bc5de58",
    "vgg13_bn": "7d97a06c",
    "vgg16": "e660d456",
    "vgg16_bn": "7f01cf05",
    "vgg19": "ad2f660d",
    "vgg19_bn": "f360b758",
}


def short_hash(name: str) -> str:
    if name not in HASHES:
        raise InvalidValue(f"MXNet published no weights for {name!r}")
    return HASHES[name][:8]  # libraries add whole hashes


def _folder(root: FileName | None) -> Path:
    return Path(data_dir(), "models") if root is None else as_path(root).expanduser()


def get_model_file(name: str, root: FileName | None = None) -> str:
    """Returns the path of the published file, or else of `name`.params, which may hold any
    weights."""
    names = [f"{name}-{short_hash(name)}.params"] if name in HASHES else []
    names.append(f"{name}.params")
    for path in (_folder(root) / each for each in names):
        if path.is_file():
            return str(path)
    raise (Error if name in HASHES else InvalidValue)(
        f"the weights of {name} must be in {_folder(root)}, as {' or '.join(names)}. Refold "
        "downloads no weights: put the file there, or pass its folder as root"
    )


def purge(root: FileName | None = None) -> None:
    """Deletes every parameter file in the folder."""
    for path in _folder(root).glob("*.params"):
        path.unlink()
