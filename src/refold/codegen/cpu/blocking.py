"""Cuts a matrix product into blocks that fit the caches and keep the threads busy.

The cut along the depth sets the order of each sum, so it follows from the shape alone, and for a
forward value from the depth alone, which slicing leaves as it is. The cuts along rows and
columns change no bit, and may depend on anything.
"""

import math
from dataclasses import dataclass

from refold.codegen.cpu.halves import SPAN
from refold.codegen.cpu.products import Product
from refold.codegen.cpu.tiles import tile_heights
from refold.ir.dtypes import DType
from refold.ir.quantised import Quantised
from refold.ir.types import divisors
from refold.target import CpuTarget, HalfTile

DEEPEST = 384  # a strip of `a` this deep stays in the first-level cache
SUMS_BYTES = 512 * 1024  # a block of the result, while it waits for its epilogue
BAND_ROWS = 64  # packed in one go where rows are contiguous, to use whole cache lines
FEW_ROWS = 8  # fewer are so cheap to pack again that a chunk takes fewer panels, and less scratch
ENOUGH_CHUNKS = 8  # a product with a small result and a long depth is split into this many


@dataclass(frozen=True)
class Blocking:
    """How a product is cut into chunks. Each size is followed by how many make up the next."""

    strip: int  # rows that meet each panel in turn
    strips: int  # to a band, which is packed at once
    bands: int  # to a chunk
    row_blocks: int
    panel: int  # columns
    panels: int  # to a chunk
    column_blocks: int
    depth: int
    steps: int  # to a chunk
    parts: int  # chunks whose results are summed afterwards

    @property
    def rows(self) -> int:
        return self.strip * self.strips * self.bands

    @property
    def columns(self) -> int:
        return self.panel * self.panels


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def choose_blocking(
    product: Product,
    dtype: DType,
    target: CpuTarget,
    rows_contiguous: bool,
    has_epilogue: bool,
    splits: bool,
    half: HalfTile | None = None,
) -> Blocking:
    """Chooses the blocking with the least predicted time.

    `rows_contiguous` says that `a` is stored column by column, and `splits` that the depth may be
    split into parts.
    """
    depth = _half_depth(product.depth) if half else _depth(product)
    blocks = ceil_div(product.depth, depth)
    results = product.batch * ceil_div(product.rows, 256) * ceil_div(product.columns, 256)
    most_parts = max(min(ENOUGH_CHUNKS // results, blocks // 4), 1) if splits else 1
    steps = ceil_div(blocks, most_parts)
    parts = ceil_div(blocks, steps)

    lanes = target.lanes(dtype)
    panel = min(target.panel(dtype, product.columns), ceil_div(product.columns, lanes) * lanes)
    if rows_contiguous:  # a strip is then a cache line, or a run, of each of the depth's rows
        strip = product.row_run if 8 < product.row_run <= 32 else min(product.rows, 16)
    else:
        strip = choose_strip(product.rows, panel, dtype, target)
    all_strips, all_panels = ceil_div(product.rows, strip), ceil_div(product.columns, panel)
    strips = 1
    if rows_contiguous:
        strips = ceil_div(all_strips, ceil_div(all_strips, max(BAND_ROWS // strip, 1)))
    all_bands = ceil_div(all_strips, strips)

    def cut(row_blocks: int, column_blocks: int) -> Blocking:
        bands, panels = ceil_div(all_bands, row_blocks), ceil_div(all_panels, column_blocks)
        by_rows = strip, strips, bands, ceil_div(all_bands, bands)
        by_columns = panel, panels, ceil_div(all_panels, panels)
        return Blocking(*by_rows, *by_columns, depth, steps, parts)

    def time(option: Blocking) -> float:
        chunks = product.batch * parts * option.row_blocks * option.column_blocks
        products = option.rows * option.columns / (half.gain if half else 1)
        each = products + target.packing_cost * (option.rows + 2 * option.columns)
        # A thread that is held up delays the others by a part of its chunk.
        delay = 0.25 if target.threads > 1 else 0
        rounds = ceil_div(chunks, target.threads) + delay
        overflow = 1.0
        if has_epilogue and steps > 1 and parts == 1:  # the sums wait for their epilogue
            overflow = max(option.rows * option.columns * dtype.itemsize / SUMS_BYTES, 1)
        too_long = max(option.rows * option.columns * depth * steps / 2**31, 1)  # to interrupt
        return rounds * each * overflow * too_long

    panel_bytes = depth * panel * (half.factor if half else dtype).itemsize
    most_bytes = target.panels_bytes * min(product.rows, FEW_ROWS) // FEW_ROWS
    fewest = ceil_div(all_panels, max(most_bytes // panel_bytes, 1))
    counts = _counts(fewest, all_panels)
    if isinstance(product.b.op, Quantised):  # columns share scales, in runs of a power of two
        halved = [ceil_div(all_panels, 2**power) for power in range(all_panels.bit_length())]
        counts = [n for n in halved if n >= fewest]
    return min([cut(r, c) for r in _counts(1, all_bands) for c in counts], key=time)


def _counts(least: int, most: int) -> list[int]:
    """Some numbers of blocks worth trying, from `least` to `most`."""
    scaled = {least * n * 2**power for n in (1, 3, 7) for power in range(most.bit_length())}
    return sorted(n for n in {least + 1, most, *scaled} if n <= most)


def _depth(product: Product) -> int:
    """Chooses a block's depth, which keeps in step with the runs and leaves little over."""
    run, total = product.depth_run, product.depth
    if run > DEEPEST:
        size = max(n for n in divisors(run) if n <= DEEPEST)
        return size if size >= 64 else run
    exact = max(n for n in divisors(total // run) if n * run <= DEEPEST) * run
    vector_multiples = [
        n for n in divisors(total) if n % math.lcm(run, 8) == 0 and 128 <= n <= DEEPEST
    ]
    if total <= DEEPEST or vector_multiples or exact >= 128:
        return vector_multiples[-1] if vector_multiples else exact
    unit = 8 if run == 1 else run
    return ceil_div(ceil_div(total, ceil_div(total, DEEPEST)), unit) * unit


def _half_depth(total: int) -> int:
    """Chooses the depth of a block of integers, so that few zeros pad the last."""

    def time(depth: int) -> int:
        return ceil_div(total, depth) * (depth + 32)  # for the ends of tiles, and the scales

    return min(range(2 * SPAN, DEEPEST + 1, 2 * SPAN), key=time)


def choose_strip(rows: int, panel: int, dtype: DType, target: CpuTarget) -> int:
    """Chooses how many rows a strip has, so that its register tiles are kept busy."""

    def time(strip: int) -> float:
        # A tile needs ten or so sums in flight; those with more spend less on loading `b`.
        vectors = panel // target.lanes(dtype)
        tiles = sum(max(h * vectors, 9) + 0.2 for h in tile_heights(strip, panel, dtype, target))
        return ceil_div(rows, strip) * tiles * (1.02 if rows % strip else 1)

    return min(range(1, min(rows, 18) + 1), key=time)
