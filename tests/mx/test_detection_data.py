"""Objects must follow their pixels through every augmentation."""

import json
import random

import numpy as np
import pytest
from numpy.testing import assert_allclose

import refold
from refold import mx

SHAPE = (3, 64, 64)
LABEL = [2, 5, 1, 0.25, 0.5, 0.5, 0.875]


def records(tmp_path, labels=(LABEL,) * 16):
    """Each picture is black, but for its red object."""
    picture = np.zeros((48, 64, 3), np.uint8)
    picture[24:42, 16:32, 2] = 255
    writer = mx.recordio.MXRecordIO(tmp_path / "a.rec", "w")
    for number, label in enumerate(labels):
        writer.write(mx.recordio.pack_img((0, label, number, 0), picture, 1, ".png"))
    writer.close()
    return {"path_imgrec": tmp_path / "a.rec", "data_shape": SHAPE, "batch_size": len(labels)}


def assert_objects_follow(pictures, boxes):
    assert len(np.unique(boxes, axis=0)) > 4
    for picture, box in zip(pictures.asnumpy(), boxes, strict=True):
        ys, xs = np.nonzero(picture[0] - picture[1] > 127)
        seen = np.array([xs.min(), ys.min(), xs.max() + 1, ys.max() + 1]) / 64
        assert_allclose(box, seen, atol=0.04)


@pytest.mark.parametrize("mode", ["center", "overlap"])
def test_record_iterator(tmp_path, mode):
    batch = mx.io.ImageDetRecordIter(
        **records(tmp_path),
        rand_mirror_prob=0.5,
        rand_pad_prob=0.5,
        max_pad_scale=2,
        rand_crop_prob=0.8,
        num_crop_sampler=2,
        min_crop_scales="(0.4, 0.5)",
        min_crop_aspect_ratios=0.5,
        max_crop_aspect_ratios=(2, 2),
        min_crop_overlaps=(0.1, 0),
        crop_emit_mode=mode,
        random_hue_prob=1,
        max_random_hue=3,
    ).next()
    labels = batch.label[0].asnumpy()
    assert (labels[:, :7] == [*SHAPE, 7, 2, 5, 1]).all()
    assert_objects_follow(batch.data[0], labels[:, 7:])


def test_a_picture_that_keeps_its_aspect_goes_at_the_top(tmp_path):
    batch = mx.io.ImageDetRecordIter(**records(tmp_path), resize_mode="fit", mean_g=1).next()
    assert batch.label[0][0, :3].asnumpy().tolist() == [3, 48, 64]
    assert batch.data[0][0, 1, :, 0].asnumpy().tolist() == [-1] * 48 + [0] * 16


def test_image_iterator(tmp_path):
    random.seed(0)
    settings = {"rand_crop": 0.8, "rand_pad": 0.5, "rand_mirror": True, "hue": 0.02}
    batches = mx.image.ImageDetIter(**records(tmp_path), **settings, min_object_covered=[0.5, 0.9])
    batches.reshape(label_shape=(2, 5))
    batch = batches.next()
    assert (batch.label[0].asnumpy()[:, 1] == -1).all()
    assert_objects_follow(batch.data[0], batch.label[0].asnumpy()[:, 0, 1:])
    other = batches.sync_label_shape(mx.image.ImageDetIter(**records(tmp_path)))
    assert other.provide_label[0].shape == (16, 2, 5)
    with pytest.raises(ValueError, match="2 or more"):
        batches.reshape(label_shape=(1, 5))
    name, flip = json.loads(batches.auglist[1].dumps())
    assert (name, flip) == ("dethorizontalflipaug", {"p": 0.5})


@pytest.mark.parametrize("iterator", [mx.io.ImageDetRecordIter, mx.image.ImageDetIter])
def test_a_picture_may_have_no_object_but_not_half_of_one(tmp_path, iterator):
    assert (
        iterator(**records(tmp_path, [LABEL, LABEL[:2]])).next().label[0][1].reshape(-1)[-1] == -1
    )
    with pytest.raises(refold.Error, match=r"(record|image) 1.* 4 numbers after the header"):
        iterator(**records(tmp_path, [LABEL, LABEL[:-1]]))
