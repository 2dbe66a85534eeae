"""The sampler of latent consistency models, against diffusers' LCMScheduler."""

import shutil

import diffusers
import pytest
from parity import assert_same, gesso_sample, our_picture, their_picture
from support import refusal
from unet_tasks import change_json

from tools.reference.families import load_reference


@pytest.mark.parametrize(("release", "steps"), [("sd1.5", 4), ("sdxl-v-prediction", 7)])
def test_on_request(standin, tmp_path, release, steps):
    reference = load_reference(standin(release))
    reference.pipeline.scheduler = diffusers.LCMScheduler.from_config(reference.pipeline.scheduler.config)
    picture = our_picture(standin(release), tmp_path, "--sampler", "lcm", settings={"sample.steps": steps})
    assert_same(picture, their_picture(reference, num_inference_steps=steps))


def test_as_the_folders_own(standin, tmp_path):
    model = shutil.copytree(standin("sdxl-base"), tmp_path / "model")
    own = {"_class_name": "LCMScheduler", "original_inference_steps": 30, "timestep_scaling": 0.01}
    change_json(model / "scheduler/scheduler_config.json", **own, _use_default_values=[])
    change_json(model / "model_index.json", scheduler=["diffusers", "LCMScheduler"])
    assert_same(our_picture(model, tmp_path), their_picture(load_reference(model)))
    refusal(gesso_sample(model, tmp_path / "out.png", "--size", "64x64", "--steps", 31, status=2), "at most 30")
