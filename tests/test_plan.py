"""`gesso plan` knows a model only by tracing it on meta tensors."""

import json
import re

import pytest
import torch
from axes import FAMILIES
from diffusers import FluxTransformer2DModel
from support import Project, call, release_data
from torch.utils.flop_counter import FlopCounterMode

from tools.programs import PROBE, ROOT
from tools.reference.dumps import read_updates
from tools.reference.families import load_reference

BUDGETS = {"memory.budget": "1GiB", "memory.host_budget": "1GiB"}


def test_it_needs_only_config_files_and_writes_nothing(project):
    model = project.own_model()
    expected = project.plan(BUDGETS)
    for file in model.glob("*/*"):
        if "config" not in file.name:
            file.unlink()
    before = set(project.folder.rglob("*"))
    assert project.plan(BUDGETS) == expected
    assert set(project.folder.rglob("*")) == before
    assert (expected["family"], expected["samples"], expected["updates"], expected["budget_bytes"]) == (
        "flux1",
        6,
        4,
        2**30,
    )
    assert expected["wrap_classes"] == list(expected["blocks"]) == FluxTransformer2DModel._no_split_modules
    assert expected["exclusions"] == expected["excluded"] == []


def test_flops_are_those_that_pytorch_counts(standin, tmp_path):
    project = Project(tmp_path, standin("flux1-dev")).with_one_picture()
    settings = {"adapter.name": "none", "train.steps": 1, "model.max_tokens": 16}
    [passes] = read_updates(project.probe("batches", settings))
    reference = load_reference(project.model, only_denoiser=True)
    with FlopCounterMode(display=False) as counter:
        reference.accumulate(passes, 16)
    # The counter passes over the CPU's attention. Its rule for flash attention is two products forward and five back.
    tokens = 16 + passes[0]["latents"][0, 0].numel() // 4
    attention = 4 * 7 * 2 * tokens**2 * reference.denoiser.inner_dim
    assert set(counter.get_flop_counts()["Global"]) == {torch.ops.aten.addmm, torch.ops.aten.mm}
    assert project.plan(settings)["flops"] == counter.get_total_flops() + attention


# The values in each denoiser's files, and its blocks.
RELEASES = {
    "sdxl-base": (2_567_463_684, {"ResnetBlock2D": 17, "BasicTransformerBlock": 70}),
    "sd3-medium": (2_084_951_104, {"PatchEmbed": 1, "JointTransformerBlock": 24}),
    "sd3.5-medium": (2_469_663_936, {"PatchEmbed": 1, "JointTransformerBlock": 24}),
    "sd3.5-large": (8_146_280_768, {"PatchEmbed": 1, "JointTransformerBlock": 38}),
    "flux1-dev": (11_901_408_320, {"FluxTransformerBlock": 19, "FluxSingleTransformerBlock": 38}),
    "flux1-schnell": (11_891_178_560, {"FluxTransformerBlock": 19, "FluxSingleTransformerBlock": 38}),
    "flux2-dev": (32_223_281_152, {"Flux2TransformerBlock": 8, "Flux2SingleTransformerBlock": 48}),
    **dict.fromkeys(
        ["flux2-klein-4b", "flux2-klein-base-4b"],
        (3_875_544_576, {"Flux2TransformerBlock": 5, "Flux2SingleTransformerBlock": 20}),
    ),
    **dict.fromkeys(
        ["flux2-klein-9b", "flux2-klein-base-9b"],
        (9_078_581_248, {"Flux2TransformerBlock": 8, "Flux2SingleTransformerBlock": 24}),
    ),
    "sd1.5": (859_520_964, {"ResnetBlock2D": 22, "BasicTransformerBlock": 16}),
    **dict.fromkeys(["z-image", "z-image-turbo"], (6_154_908_736, {"ZImageTransformerBlock": 34})),
    **dict.fromkeys(
        ["krea2-raw", "krea2-turbo"], (12_820_073_036, {"Krea2TextFusionBlock": 4, "Krea2TransformerBlock": 28})
    ),
    "anima": (1_956_405_248, {"CosmosTransformerBlock": 28}),
    "qwen-image": (20_430_401_088, {"QwenImageModulation": 60, "QwenImageTransformerBlock": 60}),
}
# How many layers of its language model a release reads, if not all.
LAYERS_READ = {"flux2-dev": 30, "flux2": 27, "z-image": 35, "krea2": 35}
OLD_NAMES = {".query.": ".to_q.", ".key.": ".to_k.", ".value.": ".to_v.", ".proj_attn.": ".to_out.0."}


def is_unread(name, release):
    """A language model's head, vision tower and layers after the last one that is read; counters and positions."""
    read = next((count for start, count in LAYERS_READ.items() if release.startswith(start)), None)
    layer = re.search(r"model\.layers\.(\d+)\.", name)
    late = read and ((layer and int(layer[1]) >= read) or "model.norm" in name)
    return late or re.search("lm_head|vision_tower|multi_modal|visual|num_batches|position_ids", name)


def present_name(name):
    for old, new in OLD_NAMES.items():
        name = name.replace(old, new)
    return name


@pytest.mark.parametrize("release", RELEASES)
def test_the_real_releases(tmp_path, release):
    project = Project(tmp_path, release_data(f"releases/{release}"))
    asked, published = {}, {}
    for line in call(PROBE, "tensors", "plan", project.config).stdout.splitlines():
        part, name, shape = line.split("\t")
        asked[part, name] = ",".join(map(str, json.loads(shape)))
    for file in release_data(f"releases/{release.replace('klein-base', 'klein')}/shapes").iterdir():
        rows = (line.split("\t") for line in file.read_text().splitlines())
        published |= {(file.stem, present_name(name)): shape for name, shape in rows if not is_unread(name, release)}
    assert asked == published

    settings = {
        "data.0.resolution": 1024,
        "train.precision": "bf16",
        "memory.budget": "80GiB",
        "sample.prompts": ["a cat"],
    }
    plan, (values, blocks) = project.plan(settings, "--device", "cuda"), RELEASES[release]
    assert (plan["phases"]["update"]["device"]["weights"], plan["blocks"]) == (2 * values, blocks)
    assert {*plan["wrap_classes"], *(exclusion["class"] for exclusion in plan["exclusions"])} == blocks.keys()


@pytest.mark.parametrize(
    ("example", "release"),
    zip(["sdxl", "sd3", "flux1", "flux2", "sd15", "z-image", "krea2", "anima", "qwen-image"], FAMILIES, strict=True),
)
def test_the_examples_train(standin, tmp_path, example, release):
    project, text = Project(tmp_path, standin(release)), (ROOT / f"examples/{example}.toml").read_text()
    project.config.write_text(text)
    settings = {
        "model.path": project.model,
        "data.0.resolution": 64,
        "train.steps": 2,
        "sample.steps": 2,
        "output.dir": "run",
    }
    assert len(project.train(settings)) == 2


@pytest.mark.parametrize(("optimizer", "rate"), [("adamw", 3e-5), ("prodigy", 1)])
def test_anima_lowers_a_default_rate_that_is_not_a_factor(standin, tmp_path, optimizer, rate):
    project = Project(tmp_path, standin("anima"))
    assert project.plan({"optimizer.name": optimizer})["lr"]["peak"] == pytest.approx(rate)
    assert project.plan({"optimizer.name": optimizer, "optimizer.lr": 2 * rate})["lr"]["peak"] == 2 * rate
