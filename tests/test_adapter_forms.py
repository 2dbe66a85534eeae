"""Adapters in the keys of other trainers. Each must draw what its update draws when it is merged into the weights."""

import functools

import pytest
import torch
from diffusers.utils import convert_state_dict_to_kohya
from parity import PICTURE, PROMPT, assert_same, difference, gesso_sample, our_picture, their_picture
from peft import LoKrConfig, LoraConfig, get_peft_model
from peft.utils import get_peft_model_state_dict
from PIL import Image
from safetensors.torch import save_file
from support import Project, read_tensors, refusal

from tools.reference.families import load_reference

RANK, ALPHA = 2, 3
ATTENTION = "down_blocks.1.attentions.0.transformer_blocks.0.attn1"
# By what they test: the model, the part, and some layers. FLUX.1's have q and v but no k, and the swapped modulation.
DECLARED = {
    "split": (
        "flux1-dev",
        "transformer",
        [
            "transformer_blocks.0.attn.to_q",
            "transformer_blocks.0.attn.to_v",
            "single_transformer_blocks.1.proj_mlp",
            "norm_out.linear",
        ],
    ),
    "unet": ("sdxl-base", "unet", [f"{ATTENTION}.to_q", f"{ATTENTION}.to_v", f"{ATTENTION}.to_out.0"]),
    "clip": ("sdxl-base", "text_encoder", ["encoder.layers.0.self_attn.v_proj", "encoder.layers.1.self_attn.out_proj"]),
    "projection": ("sd3-medium", "text_encoder", ["text_projection"]),
    "t5": ("flux1-dev", "text_encoder_2", ["encoder.block.0.layer.0.SelfAttention.v"]),
}
FUSED = ["double_blocks.0.img_attn.qkv", "double_blocks.1.txt_attn.proj", "single_blocks.0.linear2"]
ORIGINAL = {
    "fused": ("flux1-dev", [*FUSED, "final_layer.adaLN_modulation.1"]),
    "xlabs": ("flux1-dev", [*FUSED, "single_blocks.1.linear1"]),
    "flux2": ("flux2-klein-base-4b", [*FUSED, "double_blocks.0.img_mlp.0", "final_layer.adaLN_modulation.1"]),
}


def update_of(kind, weight):
    """Random tensors by kohya's suffixes, and the weight as LyCORIS (LoKr) or ComfyUI merges it."""
    out, size = weight.shape
    if kind == "lokr":
        left, down, up = torch.randn(2, 4), torch.randn(RANK, size // 4) / size**0.5, torch.randn(out // 2, RANK)
        tensors = {"lokr_w1": left, "lokr_w2_a": up, "lokr_w2_b": down, "alpha": torch.tensor(ALPHA)}
        return tensors, weight + torch.kron(left, up @ down) * ALPHA / RANK
    down, up = torch.randn(RANK, size) / size**0.5, torch.randn(out, RANK)
    tensors = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(ALPHA)}
    merged = weight + up @ down * ALPHA / RANK
    if kind == "lora":
        return tensors, merged
    lengths = merged.norm(dim=0, keepdim=True) if kind == "dora_in" else weight.norm(dim=1, keepdim=True)
    magnitude = lengths * (torch.rand_like(lengths) + 0.5)
    return tensors | {"dora_scale": magnitude}, merged * magnitude / lengths


@pytest.fixture(scope="module")
def case(standin, tmp_path_factory):
    """Gives a model, its layers' updates, and the picture of the merged model."""

    @functools.cache
    def make(layers, kind):
        release, folder, updates = (DECLARED | ORIGINAL)[layers][0], tmp_path_factory.mktemp("case"), {}
        model = standin(release, "TINY" if layers in DECLARED else "SINGLE_FILE")
        torch.manual_seed(0)
        if layers in DECLARED:
            reference = load_reference(model)
            before, network = their_picture(reference), getattr(reference.pipeline, DECLARED[layers][1])
            for path in DECLARED[layers][2]:
                weight = network.get_submodule(path).weight
                updates[path], weight.data = update_of(kind, weight.data)
            after = their_picture(reference)
        else:
            file, parts = Project(folder, model).single_file()
            before, weights = their_picture(load_reference(model)), read_tensors(file)
            for path in ORIGINAL[layers][1]:
                rows = weights[f"{path}.weight"][: 3 * 256 if path.endswith("linear1") else None]
                updates[path], rows[:] = update_of(kind, rows)
            save_file(weights, file)
            after = our_picture(file, folder, settings=parts)
        assert difference(before, after).max() > 3
        return model, updates, after

    return make


def in_form(updates, prefix, down="lora_down.weight", up="lora_up.weight", *, alpha=True, path_of=str):
    """After an underscore, the path has underscores too. Without alpha, the scale is in the up matrix."""
    tensors = {}
    for path, own in updates.items():
        stem = prefix + (path_of(path).replace(".", "_") if prefix.endswith("_") else path_of(path))
        for suffix, tensor in own.items():
            name = {"lora_down.weight": down, "lora_up.weight": up}.get(suffix, suffix)
            if alpha or suffix != "alpha":
                tensors[f"{stem}.{name}"] = tensor * (ALPHA / RANK if name == up and not alpha else 1)
    return tensors


def xlabs(path):
    for layer, name in (
        ("img_attn.qkv", "qkv_lora1"),
        ("txt_attn.proj", "proj_lora2"),
        ("linear1", "qkv_lora"),
        ("linear2", "proj_lora"),
    ):
        path = path.replace(layer, f"processor.{name}")
    return path


def processor(path):
    return path.removesuffix(".0").replace(".to_", ".processor.to_") + "_lora"


PEFT = {"down": "lora_A.weight", "up": "lora_B.weight", "alpha": False}
BARE = {"down": "down.weight", "up": "up.weight", "alpha": False}
FORMS = {
    "sd-scripts": ("fused", "lora", "lora_unet_", {}),
    "ai-toolkit": ("fused", "lora", "diffusion_model.", PEFT),
    "ai-toolkit's FLUX.2": ("flux2", "lora", "diffusion_model.", PEFT),
    "for ComfyUI": ("fused", "lora", "diffusion_model.", {}),
    "fal": ("fused", "lora", "base_model.model.", PEFT),
    "Black Forest Labs": ("fused", "lora", "", PEFT),
    "ai-toolkit's LoKr": ("fused", "lokr", "diffusion_model.", {}),
    "fused DoRA by inputs": ("fused", "dora_in", "lora_unet_", {}),
    "XLabs": ("xlabs", "lora", "", BARE | {"path_of": xlabs}),
    "OneTrainer": ("split", "lora", "lora_transformer_", {}),
    "PEFT with alphas": ("split", "lora", "transformer.", PEFT | {"alpha": True}),
    "DiffSynth": (
        "split",
        "lora",
        "",
        {"down": "lora_A.default.weight", "up": "lora_B.default.weight", "alpha": False},
    ),
    "kohya's prefix on diffusers' names": ("split", "lora", "lora_unet_", {}),
    "with a last underscore": ("split", "lora", "lora_unet_", {"path_of": "{}.".format}),
    "PEFT's wrapper after the prefix": ("split", "lora", "transformer.base_model.model.", PEFT),
    "SimpleTuner's LoKr": ("split", "lokr", "lycoris_", {}),
    "split DoRA by outputs": ("split", "dora_out", "lora_transformer_", {}),
    "OneTrainer's DoRA": ("split", "dora_in", "lora_transformer_", {}),
    "diffusers to kohya": ("unet", "lora", "lora_unet_", {}),
    "diffusers' scripts": (
        "unet",
        "lora",
        "unet.",
        {"down": "lora.down.weight", "up": "lora.up.weight", "alpha": False},
    ),
    "the prefix twice": ("unet", "lora", "unet.unet.", PEFT),
    "diffusers in 2023": ("unet", "lora", "unet.", BARE | {"path_of": processor}),
    "diffusers' CLIP": (
        "clip",
        "lora",
        "text_encoder.text_model.",
        {"down": "lora_linear_layer.down.weight", "up": "lora_linear_layer.up.weight", "alpha": False},
    ),
    "sd-scripts' CLIP": ("clip", "lora", "lora_te1_text_model_", {}),
    "OneTrainer's projection": ("projection", "lora", "lora_te1_", {}),
    "sd-scripts' T5": ("t5", "lora", "lora_te3_", {}),
    "OneTrainer's T5": ("t5", "lora", "lora_te2_", {}),
    "ComfyUI's T5": ("t5", "lora", "text_encoders.t5xxl.transformer.", {}),
}


def saved(folder, tensors):
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "adapter.safetensors")
    return folder / "adapter.safetensors"


@pytest.mark.parametrize("form", FORMS)
def test_each_form_draws_its_update(case, tmp_path, form):
    layers, kind, prefix, options = FORMS[form]
    model, updates, expected = case(layers, kind)
    assert_same(
        our_picture(model, tmp_path, "--adapter", saved(tmp_path, in_form(updates, prefix, **options))), expected
    )


def assert_carries_on(folder, model, file, kind, expected, **more):
    """With next to no rate, the run's sample and its export draw what the file does. Its gradients are real."""
    project = Project(folder, model)
    settings = {"adapter.name": kind, "adapter.init_from": file, "optimizer.lr": 1e-9, "sample.prompts": [PROMPT]}
    assert project.train(PICTURE | settings | {"train.steps": 1} | more)[0]["grad_norm"] > 0
    assert_same(Image.open(project.run / "samples/cat-000001-1.png"), expected)
    assert_same(our_picture(model, folder, "--adapter", project.run / "exports/cat-000001.safetensors"), expected)


@pytest.mark.parametrize("form", ["XLabs", "SimpleTuner's LoKr", "split DoRA by outputs", "OneTrainer's DoRA"])
def test_training_goes_on_from_a_form_that_gesso_does_not_write(case, tmp_path, form):
    layers, kind, prefix, options = FORMS[form]
    model, updates, expected = case(layers, kind)
    assert_carries_on(tmp_path, model, saved(tmp_path, in_form(updates, prefix, **options)), kind[:4], expected)


def test_training_goes_on_without_the_layers_of_t5_and_says_so(case, tmp_path):
    model, updates, expected = case("split", "lora")
    file = saved(tmp_path, in_form(updates, "lora_transformer_") | in_form(case("t5", "lora")[1], "lora_te2_"))
    assert_carries_on(tmp_path, model, file, "lora", expected)
    assert "has layers in text_encoder_2, which Gesso does not train" in (tmp_path / "run/train.log").read_text()


def test_a_dora_as_diffusers_converts_it_to_kohyas_form(standin, tmp_path):
    reference = load_reference(standin("sdxl-base"))
    torch.manual_seed(0)
    reference.denoiser.add_adapter(LoraConfig(r=4, lora_alpha=4, use_dora=True, target_modules=DECLARED["unet"][2]))
    for name, parameter in reference.denoiser.named_parameters():
        if "lora_" in name:
            parameter.data += 0.5 * torch.randn_like(parameter)
    tensors = {f"unet.{name}": tensor for name, tensor in get_peft_model_state_dict(reference.denoiser).items()}
    file = saved(tmp_path, convert_state_dict_to_kohya(tensors))
    assert_same(our_picture(standin("sdxl-base"), tmp_path, "--adapter", file), their_picture(reference))


LORA = {"r": 4, "lora_alpha": 3, "alpha_pattern": {"^transformer_blocks.0.*_v": 9, "to_v": 1}, "use_rslora": True}


@pytest.mark.parametrize(
    ("config", "saver"),
    [
        (LoraConfig(**LORA), "peft"),
        (LoraConfig(**LORA), "diffusers"),
        (LoraConfig(**LORA, use_dora=True), "peft"),
        (LoKrConfig(r=8, alpha=3, rank_pattern={"proj_mlp": 2}), "peft"),
    ],
)
def test_the_scale_is_in_pefts_config(standin, tmp_path, config, saver):
    model = standin("flux1-dev")
    reference, config.target_modules = load_reference(model), DECLARED["split"][2]
    torch.manual_seed(0)
    wrapped = get_peft_model(reference.denoiser, config) if saver == "peft" else reference.denoiser.add_adapter(config)
    for name, parameter in reference.denoiser.named_parameters():
        if "lora_" in name or "lokr_" in name:
            parameter.data += 0.2 * torch.randn_like(parameter)
    if saver == "peft":
        save_file(get_peft_model_state_dict(wrapped), tmp_path / "adapter_model.safetensors")
        config.save_pretrained(tmp_path)
    else:
        reference.denoiser.save_lora_adapter(tmp_path)
    [file] = tmp_path.glob("*.safetensors")
    assert_same(our_picture(model, tmp_path, "--adapter", file), their_picture(reference))
    if saver == "peft":
        (tmp_path / "adapter_config.json").write_text('{"r": ')
        refusal(gesso_sample(model, tmp_path / "out.png", "--adapter", file, status=2), "PEFT config", "damaged")


def test_biases_norms_and_embeddings_as_comfyui_and_lycoris_save_them(standin, tmp_path):
    model = standin("sdxl-base")
    reference, tensors = load_reference(model), {"bundle_emb.mochi.clip_l": torch.ones(1, 16)}
    clip, unet, stem = (
        reference.pipeline.text_encoder,
        reference.denoiser,
        "text_encoders.clip_l.transformer.text_model.",
    )
    torch.manual_seed(0)
    for key, parameter in {
        f"{stem}encoder.layers.0.mlp.fc1.diff_b": clip.encoder.layers[0].mlp.fc1.bias,
        f"{stem}encoder.layers.0.layer_norm2.diff": clip.encoder.layers[0].layer_norm2.weight,
        "lora_unet_input_blocks_3_1_norm.w_norm": unet.down_blocks[1].attentions[0].norm.weight,
        "lora_unet_input_blocks_3_1_norm.b_norm": unet.down_blocks[1].attentions[0].norm.bias,
    }.items():
        tensors[key] = torch.randn_like(parameter)
        parameter.data += tensors[key]
    for path in ("encoder.layers.0.mlp.fc1", "embeddings.position_embedding"):
        weight = clip.get_submodule(path).weight
        own, weight.data = update_of("lora", weight.data)
        tensors |= in_form({path: own}, stem)
    unread = {"text_projection": update_of("lora", torch.eye(16))[0]}  # ComfyUI gives every CLIP one
    tensors |= in_form(unread, stem.removesuffix("text_model."))
    file, expected = saved(tmp_path, tensors), their_picture(reference)
    printed = gesso_sample(model, tmp_path / "out.png", "--adapter", file, "--size", "64x64", "--steps", 1).stderr
    assert "bundle_emb.mochi" in printed
    assert_same(our_picture(model, tmp_path, "--adapter", file), expected)
    assert_same(our_picture(model, tmp_path, "--adapter", file, "--strength", 0), their_picture(load_reference(model)))
    assert_carries_on(tmp_path, model, file, "lora", expected, **{"adapter.text_encoders": True})


LINEAR, CONVOLUTION = "lora_unet_time_embed_0", "lora_unet_input_blocks_1_0_in_layers_2"
SOUND = {f"{LINEAR}.lora_down.weight": torch.ones(2, 8), f"{LINEAR}.lora_up.weight": torch.ones(32, 2)}


@pytest.mark.parametrize(
    ("tensors", "words"),
    [
        (
            {
                f"{CONVOLUTION}.lora_down.weight": torch.ones(2, 8, 3, 3),
                f"{CONVOLUTION}.lora_up.weight": torch.ones(8, 2, 1, 1),
                f"{CONVOLUTION}.dora_scale": torch.ones(8, 1, 1, 1),
            },
            "on convolutions of another kind",
        ),
        ({f"{LINEAR}.hada_w1_a": torch.ones(32, 2)}, "does not fit"),
        ({f"{CONVOLUTION}.lokr_t2": torch.ones(2, 2, 3, 3)}, "a LoKr with convolutions"),
        ({f"{LINEAR}.diff": torch.ones(32, 9)}, "does not fit"),
        (SOUND | {f"{LINEAR}.lora_up.weight": torch.full((32, 2), torch.nan)}, "NaN"),
        (
            SOUND | {name.replace(LINEAR, "unet.time_embedding.linear_1"): 2 * one for name, one in SOUND.items()},
            "same rows",
        ),
        (SOUND | {"lora_unet_other.lora_down.weight": torch.ones(2, 8)}, "lora_unet_other.lora_down.weight"),
        ({}, "no adapter for any layer"),
    ],
)
def test_other_kinds_are_refused_by_name(standin, tmp_path, tensors, words):
    file = saved(tmp_path, tensors)
    refusal(gesso_sample(standin("sdxl-base"), tmp_path / "out.png", "--adapter", file, status=2), file, words)
