"""ControlNets for FLUX.1 and SD3."""

import json

import diffusers
import pytest
import torch
from parity import (
    TOKENS,
    assert_same,
    check_gradients,
    difference,
    our_picture,
    their_picture,
)
from PIL import Image, ImageOps
from safetensors.torch import load_file, save_file
from support import Project
from tasks import ONE_STEP, add_partners, check_run

from tools.reference.dumps import under
from tools.reference.families import load_reference
from tools.reference.transformer_tasks import Flux1Control, Sd3Control
from tools.standin import sizes
from tools.standin.folder import randomise_constants
from tools.standin.releases import write_standin

FLUX, SD3 = "flux1-dev", "sd3.5-medium"
CLASSES = {FLUX: diffusers.FluxControlNetModel, SD3: diffusers.SD3ControlNetModel}
CONTROL = {"adapter.name": "controlnet", "data.0.inputs": ["edges"], "model.max_tokens": TOKENS}
ONE_UPDATE = ONE_STEP | CONTROL
# Deep enough that blocks share residuals, in runs of unequal length.
DEEP = sizes.changed(sizes.TINY, flux1={"num_layers": 4, "num_single_layers": 5}, sd3={"num_layers": 5})


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return {release: write_standin(tmp_path_factory.mktemp("deep") / release, release, DEEP) for release in CLASSES}


def project_of(folder, model):
    project = Project(folder, model)
    add_partners(project, "edges")
    return project


def random_controlnet(model, release, **changes):
    torch.manual_seed(1)
    config = json.loads((model / "transformer/config.json").read_text())
    controlnet = CLASSES[release].from_config(config | {"num_layers": 3} | changes)
    randomise_constants(controlnet)
    return controlnet


def copied_controlnet(model, release, blocks, single_blocks=None):
    transformer = load_reference(model, only_denoiser=True).denoiser
    if release == SD3:
        return CLASSES[SD3].from_transformer(transformer, blocks, num_extra_conditioning_channels=0)
    return CLASSES[FLUX].from_transformer(transformer, blocks, single_blocks, **sizes.heads(3, 16))


def loaded_controlnet(release, folder):
    controlnet, notes = CLASSES[release].from_pretrained(folder, output_loading_info=True)
    assert not any(notes.values())
    return controlnet


def controlled(model, controlnet):
    parts = load_reference(model).pipeline.components | {"controlnet": controlnet}
    parts["transformer"].requires_grad_(False)
    if isinstance(controlnet, CLASSES[FLUX]):
        return Flux1Control(diffusers.FluxControlNetPipeline(**parts))
    return Sd3Control(diffusers.StableDiffusion3ControlNetPipeline(**parts))


def check_update(model, controlnet, dump):
    """The ControlNet must hold the values that the run started from."""
    reference, tensors, twins = controlled(model, controlnet), load_file(dump), {}
    for name, value in under(tensors, "weights").items():
        path, _, kind = name.removeprefix("side_network.").rpartition(".")
        twins[name] = [controlnet.get_parameter(f"{part}.{kind}") for part in reference.fused_with(path)]
        assert tensors[f"initial/{name}"].equal(torch.cat(twins[name])), name
        for part, rows in zip(twins[name], value.split([len(part) for part in twins[name]]), strict=True):
            part.data.copy_(rows)
    check_gradients(reference, twins, dump)
    ours = {part for parts in twins.values() for part in parts}
    assert [name for name, part in controlnet.named_parameters() if part.grad is not None and part not in ours] == []


def pictures(model, controlnet, path, folder, strength=1.0):
    """Gesso's with the ControlNet at that path, and the pipeline's."""
    image = ImageOps.invert(Image.open(folder / "photos/chelsea.png").convert("RGB")).resize((96, 64))
    image.save(folder / "control.png")
    ours = our_picture(model, folder, "--controlnet", path, "--image", folder / "control.png", "--strength", strength)
    reference = controlled(model, controlnet)
    theirs, without = (
        their_picture(reference, control_image=image, controlnet_conditioning_scale=scale) for scale in (strength, 0.0)
    )
    assert difference(theirs, without).mean() > 1
    return ours, theirs


@pytest.mark.covering
@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize(
    ("release", "counts"), [(FLUX, {"blocks": 3, "single_blocks": 2}), (SD3, {"blocks": 2})], ids=[FLUX, SD3]
)
def test_a_new_one_starts_and_trains_as_diffusers(models, tmp_path, release, counts, recompute):
    settings = ONE_UPDATE | {f"adapter.{key}": count for key, count in counts.items()} | {"memory.recompute": recompute}
    dump = project_of(tmp_path, models[release]).probe("gradients", settings)
    controlnet = copied_controlnet(models[release], release, **counts)
    if release == SD3:
        controlnet.time_text_embed.text_embedder.linear_1.weight.data.zero_()
    check_update(models[release], controlnet, dump)


# Published ones for FLUX.1 have no single blocks, and some have a last block whose residual is never read.
@pytest.mark.covering(recompute=["none"])
@pytest.mark.covering(release=[SD3])
@pytest.mark.parametrize(
    ("release", "changes", "recompute"),
    [
        (FLUX, {"num_single_layers": 0, "guidance_embeds": False}, "none"),
        (FLUX, {"num_single_layers": 0}, "all"),
        (SD3, {"force_zeros_for_pooled_projection": False}, "all"),
    ],
)
def test_a_folder_is_continued_as_its_config_says(models, tmp_path, release, changes, recompute):
    controlnet = random_controlnet(models[release], release, **changes)
    controlnet.save_pretrained(tmp_path / "earlier")
    settings = ONE_UPDATE | {"adapter.init_from": "earlier", "memory.recompute": recompute}
    dump = project_of(tmp_path, models[release]).probe("gradients", settings)
    if release == SD3:  # only its config has what the tensors cannot tell
        assert_same(*pictures(models[release], controlnet, tmp_path / "earlier", tmp_path))
    check_update(models[release], controlnet, dump)


@pytest.mark.parametrize("release", CLASSES)
def test_the_export_gives_the_pipelines_picture(models, tmp_path, release):
    project = project_of(tmp_path, models[release])
    project.train(CONTROL | {"optimizer.lr": 0.01})
    export = project.run / "exports/cat-000004"
    controlnet = loaded_controlnet(release, export)
    assert controlnet.config.num_layers == 4
    assert_same(*pictures(project.model, controlnet, export, tmp_path))
    if release == SD3:  # so ComfyUI, which gives it the pooled text, computes the same
        assert controlnet.config.force_zeros_for_pooled_projection
        assert not controlnet.time_text_embed.text_embedder.linear_1.weight.any()


@pytest.mark.parametrize(
    ("release", "changes"),
    [
        (FLUX, {"num_single_layers": 1, "guidance_embeds": False}),
        (SD3, {"qk_norm": None, "dual_attention_layers": [1], "pos_embed_max_size": 16}),
    ],
)
def test_a_lone_file_is_continued_and_exported_with_a_config(models, tmp_path, release, changes):
    project, controlnet = project_of(tmp_path, models[release]), random_controlnet(models[release], release, **changes)
    save_file(controlnet.state_dict(), tmp_path / "lone.safetensors")
    assert_same(*pictures(project.model, controlnet, tmp_path / "lone.safetensors", tmp_path, 0.7))
    project.train(CONTROL | {"adapter.init_from": "lone.safetensors", "train.steps": 1, "optimizer.lr": 1e-7})
    exported = loaded_controlnet(release, project.run / "exports/cat-000001")
    torch.testing.assert_close(exported.state_dict(), controlnet.state_dict(), atol=1e-5, rtol=0)


def test_a_run_on_the_miniature_resumes_and_is_forecast(project):
    add_partners(project, "edges")
    check_run(project, CONTROL | {"model.max_tokens": 8})


@pytest.mark.parametrize(
    ("release", "changes", "words"),
    [
        (FLUX, {"num_mode": 3}, "union"),
        (FLUX, {"conditioning_embedding_channels": 16}, "XLabs"),
        (FLUX, {"num_attention_heads": 2}, "num_attention_heads"),
        (SD3, {"extra_conditioning_channels": 1}, "extra conditioning channels"),
        (SD3, {"joint_attention_dim": None, "use_pos_embed": False}, "SD3.5 Large"),
    ],
)
def test_variants_are_refused_by_name(models, tmp_path, release, changes, words):
    random_controlnet(models[release], release, **changes).save_pretrained(tmp_path / "earlier")
    Project(tmp_path, models[release]).refuses(words, settings=CONTROL | {"adapter.init_from": "earlier"})


def test_a_flux_controlnet_for_inpainting_is_refused(models, tmp_path):
    tensors = random_controlnet(models[FLUX], FLUX).state_dict() | {"controlnet_x_embedder.weight": torch.ones(48, 20)}
    save_file(tensors, tmp_path / "lone.safetensors")
    settings = CONTROL | {"adapter.init_from": "lone.safetensors"}
    Project(tmp_path, models[FLUX]).refuses("lone.safetensors", "extra conditioning channels", settings=settings)


@pytest.mark.parametrize(
    ("release", "key", "count", "words"),
    [
        (FLUX, "blocks", 5, "only 4"),
        (FLUX, "single_blocks", 6, "only 5"),
        (SD3, "blocks", 5, "only 4"),
        (SD3, "single_blocks", 1, "no single"),
    ],
)
def test_too_many_blocks_are_refused(models, tmp_path, release, key, count, words):
    Project(tmp_path, models[release]).refuses(f"adapter.{key}", words, settings=CONTROL | {f"adapter.{key}": count})
