"""Says which convolutions use Winograd's method, and gives each its kernel."""

import math

from refold.codegen.cpu.blocking import ceil_div
from refold.codegen.cpu.winograd.convolution import TiledConvolution
from refold.codegen.cpu.winograd.toom_cook import OUTPUTS
from refold.codegen.cpu.winograd.weight_gradient import TiledWeightGradient
from refold.codegen.loop_nest import Kernel
from refold.codegen.reader import BufferMap
from refold.ir.contractions import Convolution, ConvWeightGradient
from refold.ir.dtypes import FLOAT32
from refold.ir.fused import TiledGroup
from refold.ir.graph import Node, Value
from refold.target import CpuTarget

FEWEST_CHANNELS = 16  # below this the transforms cost more than they save


def suits_winograd(node: Node) -> bool:
    """Whether a node is a convolution, or a gradient of one, that gains by Winograd's method.

    The answer ignores the batch size and a volume's depth, so that a slice of either is computed by
    the same method as the whole, and gives the same bits.
    """
    op = node.op
    if not isinstance(op, Convolution) or node.outputs[0].dtype != FLOAT32:
        return False
    if op.direct or not op.mixes_pixels:  # `direct`: too few windows to pay for the transforms
        return False
    images, filters = op.shapes(*[x.shape for x in node.inputs])
    pixels = op.features(images, filters)[-2:]  # the height and width of the forward output
    # Outputs are made in whole tiles of OUTPUTS x OUTPUTS, so those past the edge are wasted.
    padding_ratio = math.prod(ceil_div(n, OUTPUTS) * OUTPUTS for n in pixels) / math.prod(pixels)
    return min(filters[:2]) >= FEWEST_CHANNELS and padding_ratio < 2 and math.prod(pixels) >= 36


def describe_winograd(
    tiled_group: TiledGroup, kernel: Kernel, storage: dict[Value, BufferMap], target: CpuTarget
) -> None:
    """Adds to `kernel` the phases of a tiled group whose first value `suits_winograd`.

    `TiledConvolution` serves both the forward convolution and its data gradient.
    """
    if isinstance(tiled_group.values[0].op, ConvWeightGradient):
        TiledWeightGradient(tiled_group, kernel, storage, target).add_phases()
    else:
        TiledConvolution(tiled_group, kernel, storage, target).add_phases()
