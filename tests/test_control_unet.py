"""ControlNets for SD 1.5 and SDXL, and SDXL's T2I-Adapters, against diffusers."""

import json
import re
import shutil

import diffusers
import pytest
import torch
from diffusers.loaders.single_file_utils import convert_controlnet_checkpoint
from parity import assert_same, difference, gesso_sample, our_picture, their_picture
from safetensors.torch import save_file
from support import PROBE, Project, call, read_tensors, refusal, release_data
from tasks import ONE_STEP, add_partners, check_run
from unet_tasks import UNETS, WEIGHTS, WITH_INPUTS, change_json, check_step, input_image, reference_of

from tools.programs import set_flags
from tools.standin.folder import randomise_constants

CASES = [("sd1.5", "controlnet"), ("sdxl-base", "controlnet"), ("sdxl-base", "t2i_adapter")]


def controlled(model, kind, folder):
    project = Project(folder, model)
    add_partners(project, "before")
    return project, WITH_INPUTS | {"adapter.name": kind}


def new_network(unet, kind, **changes):
    """As diffusers' training scripts make it."""
    torch.manual_seed(0)
    if kind == "t2i_adapter":
        widths = unet.config.block_out_channels
        sizes = {"channels": [*widths, widths[-1]], "downscale_factor": 16, "adapter_type": "full_adapter_xl"}
        return diffusers.T2IAdapter(**sizes | changes)
    network = diffusers.ControlNetModel.from_unet(unet)
    if not changes:
        return network
    config = {key: value for key, value in network.config.items() if not key.startswith("_")}
    return diffusers.ControlNetModel(**config | changes)


def published(model, kind, folder, **changes):
    network = new_network(diffusers.UNet2DConditionModel.from_pretrained(model / "unet"), kind, **changes)
    randomise_constants(network)
    network.save_pretrained(folder)
    return network


def steered_picture(model, network, image, scale=1.0):
    if isinstance(network, diffusers.T2IAdapter):
        reference = reference_of(model, diffusers.StableDiffusionXLAdapterPipeline, adapter=network)
        return their_picture(reference, image=image, adapter_conditioning_scale=scale)
    xl = network.config.addition_embed_type is not None
    pipeline = diffusers.StableDiffusionXLControlNetPipeline if xl else diffusers.StableDiffusionControlNetPipeline
    reference = reference_of(model, pipeline, controlnet=network)
    return their_picture(reference, image=image, controlnet_conditioning_scale=scale)


@pytest.mark.parametrize(("release", "kind"), CASES)
def test_loss_and_gradients(standin, tmp_path, release, kind):
    project, settings = controlled(standin(release), kind, tmp_path)
    reference = reference_of(project.model)
    network = new_network(reference.denoiser, kind).requires_grad_()

    def twins_of(weights):
        twins = {f"side_network.{name}": [parameter] for name, parameter in network.named_parameters()}
        for name, [parameter] in twins.items():
            parameter.data.copy_(weights[name].view_as(parameter))
        return twins

    def arguments_of(batch, given, named):
        control = (batch["pixels.0"] + 1) / 2
        if kind == "t2i_adapter":
            return given, named | {"down_intrablock_additional_residuals": network(control)}
        down, middle = network(*given, control, return_dict=False, **named)
        return given, named | {"down_block_additional_residuals": down, "mid_block_additional_residual": middle}

    check_step(project, ONE_STEP | settings, reference, twins_of, arguments_of)


@pytest.mark.covering
@pytest.mark.parametrize(("release", "kind"), CASES)
def test_the_export_gives_the_pipelines_picture(standin, tmp_path, release, kind):
    project, settings = controlled(standin(release), kind, tmp_path)
    project.train(settings | {"train.steps": 3, "optimizer.lr": 0.02})
    export = project.run / "exports/cat-000003"
    model_class = diffusers.T2IAdapter if kind == "t2i_adapter" else diffusers.ControlNetModel
    network, loading = model_class.from_pretrained(export, output_loading_info=True, torch_dtype=torch.float32)
    assert not any(loading.values())
    image, file = input_image(tmp_path)
    picture = our_picture(project.model, tmp_path, "--controlnet", export, "--image", file, "--strength", 0.8)
    assert_same(picture, steered_picture(project.model, network, image, 0.8))
    assert difference(picture, our_picture(project.model, tmp_path)).mean() > 1


def test_a_controlnet_starts_as_diffusers_does_or_from_a_published_one(standin, tmp_path):
    project, settings = controlled(standin("sdxl-base"), "controlnet", tmp_path)
    settings |= {"train.steps": 1, "optimizer.lr": 1e-12, "output.dtype": "fp32"}
    project.train(settings)
    ours = read_tensors(project.run / "exports/cat-000001" / WEIGHTS)
    for name, tensor in new_network(reference_of(project.model).denoiser, "controlnet").state_dict().items():
        if name.startswith("controlnet_cond_embedding") and tensor.any():
            assert ours[name].std() == pytest.approx(tensor.std().item(), rel=0.5), name
        else:
            assert torch.allclose(ours[name], tensor, atol=1e-9), name

    network = published(project.model, "controlnet", tmp_path / "published", global_pool_conditions=True)
    project.train(settings | {"adapter.init_from": tmp_path / "published", "output.dir": "continued"})
    continued = diffusers.ControlNetModel.from_pretrained(tmp_path / "continued/exports/cat-000001")
    assert continued.config.global_pool_conditions
    torch.testing.assert_close(continued.state_dict(), network.state_dict())


SMALL = {"transformer_layers_per_block": (0, 0, 0), "down_block_types": ("DownBlock2D",) * 3}


@pytest.mark.parametrize(
    ("kind", "path", "changes"),
    [
        ("controlnet", "published", {"global_pool_conditions": True, "controlnet_conditioning_channel_order": "bgr"}),
        ("controlnet", "lone.safetensors", SMALL | {"conditioning_embedding_out_channels": (4, 8, 12, 20)}),
        ("t2i_adapter", "lone.safetensors", {"num_res_blocks": 3}),
    ],
)
def test_published_variants(standin, tmp_path, kind, path, changes):
    model = standin("sdxl-base")
    network = published(model, kind, tmp_path / "published", **changes)
    save_file(network.state_dict(), tmp_path / "lone.safetensors")
    image, file = input_image(tmp_path)
    picture = our_picture(model, tmp_path, "--controlnet", tmp_path / path, "--image", file)
    assert_same(picture, steered_picture(model, network, image))


def test_a_t2i_adapter_for_grey_images(standin, tmp_path):
    model = standin("sdxl-base")
    network = published(model, "t2i_adapter", tmp_path / "published", in_channels=1)
    image, file = input_image(tmp_path)
    image.convert("L").save(file)
    picture = our_picture(model, tmp_path, "--controlnet", tmp_path / "published", "--image", file)
    assert_same(picture, steered_picture(model, network, image.convert("L")))


def in_the_original_layout(network):
    """diffusers' converter says what each of the original names stands for."""
    layers = ["in_layers.0", "in_layers.2", "emb_layers.1", "out_layers.0", "out_layers.3", "skip_connection"]
    ours = network.state_dict()
    inner = {found[1] for name in ours if (found := re.search(r"attentions\.0\.(.*)\.\w+$", name))}
    places = len(network.controlnet_down_blocks)
    paths = ["time_embed.0", "time_embed.2", "label_emb.0.0", "label_emb.0.2", "input_blocks.0.0", "middle_block_out.0"]
    paths += [f"input_hint_block.{2 * index}" for index in range(8)] + [f"zero_convs.{i}.0" for i in range(places)]
    paths += [f"middle_block.{index}.{layer}" for index in (0, 2) for layer in layers]
    paths += [f"middle_block.1.{layer}" for layer in inner]
    for place in range(1, places):
        own = ["0.op"] if place % 2 == 0 else [f"0.{layer}" for layer in layers] + [f"1.{layer}" for layer in inner]
        paths += [f"input_blocks.{place}.{layer}" for layer in own]
    names = {f"{path}.{kind}": f"{path}.{kind}" for path in paths for kind in ("weight", "bias")}
    original_names = convert_controlnet_checkpoint(names, network.config)
    if network.config.addition_embed_type:  # which the converter leaves out
        for ours_path, path in (("add_embedding.linear_1", "0.0"), ("add_embedding.linear_2", "0.2")):
            original_names |= {f"{ours_path}.{kind}": f"label_emb.{path}.{kind}" for kind in ("weight", "bias")}
    return {f"control_model.{original_names[name]}": tensor for name, tensor in ours.items()}


@pytest.mark.parametrize("release", UNETS)
def test_a_controlnet_in_the_original_layout(standin, tmp_path, release):
    network = published(standin(release), "controlnet", tmp_path / "published")
    save_file(in_the_original_layout(network), tmp_path / "control.safetensors")
    image, file = input_image(tmp_path)
    picture = our_picture(standin(release), tmp_path, "--controlnet", tmp_path / "control.safetensors", "--image", file)
    assert_same(picture, steered_picture(standin(release), network, image))


@pytest.mark.parametrize(("release", "kind"), CASES)
def test_a_new_one_for_the_real_release_has_diffusers_tensors(tmp_path, release, kind):
    project, settings = controlled(release_data(f"releases/{release}"), kind, tmp_path)
    lines = call(PROBE, "tensors", "plan", project.config, *set_flags(settings)).stdout.splitlines()
    ours = {
        name: json.loads(shape) for part, name, shape in (line.split("\t") for line in lines) if part == "side_network"
    }
    with torch.device("meta"):
        unet = diffusers.UNet2DConditionModel.from_config(
            diffusers.UNet2DConditionModel.load_config(project.model / "unet")
        )
        theirs = new_network(unet, kind).state_dict()
    assert ours == {name: list(tensor.shape) for name, tensor in theirs.items()}


@pytest.mark.parametrize("kind", ["controlnet", "t2i_adapter"])
def test_resuming_and_the_forecast(standin, tmp_path, kind):
    check_run(*controlled(standin("sdxl-base"), kind, tmp_path), resolution=256 if kind == "controlnet" else 512)


@pytest.mark.parametrize(
    ("shapes", "words"),
    [
        ({"controlnet_down_blocks.0.weight": (8, 8, 1, 1), "task_embedding": (6, 8)}, "union ControlNet"),
        ({"lora_controlnet": (0,)}, "Control-LoRA"),
        ({"lllite_unet_input_blocks_4_1_transformer_blocks_0_attn1_to_q.up.0.weight": (8, 8)}, "LLLite"),
        ({"control_model.zero_convs.0.0.weight": (8, 8, 1, 1), "difference": ()}, "difference"),
        ({"body.0.block1.weight": (8, 8, 3, 3)}, "original layout"),
        ({"adapter.conv_in.weight": (8, 192, 3, 3)}, "for SD 1.5"),
    ],
)
def test_relatives_are_refused_by_name(standin, tmp_path, shapes, words):
    file = tmp_path / "other.safetensors"
    save_file({name: torch.ones(shape) for name, shape in shapes.items()}, file)
    flags = ["--controlnet", file, "--image", input_image(tmp_path)[1]]
    refusal(gesso_sample(standin("sdxl-base"), tmp_path / "out.png", *flags, status=2), file, words)


def test_what_does_not_fit_is_refused(standin, tmp_path):
    project, settings = controlled(standin("sd1.5"), "controlnet", tmp_path)
    project.refuses("adapter.blocks", settings=settings | {"adapter.blocks": 2})
    project.refuses("t2i_adapter", settings=settings | {"adapter.name": "t2i_adapter"})
    published(standin("sdxl-base"), "controlnet", tmp_path / "xl")
    for path in (tmp_path / "xl", shutil.copy(tmp_path / "xl" / WEIGHTS, tmp_path / "lone.safetensors")):
        project.refuses("one for SDXL", "SD 1.5", settings=settings | {"adapter.init_from": path})
    published(project.model, "controlnet", tmp_path / "sd2", cross_attention_dim=1024)
    project.refuses("cross_attention_dim", 1024, settings=settings | {"adapter.init_from": tmp_path / "sd2"})
    change_json(project.own_model() / "unet/config.json", in_channels=9)
    project.refuses("ControlNet on an inpainting model", settings=settings)
