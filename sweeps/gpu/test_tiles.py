"""Tiles of a picture, on the GPU runtime."""

import pytest
from passes.test_strips import SEEDS
from random_pictures import check_tiles

from refold.mx.context import device_of


@pytest.mark.parametrize("seed", SEEDS)
def test_random_networks_give_one_answer_whole_and_in_tiles(seed, gpu):
    assert any(loop.tiled for loop in check_tiles(seed, device_of(gpu)).streamed)
