"""`gluon.model_zoo.vision`: classifiers of pictures."""

from typing import Any

from refold.mx.compat.exceptions import InvalidValue
from refold.mx.gluon.model_zoo.model_store import HASHES
from refold.mx.gluon.model_zoo.vision.alexnet import *  # noqa: F403
from refold.mx.gluon.model_zoo.vision.densenet import *  # noqa: F403
from refold.mx.gluon.model_zoo.vision.inception import *  # noqa: F403
from refold.mx.gluon.model_zoo.vision.mobilenet import *  # noqa: F403
from refold.mx.gluon.model_zoo.vision.resnet import *  # noqa: F403
from refold.mx.gluon.model_zoo.vision.squeezenet import *  # noqa: F403
from refold.mx.gluon.model_zoo.vision.vgg import *  # noqa: F403


def get_model(name: str, **kwargs: Any) -> Any:
    """Builds a network by the name of its weights, such as "resnet50_v1" or "mobilenetv2_0.5"."""
    if name.lower() not in HASHES:
        raise InvalidValue(f"the model zoo has no {name!r}; it has {', '.join(HASHES)}")
    function = name.lower().replace(".", "_").replace("netv2", "net_v2").replace("nv3", "n_v3")
    return globals()[function](**kwargs)
