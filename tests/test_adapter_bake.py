"""gesso adapter bake, against sums worked out here, PEFT's fusing and LyCORIS's updates."""

import os
import shutil
import sys

import pytest
import torch
from adapter_files import (
    DOWN_AND_UP,
    adapter,
    assert_baked,
    layers_of,
    metadata_of,
    of_weights,
    random_lora,
    refuses,
    save,
    sum_of,
    updates_in,
    weights_of,
)
from axes import FAMILIES
from diffusers import QwenImageTransformer2DModel
from lycoris.modules.loha import LohaModule
from lycoris.modules.lokr import LokrModule
from mock_hub import serve
from peft import LoraConfig
from peft.utils import get_peft_model_state_dict
from support import MINIATURE, Project, call, files_in, read_tensors

from tools.programs import GESSO
from tools.reference.families import load_reference

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"


def test_a_folder_gets_what_diffusers_fuses_and_keeps_its_shards_and_variants(standin, tmp_path):
    model, out = shutil.copytree(standin("sdxl-base"), tmp_path / "model"), tmp_path / "baked"
    pipeline = load_reference(model).pipeline
    shutil.rmtree(model / "unet")
    pipeline.unet.save_pretrained(model / "unet", max_shard_size="200KB")
    assert len([*model.glob("unet/*.safetensors")]) > 1
    before = weights_of(model)
    layers = layers_of(model, "unet", "text_encoder", "text_encoder_2")
    first = random_lora({stem: shape for stem, shape in layers.items() if "attn" in stem or "conv1" in stem}, 3)
    second = random_lora({stem: shape for stem, shape in layers.items() if "attn1" in stem}, 2, seed=1)
    half = {name: tensor.half() for name, tensor in read_tensors(model / "text_encoder/model.safetensors").items()}
    save(model / "text_encoder/model.fp16.safetensors", half)
    for stale in ("whole.safetensors", "unet/diffusion_pytorch_model.bin"):
        (model / stale).write_text("the base model")
    inputs = files_in(model)

    words = f"{save(tmp_path / 'a.safetensors', first)}:0.5", f"{save(tmp_path / 'b.safetensors', second)}:-1.5"
    assert "whole.safetensors" in adapter("bake", *words, "--model", model, "--out", out).stderr
    assert files_in(model) == inputs
    baked = files_in(out)
    assert inputs.keys() - baked.keys() == {"whole.safetensors", "unet/diffusion_pytorch_model.bin"}
    assert all(baked[name] == inputs[name] for name in baked if name.startswith("vae") or name.endswith(".json"))
    updates = of_weights(sum_of((0.5, updates_in(first)), (-1.5, updates_in(second))))
    for name, tensor in read_tensors(out / "text_encoder/model.fp16.safetensors").items():
        torch.testing.assert_close(tensor, (half[name] + updates.get(f"text_encoder.{name}", 0)).half())
    (out / "text_encoder/model.fp16.safetensors").unlink()
    assert_baked(before, weights_of(out), updates)

    for name, tensors in (("a", first), ("b", second)):
        pipeline.load_lora_weights(tensors, adapter_name=name)
    pipeline.set_adapters(["a", "b"], [0.5, -1.5])
    pipeline.fuse_lora()
    pipeline.unload_lora_weights()
    ours = load_reference(out).pipeline
    for part in ("unet", "text_encoder", "text_encoder_2"):
        torch.testing.assert_close(getattr(ours, part).state_dict(), getattr(pipeline, part).state_dict())


def test_every_other_kind_is_baked_as_its_own_library_applies_it(standin, tmp_path):
    model = standin("sd1.5")
    unet, block = load_reference(model).denoiser, "down_blocks.0.attentions.0.transformer_blocks.0"
    before, lycoris, updates = weights_of(model), {}, {}
    torch.manual_seed(0)
    for path, kind, options in (
        (f"{block}.ff.net.2", LokrModule, {}),
        (f"{block}.attn1.to_k", LohaModule, {}),
        ("down_blocks.1.resnets.0.conv1", LohaModule, {"use_tucker": True}),
    ):
        module = kind("name", unet.get_submodule(path), 1, 2, 3, **options)
        for parameter in module.parameters():
            parameter.data = torch.randn_like(parameter) / 2
        lycoris |= {f"lora_unet_{path.replace('.', '_')}.{key}": one for key, one in module.state_dict().items()}
        updates[f"unet.{path}.weight"] = module.get_weight(module.shape).detach() / 2
    for name, suffix in (("attn2.to_k.weight", "diff"), ("norm1.weight", "w_norm"), ("ff.net.2.bias", "diff_b")):
        change = lycoris[f"unet.{block}.{name.rsplit('.', 1)[0]}.{suffix}"] = torch.randn_like(
            before[f"unet.{block}.{name}"]
        )
        updates[f"unet.{block}.{name}"] = change / 2

    unet.add_adapter(LoraConfig(r=2, lora_alpha=2, use_dora=True, target_modules=[f"{block}.attn1.to_v"]))
    layer = unet.get_submodule(f"{block}.attn1.to_v")
    for name, parameter in layer.named_parameters():
        if "lora_" in name:
            parameter.data += torch.randn_like(parameter) / 2
    dora = {f"unet.{name}": tensor for name, tensor in get_peft_model_state_dict(unet).items()}
    layer.merge()
    name = f"unet.{block}.attn1.to_v.weight"
    updates[name] = layer.base_layer.weight.detach() - before[name]

    # PEFT's magnitudes become ComfyUI's only with the weights.
    convert = ("convert", save(tmp_path / "dora", dora), "--to", "kohya", "--out", tmp_path / "dora.safetensors")
    refuses(convert, "--model")
    adapter(*convert, "--model", model)
    words = f"{save(tmp_path / 'lycoris', lycoris)}:0.5", tmp_path / "dora.safetensors"
    adapter("bake", *words, "--model", model, "--out", tmp_path / "baked")
    assert_baked(before, weights_of(tmp_path / "baked"), updates)


@pytest.mark.covering(release=["sdxl-base", "flux1-dev"])
@pytest.mark.parametrize("release", FAMILIES)
def test_a_single_file_gets_the_same_changes_in_its_own_layout(standin, tmp_path, release):
    """All but a UNet's lack the text encoders and the VAE. The expected file is that of a folder that is baked here."""
    model, out = standin(release, "SINGLE_FILE"), tmp_path / "baked.safetensors"
    project = Project(tmp_path, model)
    single = project.single_file()[0].rename(tmp_path / "base.safetensors")
    encoders = {"sdxl-base": ("text_encoder", "text_encoder_2"), "anima": ("text_conditioner",)}.get(release, ())
    layers = layers_of(model, "unet", "transformer", *encoders)
    tensors = random_lora({stem: shape for stem, shape in layers.items() if not stem.endswith(("_k", "k_proj"))}, 2)
    updates = of_weights(updates_in(tensors))
    for file in project.own_model().glob("*/*.safetensors"):
        stored = read_tensors(file)
        for name, weight in stored.items():
            if (update := updates.get(f"{file.parent.name}.{name}")) is not None:
                weight += update.view_as(weight)
        save(file, stored)
    before, expected = read_tensors(single), read_tensors(project.single_file()[0])
    changes = {name: one.double() - before[name] for name, one in expected.items() if not one.equal(before[name])}

    absent = random_lora({"lora_te1_text_model_encoder_layers_9_mlp_fc1": (4, 4)} if release == "flux1-dev" else {}, 1)
    file = save(tmp_path / "cat.safetensors", tensors | absent, {"modelspec.trigger_phrase": "mochi"})
    printed = adapter("bake", file, "--model", single, "--out", out).stderr
    assert ("text encoder that the model lacks" in printed) == bool(absent)
    assert_baked(before, read_tensors(out), changes)
    assert metadata_of(out).items() >= {"modelspec.merged_from": "cat:1", "modelspec.trigger_phrase": "mochi"}.items()


def test_a_model_on_the_hub_is_fetched_whole(standin, tmp_path):
    model = standin("flux1-dev")
    lora = save(tmp_path / "cat.safetensors", random_lora(layers_of(model), 2))
    with serve({"acme/tiny": model}) as hub:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
        environment |= {"no_proxy": "127.0.0.1", "HF_HOME": str(tmp_path / "hf"), "HF_ENDPOINT": hub.url}
        adapter("bake", lora, "--model", "acme/tiny", "--out", tmp_path / "baked", env=environment)
    updates = of_weights(updates_in(read_tensors(lora)))
    assert_baked(weights_of(model), weights_of(tmp_path / "baked"), updates)
    assert load_reference(tmp_path / "baked").pipeline.tokenizer("a cat").input_ids


def test_what_cannot_be_baked_leaves_nothing(tmp_path):
    lora = save(tmp_path / "cat.safetensors", random_lora(layers_of(MINIATURE), 2))
    model, out = shutil.copytree(MINIATURE, tmp_path / "model"), tmp_path / "baked"
    refuses(("bake", lora, "--model", model, "--out", model / "baked"), "within the model")
    other = random_lora({"lora_unet_input_blocks_4_1_proj_in": (8, 8)}, 1, names=DOWN_AND_UP[1])
    refuses(("bake", save(tmp_path / "other", other), "--model", model, "--out", out), "no layer of FLUX")
    weights = read_tensors(model / WEIGHTS)
    refuses(("bake", f"{lora}:1e9", "--model", model, "--out", out), "overflows in fp16")
    save(model / WEIGHTS, {name: tensor.to(torch.float8_e4m3fn) for name, tensor in weights.items()})
    refuses(("bake", lora, "--model", model, "--out", out), "quantised", "bf16")
    assert {file.name for file in tmp_path.iterdir()} == {"model", "other", lora.name}


PEAK = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); print(r.getrusage(-1).ru_maxrss)"


def test_memory_does_not_grow_with_the_model_or_the_adapter(tmp_path):
    """A child starts with its parent's peak, so a small process measures it."""

    def peak(blocks):
        with torch.device("meta"):
            network = QwenImageTransformer2DModel(num_layers=blocks, num_attention_heads=1, joint_attention_dim=8)
        weights = {name: torch.zeros(one.shape) for name, one in network.state_dict().items()}
        layers = {name.removesuffix(".weight"): one.shape for name, one in weights.items() if one.dim() == 2}
        model, lora = save(tmp_path / "model.safetensors", weights), save(tmp_path / "lora", random_lora(layers, 32))
        words = GESSO, "adapter", "bake", lora, "--model", model, "--out", tmp_path / "out.safetensors"
        sizes = model.stat().st_size, lora.stat().st_size
        return 1024 * int(call(sys.executable, "-c", PEAK, *words).stdout.split()[-1]), min(sizes)

    (few, small), (many, large) = peak(8), peak(56)  # both are above the 16 MiB in which a file is read back
    assert many - few < (large - small) / 2
