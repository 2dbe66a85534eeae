"""`gesso sample` gives the diffusers pipeline's picture, and diffusers reads Gesso's exports."""

import numpy as np
import pytest
import torch
from diffusers import FluxPipeline
from diffusers.loaders.lora_conversion_utils import _convert_kohya_flux_lora_to_diffusers
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import DEVICE, Project, call, refusal, relative_error

from tools import standin
from tools.programs import GESSO

PROMPT = "a photo of a cat, looking at the camera"
TRAINING = {"model.max_tokens": 24, "adapter.rank": 4, "adapter.alpha": 2, "optimizer.lr": 0.02}


def gesso_sample(model, out, *words, status=0):
    return call(GESSO, "sample", "--model", model, "--prompt", PROMPT, "--out", out, "--device", DEVICE, *words, status=status)


def ours(model, folder, *words):
    options = ["--size", "96x64", "--seed", 7, "--steps", 5, "--guidance", 2.5, "--max-tokens", 24]
    gesso_sample(model, folder / "out.png", *options, "--set", "train.precision=fp32", *words)
    return Image.open(folder / "out.png").copy()


def theirs(pipeline, **options):
    options = {"num_inference_steps": 5, "guidance_scale": 2.5, "max_sequence_length": 24} | options
    pipeline.set_progress_bar_config(disable=True)
    return pipeline(PROMPT, width=96, height=64, generator=torch.Generator("cpu").manual_seed(7), **options).images[0]


def difference(first, second):
    return np.abs(np.asarray(first, dtype=int) - np.asarray(second, dtype=int))


def assert_same(first, second):
    assert difference(first, second).max() <= 1
    assert difference(first, second).mean() <= 0.1


@pytest.fixture(scope="module")
def trained(standins, tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("trained"), standins["flux1-dev"])
    project.train(TRAINING | {"sample.prompts": [PROMPT], "sample.size": "96x64", "sample.seed": 7, "sample.steps": 5, "sample.guidance": 2.5})
    return project


@pytest.mark.parametrize("strategy", ["eager", "fused"])
@pytest.mark.parametrize("release", ["flux1-dev", "flux1-schnell"])
def test_the_pipelines_picture(standins, tmp_path, release, strategy):
    picture = ours(standins[release], tmp_path, "--set", f"compile.name={strategy}")
    assert_same(picture, theirs(FluxPipeline.from_pretrained(standins[release])))


@pytest.mark.parametrize(("release", "steps", "guidance", "tokens"), [("flux1-dev", 28, 3.5, 512), ("flux1-schnell", 4, 0, 256)])
def test_defaults_are_the_releases(standins, tmp_path, release, steps, guidance, tokens):
    gesso_sample(standins[release], tmp_path / "out.png", "--size", "96x64", "--seed", 7, "--set", "train.precision=fp32")
    options = {"num_inference_steps": steps, "guidance_scale": guidance, "max_sequence_length": tokens}
    assert_same(Image.open(tmp_path / "out.png"), theirs(FluxPipeline.from_pretrained(standins[release]), **options))


@pytest.mark.parametrize("strength", [1, 0.5])
def test_load_lora_weights_on_our_export_gives_our_picture(trained, tmp_path, strength):
    pipeline = FluxPipeline.from_pretrained(trained.model)
    plain = theirs(pipeline)
    pipeline.load_lora_weights(trained.run / "exports", weight_name="cat-000004.diffusers.safetensors")
    expected = theirs(pipeline, joint_attention_kwargs={"scale": strength})
    assert difference(plain, expected).mean() > 1
    for name in ("cat-000004.safetensors", "cat-000004.diffusers.safetensors"):
        assert_same(ours(trained.model, tmp_path, "--adapter", trained.run / "exports" / name, "--strength", strength), expected)
    if strength == 1:
        assert_same(Image.open(trained.run / "samples/cat-000004-1.png"), expected)


def test_diffusers_converter_reads_the_kohya_form(tmp_path):
    """The converter has the real width written into it, so the model has that width, and one single block."""
    shapes = standin.TINY | {"transformer": standin.REAL_WIDTH["transformer"]}
    project = Project(tmp_path, standin.write_flux1(tmp_path / "model", shapes=shapes, depth=(1, 1), dtype=torch.bfloat16))
    project.train(TRAINING | {"train.steps": 1})
    kohya = project.run / "exports/cat-000001.safetensors"
    converted = _convert_kohya_flux_lora_to_diffusers(load_file(kohya))
    exported = load_file(project.run / "exports/cat-000001.diffusers.safetensors")
    assert converted.keys() == exported.keys()
    for down in (key for key in exported if "lora_A" in key):
        up = down.replace("lora_A", "lora_B")
        assert relative_error(exported[up] @ exported[down], converted[up] @ converted[down]) < 1e-6
    with safe_open(kohya, "pt") as file:
        assert {file.get_tensor(key).item() for key in file.keys() if key.endswith(".alpha")} == {2}  # noqa: SIM118
        assert file.metadata()["modelspec.architecture"] == "flux-1-dev/lora"


def test_a_lora_that_peft_wrote(standins, tmp_path):
    """It has its own down matrix for each of q and v, none for k, a layer outside the blocks, and alpha in the header."""
    pipeline = FluxPipeline.from_pretrained(standins["flux1-dev"])
    config = LoraConfig(r=3, lora_alpha=7, target_modules=["to_q", "to_v", "proj_out", "norm_out.linear"], init_lora_weights=False)
    pipeline.transformer.add_adapter(config)
    layers = get_peft_model_state_dict(pipeline.transformer)
    FluxPipeline.save_lora_weights(tmp_path, layers, transformer_lora_adapter_metadata=config.to_dict())
    assert_same(ours(standins["flux1-dev"], tmp_path, "--adapter", tmp_path / "pytorch_lora_weights.safetensors"), theirs(pipeline))


def test_diffusers_loads_a_full_fine_tune(standins, tmp_path):
    project = Project(tmp_path, standins["flux1-dev"])
    project.train({"model.max_tokens": 24, "adapter.name": "none", "optimizer.lr": 1e-3})
    export = project.run / "exports/cat-000004"
    picture = ours(export, tmp_path)
    assert_same(picture, theirs(FluxPipeline.from_pretrained(export)))
    assert difference(picture, ours(project.model, tmp_path)).mean() > 1


def test_an_adapter_that_does_not_fit_is_refused(trained, tmp_path):
    tensors = load_file(trained.run / "exports/cat-000004.safetensors")
    down = "lora_unet_single_blocks_0_linear1.lora_down.weight"
    for change, words in (({"lora_unet_single_blocks_0_linear1.dora_scale": torch.ones(3)}, "dora_scale"), ({down: torch.ones(4, 5)}, "[4, 5]")):
        save_file(tensors | change, tmp_path / "other.safetensors")
        refusal(gesso_sample(trained.model, tmp_path / "out.png", "--adapter", tmp_path / "other.safetensors", status=2), words)
    assert not (tmp_path / "out.png").exists()


@pytest.mark.parametrize(
    ("words", "expected"),
    [(["--size", "100x64"], "96x64"), (["--size", "big"], "1024x768"), (["--sampler", "ddim"], "euler"), (["--steps", 0], "--steps"), (["--max-tokens", 600], "512")],
)
def test_bad_options_are_refused(standins, tmp_path, words, expected):
    refusal(gesso_sample(standins["flux1-dev"], tmp_path / "out.png", *words, status=2), expected)
