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
        ("sd1.5", 50, 7.5, 77),
        ("z-image", 50, 5, 512),
        ("z-image-turbo", 8, 1, 512),
        ("krea2-raw", 28, 5.5, 512),
        ("krea2-turbo", 8, 1, 512),
        ("anima", 50, 4, 512),
        ("qwen-image", 50, 4, 512),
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


@pytest.mark.parametrize("release", ["sdxl-base", "sd3-medium", "qwen-image"])
def test_a_negative_prompt(standin, tmp_path, release):
    expected = their_picture(load_reference(standin(release)), negative_prompt="a dog")
    assert_same(our_picture(standin(release), tmp_path, "--negative", "a dog"), expected)


SAMPLERS = {
    "euler": "EulerDiscreteScheduler",
    "euler_a": "EulerAncestralDiscreteScheduler",
    "dpmpp_2m": "DPMSolverMultistepScheduler",
    "ddim": "DDIMScheduler",
    "pndm": "PNDMScheduler",
}


@pytest.mark.parametrize(
    ("release", "sampler"),
    # diffusers' PNDM knows no zero terminal SNR.
    [
        (release, sampler)
        for release in ("sd1.5", "sdxl-base", "sdxl-v-prediction")
        for sampler in SAMPLERS
        if (release, sampler) != ("sdxl-v-prediction", "pndm")
    ],
)
def test_each_sampler_on_request_at_a_size_that_does_not_halve_evenly(standin, tmp_path, release, sampler):
    reference = load_reference(standin(release))
    reference.pipeline.scheduler = getattr(diffusers, SAMPLERS[sampler]).from_config(
        reference.pipeline.scheduler.config, clip_sample=False, skip_prk_steps=True
    )
    picture = our_picture(standin(release), tmp_path, "--sampler", sampler, settings={"sample.size": "88x56"})
    assert_same(picture, their_picture(reference, width=88, height=56))


def test_clip_skip_counts_as_other_trainers_do(standin, tmp_path):
    picture = our_picture(standin("sd1.5"), tmp_path, settings={"model.clip_skip": 2})
    reference = load_reference(standin("sd1.5"))
    encoder = reference.pipeline.text_encoder
    vars(encoder)["text_model"] = encoder  # diffusers reads a level that transformers 5 has dropped
    # It would not skip for the negative prompt, as ComfyUI and sd-scripts do.
    negative = reference.pipeline.encode_prompt("", "cpu", 1, False, clip_skip=1)[0]
    assert_same(picture, their_picture(reference, clip_skip=1, negative_prompt_embeds=negative))


@pytest.mark.parametrize("scheduler", SAMPLERS.values())
@pytest.mark.parametrize("change", [{"timestep_spacing": "linspace"}, {"use_karras_sigmas": True}])
def test_the_default_sampler_is_the_folders(standin, tmp_path, scheduler, change):
    model = shutil.copytree(standin("sdxl-base"), tmp_path / "model")
    for name, values in (
        (
            "scheduler/scheduler_config.json",
            change | {"_class_name": scheduler, "clip_sample": False, "skip_prk_steps": True},
        ),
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
