"""The plan is a pure function, so these tests train nothing."""

import math
from dataclasses import replace
from functools import cache

import pytest

from cmt_dense.data.dataset import load_dataset
from cmt_dense.data.mm.jitter import canvas_side
from cmt_dense.options.commands import CheckOptions, TrainOptions
from cmt_dense.tasks import task_named
from cmt_dense.tasks.data import data_side
from cmt_dense.tasks.data.base import Extent
from cmt_dense.tasks.setup import load_config
from cmt_dense.training.device import Device, Speed
from cmt_dense.training.plan import plan_run
from tests import label_sets

CPU = Device("cpu", dict.fromkeys(("n", "micro"), Speed(1e6)))
GPU = Device("cuda", {"micro": Speed(2e8, 500), "ti": Speed(1e8, 1500), "s": Speed(4e7, 4000)})
PHOTOS = Extent(images=20_000, typical=(1600, 1200), scored=100)
recipe = cache(load_config)


def plan(extent=PHOTOS, device=CPU, minutes=60, config="light_det_cmt_micro", **flags):
    return plan_run(TrainOptions(**flags), recipe(config), extent, device, 60 * minutes)


def extent_of(side, scored=1, rare_side=None):
    listed = label_sets.shots(200, size=(1600, 1200), objects=[("a", (8, 8, side, side))])
    if rare_side:
        rare = [("b", (8, 8, rare_side, rare_side))]
        listed[-8:] = label_sets.shots(200, size=(1600, 1200), objects=rare)[-8:]
    label_sets.coco(None, f"{side}/train", listed, ["a", "b"])
    label_sets.coco(None, f"{side}/val", listed[:scored], ["a", "b"])
    label_sets.photograph(str(side), listed[:1])
    return data_side(task_named("detection")).extent(load_dataset(CheckOptions(str(side))))


def sizes(chosen):
    return chosen.image_size, chosen.crop_size, chosen.batch_size


def test_the_sizes_follow_the_objects_and_the_time():
    large, small = extent_of(400), extent_of(60)
    assert sizes(plan(large, minutes=120, pretrained="none")) == ((256, 192), None, 16)
    assert plan(small, minutes=120, pretrained="none").image_size == (640, 480)
    assert sizes(plan(small, minutes=30, pretrained="none")) == ((352, 256), None, 8)


def test_the_shipped_detector_gives_up_steps_for_size_unless_it_has_many_images():
    many = PHOTOS._replace(needed_side=640, large_share=0.9)
    few = many._replace(images=500)
    assert plan(many, minutes=8).image_size == (256, 192)
    assert plan(few, minutes=8, pretrained="none").image_size == (256, 192)
    assert plan(few, minutes=9).image_size == (416, 320)


def test_trained_weights_see_small_objects_larger_in_crops_that_cost_no_more():
    assert sizes(plan(extent_of(60), minutes=3)) == ((640, 480), 160, 8)
    assert plan(extent_of(20), minutes=3).image_size == (640, 480)
    assert sizes(plan(extent_of(800), minutes=5)) == ((256, 192), None, 8)
    assert sizes(plan(extent_of(60, scored=20), minutes=0.01)) == ((256, 192), None, 8)


def test_a_rare_class_of_small_objects_sets_the_size():
    assert plan(extent_of(400, rare_side=60)).image_size == (640, 480)


def test_images_of_small_objects_are_enlarged_only_when_there_is_time():
    fish = Extent(500, (512, 384), scored=100, needed_side=900, large_share=0.2)
    assert plan(fish, minutes=5).image_size == (512, 384)
    assert sizes(plan(fish, minutes=30))[:2] == ((768, 576), 320)
    assert plan(fish._replace(needed_side=512), minutes=30).image_size == (512, 384)


@pytest.mark.parametrize(
    ("config", "pixels"), [("light_det_cmt_n_small", 160**2), ("classifier_cmt_ti_small", 224**2)]
)
def test_the_length_fills_the_time_up_to_a_limit(config, pixels):
    few = Extent(images=10, typical=(640, 640))
    flags = dict(config=config, pretrained="none", image_size=224, batch_size=2)
    minutes = 20 * few.images * pixels / 1e6 / 60
    assert plan(few, minutes=minutes, **flags).epochs == 20
    assert plan(few, minutes=minutes, max_time=60 * minutes, **flags).epochs == 60
    assert plan(few, minutes=1e6, **flags).epochs == 3000 // 5
    assert plan(PHOTOS, minutes=1e6, **flags).epochs == 300


def test_the_authors_weights_are_taken_where_the_time_favours_them():
    starts = [plan(device=GPU, minutes=seconds / 60) for seconds in (99, 101, 251)]
    assert [each.arch for each in starts] == ["micro", "ti", "s"]
    assert [each.pretrained for each in starts] == ["shipped", "published", "published"]
    assert plan(device=GPU, pretrained="shipped").arch == "micro"


@pytest.mark.parametrize("gigabytes", [1, 4, 8, 24, 80, 400])
@pytest.mark.parametrize("config", ["light_det_cmt_micro", "classifier_cmt_micro"])
def test_a_step_fits_the_free_memory(gigabytes, config):
    chosen = plan(device=replace(GPU, free_bytes=gigabytes * 1e9), minutes=6000, config=config)
    side = chosen.crop_size or canvas_side(chosen.image_size)
    pixels = side**2 if config.startswith("light") else math.prod(chosen.image_size)
    at_once = math.ceil(chosen.batch_size / (chosen.accumulate or 1))
    assert 0.1 < at_once * pixels * GPU.speeds[chosen.arch].bytes_per_pixel / gigabytes / 1e9 < 1


def test_accumulate_makes_room_for_a_larger_batch():
    flags = dict(device=replace(GPU, free_bytes=8e9), minutes=6000, image_size=512)
    assert plan(accumulate=4, **flags).batch_size == 4 * plan(**flags).batch_size


def test_loading_counts_unless_workers_do_it_meanwhile():
    slow = replace(GPU, loading_seconds=0.01)
    devices = (GPU, replace(slow, workers=8), slow)
    free, helped, alone = (plan(device=each, image_size=512).epochs for each in devices)
    assert free == helped > 3 * alone


def test_a_gpu_takes_the_largest_batch_that_costs_no_time_and_plans_for_its_launches():
    launching = replace(GPU, speeds={"micro": Speed(2e8, 500, 0.05)}, workers=8)
    flags = dict(extent=PHOTOS._replace(images=1000), minutes=0.5, image_size=512, crop_size=512)
    flags["pretrained"] = "shipped"
    assert plan(device=GPU, **flags).batch_size == 8
    assert plan(device=launching, **flags).batch_size == 32  # 38 images take 0.05 s
    assert plan(device=replace(launching, loading_seconds=0.02), **flags).batch_size == 16
    assert plan(device=replace(launching, workers=0), **flags).batch_size == 8
    assert plan(device=launching, batch_size=10, **flags).epochs == 6  # 600 steps


def test_the_users_own_options_stay_and_each_choice_has_a_reason():
    flags = dict(arch="n", pretrained="none", image_size=[96, 64], batch_size=3, epochs=7)
    assert plan(**flags).applied_to(TrainOptions(**flags)) == TrainOptions(**flags)
    assert plan(**flags).reasons == ()
    assert len(plan().reasons) == 4


def test_thin_labels_keep_the_images_large_whatever_the_time():
    lines = PHOTOS._replace(least_side=900, needed_side=1800, large_share=0.9)
    assert plan(PHOTOS, minutes=1).image_size[0] == 256
    assert sizes(plan(lines, minutes=1))[:2] == ((896, 672), 416)  # half of a line
    slides = lines._replace(typical=(8000, 6000), least_side=4000)
    assert (plan(slides).tile, plan(slides, image_size=640).tile) == ([512], None)


def test_fine_tuning_is_planned_for_its_own_time():
    device = Device("cpu", {"trained": Speed(1e6)})
    short, long = (plan(device=device, minutes=n, finetune="run") for n in (60, 600))
    assert (short.arch, short.pretrained) == (None, None)
    assert long.image_size > short.image_size
