"""Checkpoints in the original layouts. diffusers' converters judge the mapping."""

import json
import shutil

import pytest
import torch
from axes import FAMILIES
from diffusers.loaders import single_file_utils as converters
from parity import PICTURE, PROMPT, TOKENS, assert_same, check_encoders, difference, our_picture, their_picture
from PIL import Image
from safetensors.torch import load_file, save_file
from support import Project, read_tensors

from tools.reference.families import load_reference
from tools.standin import sizes
from tools.standin.releases import RELEASES, write_standin


def weights_file(folder):
    [file] = folder.glob("*.safetensors")
    return file


def assert_equal(converted, folder):
    expected = load_file(weights_file(folder))
    assert converted.keys() == expected.keys()
    assert [name for name, tensor in expected.items() if not tensor.equal(converted[name])] == []


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def test_diffusers_converts_our_sdxl_file_to_the_folder(standin, tmp_path):
    model = standin("sdxl-base", "SINGLE_FILE")
    file, _ = Project(tmp_path, model).single_file()
    assert_equal(converters.convert_ldm_unet_checkpoint(read_tensors(file), config_of(model / "unet")), model / "unet")
    assert_equal(converters.convert_ldm_vae_checkpoint(read_tensors(file), config_of(model / "vae")), model / "vae")
    assert_equal(converters.convert_ldm_clip_checkpoint(read_tensors(file)), model / "text_encoder")
    encoder = load_reference(model).pipeline.text_encoder_2
    assert_equal(
        converters.convert_open_clip_checkpoint(encoder, read_tensors(file), "conditioner.embedders.1.model."),
        model / "text_encoder_2",
    )


@pytest.mark.parametrize("release", ["sd3-medium", "sd3.5-medium", "flux1-dev", "flux2-dev", "flux2-klein-4b"])
def test_diffusers_converts_our_transformer_to_the_folder(standin, tmp_path, release):
    if release == "flux1-dev":  # this converter has the real width written into it
        model = write_standin(
            tmp_path / "model",
            release,
            sizes.TINY | {"flux1": sizes.real(release, (1, 1))["flux1"]},
            dtype=torch.bfloat16,
        )
    else:
        model = standin(release, "SINGLE_FILE")
    tensors = load_file(Project(tmp_path, model).single_file()[0])
    family = release[:5].replace("flux1", "flux") if release.startswith("flux") else "sd3"
    convert = getattr(converters, f"convert_{family}_transformer_checkpoint_to_diffusers")
    assert_equal(
        convert({name: tensor for name, tensor in tensors.items() if not name.startswith("first_stage")}),
        model / "transformer",
    )


def test_diffusers_converts_our_sd15_file_to_the_folder(standin, tmp_path):
    model = standin("sd1.5", "SINGLE_FILE")
    file, _ = Project(tmp_path, model).single_file()
    assert_equal(converters.convert_ldm_unet_checkpoint(read_tensors(file), config_of(model / "unet")), model / "unet")
    assert_equal(converters.convert_ldm_clip_checkpoint(read_tensors(file)), model / "text_encoder")


@pytest.mark.parametrize(("release", "family"), [("z-image", "z_image"), ("krea2-raw", "krea2"), ("anima", "cosmos")])
def test_diffusers_converts_the_families_with_a_qwen_encoder(standin, tmp_path, release, family):
    model = standin(release, "SINGLE_FILE")
    tensors = read_tensors(Project(tmp_path, model).single_file()[0])
    if release == "anima":
        inner = [name for name in tensors if name.startswith("net.llm_adapter.")]
        assert_equal({name.split(".", 2)[2]: tensors.pop(name) for name in inner}, model / "text_conditioner")
    assert_equal(
        getattr(converters, f"convert_{family}_transformer_checkpoint_to_diffusers")(tensors), model / "transformer"
    )


def test_the_qwen_image_vae_under_wans_names(tmp_path):
    """diffusers' converter, which has the real depth written into it, says what each of those names stands for."""
    model = write_standin(tmp_path / "model", "qwen-image", sizes.SINGLE_FILE | {"qwen_vae": {"base_dim": 4}})
    layers = ("residual.0.gamma", "residual.3.gamma", "norm.gamma")
    layers += tuple(
        f"{layer}.{kind}"
        for layer in ("residual.2", "residual.6", "shortcut", "to_qkv", "proj", "resample.1", "time_conv")
        for kind in ("weight", "bias")
    )
    stages = [f"{half}.middle.{index}" for half in ("encoder", "decoder") for index in range(3)]
    stages += [f"{run}.{index}" for run in ("encoder.downsamples", "decoder.upsamples") for index in range(15)]
    ends = ("conv1", "conv2", "encoder.conv1", "decoder.conv1", "encoder.head.2", "decoder.head.2")
    names = [f"{stage}.{layer}" for stage in stages for layer in layers] + [
        "encoder.head.0.gamma",
        "decoder.head.0.gamma",
    ]
    names += [f"{end}.{kind}" for end in ends for kind in ("weight", "bias")]
    ours, original = read_tensors(weights_file(model / "vae")), {}
    for name in names:
        for converted in converters.convert_wan_vae_to_diffusers({name: None}):
            if converted in ours:
                original[name] = ours.pop(converted)
    assert not ours
    save_file(original, tmp_path / "vae.safetensors")
    project = Project(tmp_path, model)
    file, parts = project.single_file()
    settings = parts | {"model.vae": tmp_path / "vae.safetensors"}
    assert_same(our_picture(file, tmp_path, settings=settings), their_picture(load_reference(model)))
    check_encoders(model, project.probe("batches", settings | {"model.path": file, "model.max_tokens": TOKENS}))


@pytest.mark.parametrize(
    ("release", "base", "turbo"),
    [
        ("z-image", "Z-Image base", "Z-Image Turbo"),
        ("krea2-raw", "Krea 2 Raw", "Krea 2 Turbo"),
        ("anima", "Anima", "Anima Turbo"),
    ],
)
def test_the_plan_shows_whether_a_file_is_taken_for_turbo(standin, tmp_path, release, base, turbo):
    project = Project(tmp_path, standin(release, "SINGLE_FILE"))
    file, parts = project.single_file()
    settings = parts | {"model.path": file.rename(tmp_path / "some_Turbo_bf16.safetensors")}
    unstated = project.gesso("plan", "--json", settings=settings)
    assert json.loads(unstated.stdout)["model"] == base
    assert unstated.stderr.count("model.distilled = true") == 1
    assert project.plan(settings | {"model.distilled": True})["model"] == turbo
    project.refuses("model.distilled", "folder", settings={"model.distilled": True})


@pytest.mark.parametrize(
    ("release", "words"),
    [("z-image", "it is Qwen3-VL"), ("flux2-klein-4b", "it is Qwen3-VL"), ("krea2-raw", "it may be Qwen3,")],
)
def test_the_other_qwen3_gets_a_warning(standin, tmp_path, release, words):
    project = Project(tmp_path, standin(release, "SINGLE_FILE"))
    own, other = weights_file(project.model / "text_encoder"), tmp_path / "other.safetensors"
    tensors = load_file(own)
    text = {name: tensor for name, tensor in tensors.items() if "visual." not in name}
    save_file(text if len(text) < len(tensors) else text | {"model.visual.pos_embed.weight": torch.ones(2, 2)}, other)
    assert "vision tower" not in project.gesso("plan", settings={"model.llm": own}).stderr
    assert project.gesso("plan", settings={"model.llm": other}).stderr.count(words) == 1


@pytest.mark.parametrize("release", [name for name in RELEASES if "9b" not in name])
def test_a_single_file_gives_its_twins_picture(standin, tmp_path, release):
    """The other parts are bare files too, so every config is inferred from shapes."""
    model = standin(release, "SINGLE_FILE")
    file, parts = Project(tmp_path, model).single_file()
    settings = {
        key: weights_file(folder) if "tokenizers" not in key else folder
        for key, folder in parts.items()
        if folder.exists()
    }
    settings |= {"model.distilled": True} if release == "flux2-klein-4b" or "turbo" in release else {}
    assert_same(
        our_picture(file.rename(file.with_suffix(".sft")), tmp_path, settings=settings), our_picture(model, tmp_path)
    )


def test_an_all_in_one_file_of_flux1(standin, tmp_path):
    model = standin("flux1-dev", "SINGLE_FILE")
    file, _ = Project(tmp_path, model).single_file()
    sources = {
        "model.diffusion_model.": file,
        "vae.": weights_file(model / "vae"),
        "text_encoders.clip_l.transformer.": weights_file(model / "text_encoder"),
        "text_encoders.t5xxl.transformer.": weights_file(model / "text_encoder_2"),
    }
    save_file(
        {prefix + name: tensor for prefix, source in sources.items() for name, tensor in read_tensors(source).items()},
        file,
    )
    assert_same(our_picture(file, tmp_path, settings={"model.tokenizers": model}), our_picture(model, tmp_path))


@pytest.mark.parametrize("scale_name", [None, "scale_weight", "weight_scale"])
def test_fp8_gives_the_picture_of_the_widened_weights(standin, tmp_path, scale_name):
    file, parts = Project(tmp_path, standin("flux1-dev", "SINGLE_FILE")).single_file()
    small, wide = read_tensors(file), read_tensors(file)
    for name in [name for name, tensor in wide.items() if tensor.dim() == 2]:
        scale = wide[name].abs().max() / 448 if scale_name else 1
        small[name] = (wide[name] / scale).to(torch.float8_e4m3fn)
        wide[name] = small[name].float() * scale
        if scale_name:
            small[name.removesuffix("weight") + scale_name] = scale
    save_file(
        small | ({"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)} if scale_name == "scale_weight" else {}),
        tmp_path / "fp8.safetensors",
    )
    save_file(wide, file)
    assert_same(
        our_picture(tmp_path / "fp8.safetensors", tmp_path, settings=parts), our_picture(file, tmp_path, settings=parts)
    )


@pytest.mark.parametrize("release", ["sdxl-v-prediction", *FAMILIES[1:]])
def test_a_full_fine_tune_of_a_single_file_is_exported_in_both_layouts(standin, tmp_path, release):
    project = Project(tmp_path, standin(release, "SINGLE_FILE"))
    file, parts = project.single_file()
    settings = {
        "model.path": file,
        "adapter.name": "none",
        "output.single_file": True,
        "sample.prompts": [PROMPT],
        "train.steps": 1,
    }
    project.train(PICTURE | parts | settings)
    drawn = Image.open(project.run / "samples/cat-000001-1.png")
    assert_same(their_picture(load_reference(project.run / "exports/cat-000001")), drawn)
    assert_same(our_picture(project.run / "exports/cat-000001.safetensors", tmp_path, settings=parts), drawn)


def test_a_replacement_vae_is_used_and_exported(standin, tmp_path):
    project = Project(tmp_path, standin("sd3-medium"))
    other = shutil.copytree(project.model, tmp_path / "other")
    vae = weights_file(other / "vae")
    save_file({name: tensor * 1.1 for name, tensor in read_tensors(vae).items()}, vae)
    settings = PICTURE | {"adapter.name": "none", "train.steps": 1}
    stock = project.train(settings | {"output.dir": "stock"})[0]["loss"]
    expected = project.train(settings | {"output.dir": "expected", "model.path": other})[0]["loss"]
    assert project.train(settings | {"model.vae": vae})[0]["loss"] == expected != stock
    assert_equal(load_file(vae), project.run / "exports/cat-000001/vae")
    picture = our_picture(project.model, tmp_path, settings={"model.vae": vae})
    assert_same(picture, their_picture(load_reference(other)))
    assert difference(picture, our_picture(project.model, tmp_path)).mean() > 1


UNET = {"model.diffusion_model.input_blocks.0.0.weight": (8, 4, 3, 3)}
SDXL = UNET | {"model.diffusion_model.label_emb.0.0.weight": (8, 2816)}


@pytest.mark.parametrize(
    ("contents", "words"),
    [
        (b"GGUF\x01\0\0\0" + bytes(64), "GGUF of version 1"),
        (None, "pickle"),
        ({"distilled_guidance_layer.in_proj.weight": (2, 2)}, "Chroma"),
        (
            UNET | {"model.diffusion_model.middle_block.1.transformer_blocks.0.attn2.to_k.weight": (8, 1024)},
            "Stable Diffusion 2",
        ),
        ({"model.diffusion_model.input_blocks.0.0.weight": (8, 7, 3, 3)}, "upscaler"),
        (SDXL | {"edm_mean": (4,)}, "EDM"),
        (SDXL | {"model.diffusion_model.label_emb.0.0.weight": (8, 2560)}, "refiner"),
        (SDXL | {"model.diffusion_model.out.2.weight.absmax": (4,)}, "NF4"),
        ({"blocks.0.mixer.weight": (2, 2)}, "architecture is unknown"),
    ],
)
def test_other_files_are_refused_by_name(project, contents, words):
    file = project.folder / "model.safetensors"
    if contents is None:
        torch.save({"weight": torch.ones(2)}, file)
    elif isinstance(contents, bytes):
        file.write_bytes(contents)
    else:
        save_file({name: torch.ones(shape) for name, shape in contents.items()}, file)
    project.refuses(file, words, settings={"model.path": file})


def test_a_missing_part_or_tokenizer_says_which_key_to_set(standin, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    project = Project(tmp_path, standin("flux1-dev", "SINGLE_FILE"))
    file, parts = project.single_file()
    for missing in parts:
        project.refuses(
            missing, settings={key: value for key, value in parts.items() if key != missing} | {"model.path": file}
        )
