"""What is trained, and what other programs make of the exported files."""

import shutil

import pytest
import torch
from axes import FAMILIES, WITH_CLIP
from diffusers.loaders.lora_conversion_utils import _convert_kohya_flux_lora_to_diffusers
from lycoris.modules.lokr import LokrModule
from parity import (
    ALPHA,
    PICTURE,
    PROMPT,
    RANK,
    UPDATE,
    assert_same,
    check_gradients,
    check_update,
    difference,
    gesso_sample,
    our_picture,
    their_picture,
)
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from support import Project, column, refusal, relative_error

from tools.reference import trained
from tools.reference.dumps import under
from tools.reference.families import load_reference
from tools.standin import sizes
from tools.standin.releases import write_standin

TRAINING = PICTURE | {"adapter.rank": RANK, "adapter.alpha": ALPHA, "optimizer.lr": 0.05, "sample.prompts": [PROMPT]}
KOHYA, DIFFUSERS = "cat-000004.safetensors", "cat-000004.diffusers.safetensors"


def train(folder, model, settings=None):
    """The exports, and the picture that the run itself drew with its last weights."""
    project = Project(folder, model)
    project.train(TRAINING | (settings or {}))
    return project.run / "exports", Image.open(project.run / "samples/cat-000004-1.png").copy()


@pytest.mark.covering(release=["flux1-dev"])
@pytest.mark.parametrize("release", FAMILIES)
def test_dora_trains_as_pefts(standin, tmp_path, release):
    settings = UPDATE | {"adapter.name": "dora", "memory.recompute": "all"}
    dump = Project(tmp_path, standin(release)).probe("gradients", settings)
    check_update(standin(release), dump, settings)
    fresh = load_reference(standin(release))
    for name, magnitude in under(load_file(dump), "initial").items():
        layers, kind = trained.layers_of(fresh, name)
        assert (
            kind != "magnitude"
            or relative_error(magnitude, torch.cat([layer.weight.flatten(1).norm(dim=1) for layer in layers])) < 1e-6
        )


@pytest.mark.parametrize(("rank", "factor"), [(2, None), (2, 2), (3, 5), (64, 4)])
def test_lokr_trains_as_lycoris(standin, tmp_path, rank, factor):
    model = standin("sdxl-base")
    settings = UPDATE | {
        "adapter.name": "lokr",
        "adapter.rank": rank,
        "adapter.alpha": 3,
        "adapter.factor": factor or "auto",
    }
    dump = Project(tmp_path, model).probe("gradients", settings)
    reference, weights, twins = load_reference(model), under(load_file(dump), "weights"), {}
    trained.freeze(reference)
    for path, layer in list(reference.denoiser.named_modules()):
        if isinstance(layer, torch.nn.Linear) and reference.is_default_target(path):
            module = LokrModule("lokr", layer, 1, rank, 3, factor=factor or -1)
            module.apply_to()
            twins |= {
                f"unet.{path}.{kind}": [parameter]
                for kind, parameter in module.named_parameters()
                if parameter.requires_grad
            }
    assert {name: value.shape for name, value in weights.items()} == {
        name: part.shape for name, [part] in twins.items()
    }
    for name, [part] in twins.items():
        part.data.copy_(weights[name])
    check_gradients(reference, twins, dump)


@pytest.mark.parametrize("release", FAMILIES)
def test_load_lora_weights_on_our_export_gives_our_picture(standin, tmp_path, release):
    exports, drawn = train(tmp_path, standin(release), {"adapter.text_encoders": release in WITH_CLIP})
    reference = load_reference(standin(release))
    assert difference(their_picture(reference), drawn).mean() > 1
    reference.pipeline.load_lora_weights(exports, weight_name=DIFFUSERS)
    assert_same(drawn, their_picture(reference))
    weaker = their_picture(reference, **{reference.scale_argument: {"scale": 0.5}})
    for name in (KOHYA, DIFFUSERS):
        assert_same(our_picture(standin(release), tmp_path, "--adapter", exports / name, "--strength", 0.5), weaker)


@pytest.mark.parametrize("release", ["sdxl-base", "flux2-klein-base-4b", "sd1.5", "z-image", "qwen-image"])
def test_diffusers_loads_the_kohya_form_too(standin, tmp_path, release):
    model = standin(release, "SINGLE_FILE")
    exports, drawn = train(tmp_path, model, {"adapter.text_encoders": release in WITH_CLIP})
    reference = load_reference(model)
    tensors = load_file(exports / KOHYA)
    convert = reference.pipeline.lora_state_dict

    def converted(*arguments, **options):
        """diffusers' converter gives CLIP-L a level that transformers 5 has dropped."""
        renamed = [
            {key.replace("text_encoder.text_model.", "text_encoder."): value for key, value in part.items()}
            if part
            else part
            for part in convert(*arguments, **options)
        ]
        return tuple(renamed)

    if release in WITH_CLIP:
        reference.pipeline.lora_state_dict = converted
    reference.pipeline.load_lora_weights(tensors)
    assert_same(drawn, their_picture(reference))


def test_diffusers_converter_reads_the_kohya_form_of_flux1(tmp_path):
    """The converter has the real width written into it, so the model has that width."""
    wide = sizes.TINY | {"flux1": sizes.real("flux1-dev", (1, 1))["flux1"]}
    project = Project(tmp_path, write_standin(tmp_path / "model", "flux1-dev", wide, dtype=torch.bfloat16))
    project.train(TRAINING | {"train.steps": 1, "sample.prompts": [], "model.max_tokens": 8})
    kohya = project.run / "exports/cat-000001.safetensors"
    converted = _convert_kohya_flux_lora_to_diffusers(load_file(kohya))
    exported = load_file(project.run / "exports/cat-000001.diffusers.safetensors")
    assert converted.keys() == exported.keys()
    for down in (key for key in exported if "lora_A" in key):
        up = down.replace("lora_A", "lora_B")
        assert relative_error(exported[up] @ exported[down], converted[up] @ converted[down]) < 1e-6
    with safe_open(kohya, "pt") as file:
        assert {file.get_tensor(key).item() for key in file.keys() if key.endswith(".alpha")} == {ALPHA}  # noqa: SIM118
        assert file.metadata()["modelspec.architecture"] == "flux-1-dev/lora"


def merged_as_comfyui_does(weight, parts):
    """Alpha is over the rank of whichever factor has one. A DoRA's magnitude is over the rows' former lengths."""
    if weight.dim() == 4:
        assert all(tensor.dim() == 4 for name, tensor in parts.items() if "ora_" in name)
        matrices = {name: tensor.flatten(1) if tensor.dim() == 4 else tensor for name, tensor in parts.items()}
        return merged_as_comfyui_does(weight.flatten(1), matrices).view_as(weight)
    if "lora_up.weight" in parts:
        change = parts["lora_up.weight"] @ parts["lora_down.weight"] * parts["alpha"] / len(parts["lora_down.weight"])
    elif "lokr_w2" in parts:
        change = torch.kron(parts["lokr_w1"], parts["lokr_w2"])
    else:
        change = (
            torch.kron(parts["lokr_w1"], parts["lokr_w2_a"] @ parts["lokr_w2_b"])
            * parts["alpha"]
            / len(parts["lokr_w2_b"])
        )
    return (weight + change) * (parts["dora_scale"] / weight.norm(dim=1, keepdim=True) if "dora_scale" in parts else 1)


@pytest.mark.covering(release=["flux1-dev"])
@pytest.mark.covering(kind=["lora"])
@pytest.mark.parametrize("kind", ["lora", "dora", "lokr"])
@pytest.mark.parametrize("release", FAMILIES)
def test_merging_the_file_into_the_original_layout_gives_the_trained_model(standin, tmp_path, release, kind):
    model = standin(release, "SINGLE_FILE")
    exports, drawn = train(tmp_path, model, {"adapter.name": kind, "adapter.targets": ["all"], "optimizer.lr": 0.01})
    assert (exports / DIFFUSERS).exists() == (kind == "lora")
    assert difference(our_picture(model, tmp_path), drawn).mean() > 1
    assert_same(our_picture(model, tmp_path, "--adapter", exports / KOHYA), drawn)

    file, parts = Project(tmp_path, model).single_file()
    merged = file
    if release == "sd1.5":  # whose keys have diffusers' paths
        merged, parts = shutil.copytree(model, tmp_path / "merged"), {}
        [file] = merged.glob("unet/*.safetensors")
    weights, adapter = {name: tensor.clone() for name, tensor in load_file(file).items()}, load_file(exports / KOHYA)
    for name, weight in weights.items():
        key = (
            "lora_unet_"
            + name.removeprefix("model.diffusion_model.").removeprefix("net.").removesuffix(".weight").replace(".", "_")
            + "."
        )
        if own := {other.removeprefix(key): adapter.pop(other) for other in list(adapter) if other.startswith(key)}:
            weights[name] = merged_as_comfyui_does(weight, own)
    assert not adapter
    save_file(weights, file)
    assert_same(our_picture(merged, tmp_path, settings=parts), drawn)


@pytest.mark.parametrize(
    ("release", "key"),
    [
        ("z-image", "transformer.layers.0.attention.to_k"),
        ("krea2-raw", "transformer.transformer_blocks.0.attn.to_gate"),
        ("anima", "diffusion_model.blocks.0.cross_attn.output_proj"),
        ("qwen-image", "transformer.transformer_blocks.0.txt_mlp.net.2"),
    ],
)
def test_diffusers_form_has_the_keys_that_comfyui_knows_too(standin, tmp_path, release, key):
    exported = load_file(train(tmp_path, standin(release))[0] / DIFFUSERS)
    assert f"{key}.lora_A.weight" in exported
    assert {(name.split(".")[0], name.split(".")[-2]) for name in exported} == {
        (key.split(".")[0], matrix) for matrix in ("lora_A", "lora_B")
    }


def test_a_lora_on_animas_text_conditioner(standin, tmp_path):
    """sd-scripts can train it, and ComfyUI calls it the LLM adapter."""
    torch.manual_seed(0)
    key = "diffusion_model.llm_adapter.blocks.0.cross_attn.v_proj"
    tensors = {f"{key}.lora_A.weight": torch.randn(2, 20), f"{key}.lora_B.weight": torch.randn(24, 2)}
    save_file(tensors, tmp_path / "lora.safetensors")
    reference = load_reference(standin("anima"))
    reference.pipeline.load_lora_weights(tensors)
    picture = our_picture(standin("anima"), tmp_path, "--adapter", tmp_path / "lora.safetensors")
    assert_same(picture, their_picture(reference))
    assert difference(picture, our_picture(standin("anima"), tmp_path)).max() > 1


def test_a_lora_that_peft_wrote(standin, tmp_path):
    """It has a down matrix each for q and v, none for k, a layer outside the blocks, and alpha in the header."""
    reference = load_reference(standin("flux1-dev"))
    config = LoraConfig(
        r=3, lora_alpha=7, target_modules=["to_q", "to_v", "proj_out", "norm_out.linear"], init_lora_weights=False
    )
    reference.denoiser.add_adapter(config)
    layers = get_peft_model_state_dict(reference.denoiser)
    reference.pipeline.save_lora_weights(tmp_path, layers, transformer_lora_adapter_metadata=config.to_dict())
    picture = our_picture(standin("flux1-dev"), tmp_path, "--adapter", tmp_path / "pytorch_lora_weights.safetensors")
    assert_same(picture, their_picture(reference))


@pytest.mark.covering(release=["sdxl-base"])
@pytest.mark.parametrize("release", FAMILIES)
def test_diffusers_loads_a_full_fine_tune(standin, tmp_path, release):
    settings = {"adapter.name": "none", "adapter.text_encoders": release in WITH_CLIP, "optimizer.lr": 1e-3}
    exports, drawn = train(tmp_path, standin(release), settings)
    assert_same(drawn, their_picture(load_reference(exports / "cat-000004")))
    assert difference(drawn, our_picture(standin(release), tmp_path)).mean() > 1


@pytest.mark.parametrize("kind", ["lora", "dora", "lokr"])
def test_starting_from_an_adapter(project, kind):
    project.train({"adapter.name": kind, "optimizer.lr": 0.01})
    first = project.run / "exports" / KOHYA
    settings = {"adapter.name": kind, "adapter.init_from": first, "output.dir": "next", "optimizer.lr": 1e-9}
    project.train(settings)
    for name, tensor in load_file(project.folder / "next/exports" / KOHYA).items():
        assert relative_error(tensor, load_file(first)[name]) < 1e-5
    other = {"adapter.name": "lokr" if kind == "lora" else "lora", "output.dir": "third"}
    project.refuses("adapter.init_from", kind, settings=settings | other)


def test_targets_by_preset_and_pattern(project):
    def layers(targets):
        project.gesso("train", "--new", settings={"adapter.targets": targets, "train.steps": 1})
        newest = max(project.folder.glob("run*/exports/*diffusers*"), key=lambda file: file.stat().st_mtime_ns)
        return {name.removeprefix("transformer.").rsplit(".", 2)[0] for name in load_file(newest)}

    assert layers(["transformer_blocks.1.ff.*", "x_embedder"]) == {
        "transformer_blocks.1.ff.net.0.proj",
        "transformer_blocks.1.ff.net.2",
        "x_embedder",
    }
    assert layers(["to_add_out"]) == {f"transformer_blocks.{block}.attn.to_add_out" for block in (0, 1)}
    assert layers(["attention"]) < layers(["default"]) < layers(["all"])
    project.refuses("to_kv", "attention", settings={"adapter.targets": ["to_kv"], "output.dir": "other"})


def test_text_encoders_have_their_own_rate(project):
    settings = {
        "adapter.text_encoders": True,
        "train.steps": 1,
        "optimizer.lr": 1e-2,
        "optimizer.text_encoder_lr": 1e-3,
    }
    assert column(project.train(settings | {"output.dtype": "bf16", "optimizer.eps": 1e-20}), "lr") == [1e-2]
    exported = load_file(project.run / "exports/cat-000001.safetensors")
    for prefix, rate in (("lora_unet", 1e-2), ("lora_te1", 1e-3)):  # Adam's first step has the size of the rate
        ups = torch.cat(
            [tensor.flatten() for name, tensor in exported.items() if name.startswith(prefix) and "lora_up" in name]
        )
        assert (ups.dtype, ups.abs().max().item()) == (torch.bfloat16, pytest.approx(rate, rel=0.01))


def test_an_adapter_that_does_not_fit_is_refused(standin, tmp_path):
    exports, _ = train(tmp_path, standin("flux1-dev"))
    layer, file = "lora_unet_single_blocks_0_linear1", tmp_path / "other.safetensors"
    for name, words in (
        ("oft_blocks", "oft_blocks"),
        ("dora_scale", "does not fit"),
        ("lora_down.weight", "does not fit"),
    ):
        save_file(load_file(exports / KOHYA) | {f"{layer}.{name}": torch.ones(4, 5)}, file)
        refusal(gesso_sample(standin("flux1-dev"), tmp_path / "out.png", "--adapter", file, status=2), words)
    assert not (tmp_path / "out.png").exists()
