"""The options and the defaults of `gesso sample`."""

import json
import shutil

import diffusers
import pytest
from parity import assert_same, gesso_sample, our_picture, their_picture
from PIL import Image
from support import refusal

from tools.reference.families import load_reference


@pytest.mark.parametrize(
    ("release", "steps", "guidance", "tokens"),
    [
        ("sdxl-base", 50, 5, 77),
        ("sd3-medium", 28, 7, 256),
        ("sd3.5-medium", 40, 4.5, 256),
        ("sd3.5-large", 28, 3.5, 256),
        ("flux1-dev", 28, 3.5, 512),
        ("flux1-schnell", 4, 0, 256),
        ("flux2-dev", 50, 4, 512),
        ("flux2-klein-4b", 4, 1, 512),
        ("flux2-klein-base-4b", 50, 4, 512),
    ],
)
def test_defaults_are_the_releases(standin, tmp_path, release, steps, guidance, tokens):
    gesso_sample(
        standin(release), tmp_path / "out.png", "--size", "96x64", "--seed", 7, "--set", "train.precision=fp32"
    )
    expected = their_picture(
        load_reference(standin(release)), tokens, num_inference_steps=steps, guidance_scale=guidance
    )
    assert_same(Image.open(tmp_path / "out.png"), expected)


@pytest.mark.parametrize("release", ["sdxl-base", "sd3-medium"])
def test_a_negative_prompt(standin, tmp_path, release):
    expected = their_picture(load_reference(standin(release)), negative_prompt="a dog")
    assert_same(our_picture(standin(release), tmp_path, "--negative", "a dog"), expected)


@pytest.mark.parametrize("release", ["sdxl-base", "sdxl-v-prediction"])
def test_dpm_solver_on_request_at_a_size_that_does_not_halve_evenly(standin, tmp_path, release):
    reference = load_reference(standin(release))
    reference.pipeline.scheduler = diffusers.DPMSolverMultistepScheduler.from_config(
        reference.pipeline.scheduler.config
    )
    picture = our_picture(standin(release), tmp_path, "--sampler", "dpmpp_2m", settings={"sample.size": "88x56"})
    assert_same(picture, their_picture(reference, width=88, height=56))


@pytest.mark.parametrize("scheduler", ["EulerDiscreteScheduler", "DPMSolverMultistepScheduler"])
@pytest.mark.parametrize("change", [{"timestep_spacing": "linspace"}, {"use_karras_sigmas": True}])
def test_the_default_sampler_is_the_folders(standin, tmp_path, scheduler, change):
    model = shutil.copytree(standin("sdxl-base"), tmp_path / "model")
    for name, values in (
        ("scheduler/scheduler_config.json", change | {"_class_name": scheduler}),
        ("model_index.json", {"scheduler": ["diffusers", scheduler]}),
    ):
        (model / name).write_text(json.dumps(json.loads((model / name).read_text()) | values))
    assert_same(our_picture(model, tmp_path), their_picture(load_reference(model)))


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        (["--size", "100x64"], "96x64"),
        (["--size", "big"], "1024x768"),
        (["--sampler", "ddim"], "euler"),
        (["--steps", 0], "--steps"),
        (["--max-tokens", 600], "512"),
    ],
)
def test_bad_options_are_refused(standin, tmp_path, words, expected):
    refusal(gesso_sample(standin("flux1-dev"), tmp_path / "out.png", *words, status=2), expected)
