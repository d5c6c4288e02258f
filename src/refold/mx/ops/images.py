"""`mx.nd.image` and `mx.sym.image`. A random change is the same for all pictures of a batch."""

from collections.abc import Callable
from functools import partial

from refold.ir.dtypes import FLOAT32
from refold.ir.elementwise import cast
from refold.ir.graph import Value
from refold.ir.types import Count, Floats, require
from refold.ir.views import full, move_axis, reverse
from refold.mx.ops.registry import LoweringContext, operator
from refold.mx.ops.relations import fixed_dtype, same_shape
from refold.ops import images, random
from refold.ops.shapes import along, vector

_operator = partial(operator, ever_new_shapes=True)


def _pictures(data: Value, channels: str = "last") -> Value:
    require(data.rank in (3, 4), f"needs an image or a batch of them, channels {channels}")
    return data


@_operator("_image_to_tensor", dtypes=fixed_dtype(FLOAT32))
def to_tensor(data: Value) -> Value:
    return cast(move_axis(_pictures(data), -1, -3), FLOAT32) / 255


@_operator("_image_normalize", shapes=same_shape)
def normalize(data: Value, *, mean: Floats = (0,), std: Floats = (1,)) -> Value:
    channels = _pictures(data, "first").shape[-3]
    for given in (mean, std):
        fits = channels == 1 or len(given) in (1, channels)
        require(fits, f"mean or std has {len(given)} numbers for {channels} channels")
    centre, spread = (along(vector(v[:channels], data.dtype), 0, 3) for v in (mean, std))
    return (data - centre) / spread


@_operator("_image_resize")
def resize(
    data: Value, *, size: tuple[Count, ...], keep_ratio: bool = False, interp: int = images.LINEAR
) -> Value:
    require(len(size) in (1, 2), "size must be one number, or a width and a height")
    require(images.NEAREST <= interp <= images.LANCZOS, f"interp must be 0 to 4, not {interp}")
    require(_pictures(data).size > 0, "data cannot be empty")
    height, width = size[-1], size[0]
    if keep_ratio and len(size) == 1:
        old = data.shape[-3:-1]
        height, width = (side * size[0] // min(old) for side in old)
    return images.resize(data, height, width, interp)


@_operator("_image_crop")
def crop(data: Value, *, x: int, y: int, width: int, height: int) -> Value:
    return images.crop(_pictures(data), x, y, width, height)


def _flips(name: str, axis: int) -> None:
    @_operator(f"_image_flip_{name}", shapes=same_shape)
    def always(data: Value) -> Value:
        return reverse(_pictures(data), data.rank + axis)

    @_operator(f"_image_random_flip_{name}", shapes=same_shape)
    def at_random(data: Value, *, p: float = 0.5, run: LoweringContext) -> Value:
        return images.flipped(_pictures(data), axis, run.uniform((1,)) < p)


_flips("left_right", -2)
_flips("top_bottom", -3)


def _between(run: LoweringContext, low: float, high: float) -> Value:
    return random.uniform(run, full((1,), low, FLOAT32), full((1,), high, FLOAT32))


def _by_a_random_factor(name: str, change: Callable[[Value, Value], Value]) -> None:
    @_operator(f"_image_random_{name}", shapes=same_shape)
    def lower(data: Value, *, min_factor: float, max_factor: float, run: LoweringContext) -> Value:
        require(min(min_factor, max_factor) >= 0, "a factor cannot be negative")
        return change(_pictures(data), _between(run, min_factor, max_factor))


_by_a_random_factor("brightness", images.scale_brightness)
_by_a_random_factor("contrast", images.scale_contrast)
_by_a_random_factor("saturation", images.scale_saturation)
_by_a_random_factor("hue", images.turn_hue)


@_operator("_image_random_color_jitter", shapes=same_shape)
def color_jitter(
    data: Value,
    *,
    brightness: float,
    contrast: float,
    saturation: float,
    hue: float,
    run: LoweringContext,
) -> Value:
    """Makes four random changes of colour. A graph has one order for them, where MXNet draws
    one."""
    data = _pictures(data)
    for change, usual, reach in (
        (images.scale_brightness, 1, brightness),
        (images.scale_contrast, 1, contrast),
        (images.scale_saturation, 1, saturation),
        (images.turn_hue, 0, hue),
    ):
        if reach > 0:
            data = change(data, _between(run, usual - reach, usual + reach))
    return data


@_operator("_image_adjust_lighting", shapes=same_shape)
def adjust_lighting(data: Value, *, alpha: Floats) -> Value:
    require(len(alpha) == 3, f"alpha must have 3 numbers, not {len(alpha)}")
    return images.add_lighting(_pictures(data), vector(alpha, FLOAT32))


@_operator("_image_random_lighting", shapes=same_shape)
def random_lighting(data: Value, *, alpha_std: float = 0.05, run: LoweringContext) -> Value:
    amounts = random.normal(run, full((3,), 0, FLOAT32), full((3,), alpha_std, FLOAT32))
    return images.add_lighting(_pictures(data), amounts)
