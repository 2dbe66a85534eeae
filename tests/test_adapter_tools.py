"""gesso adapter info, convert, resize and merge, none of which is given the model."""

import json
import re

import pytest
import torch
from adapter_files import (
    DOWN_AND_UP,
    adapter,
    assert_baked,
    assert_updates,
    info,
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
from axes import FAMILIES, WITH_CLIP
from peft import LoraConfig
from support import MINIATURE, read_tensors, release_data

from tools.reference.families import load_reference

KOHYA = DOWN_AND_UP[1]
SDXL_LAYERS = {
    "lora_unet_input_blocks_4_1_transformer_blocks_1_attn2_to_k": (640, 2048),
    "lora_unet_output_blocks_2_1_transformer_blocks_9_attn1_to_out_0": (1280, 1280),
    "lora_unet_input_blocks_1_0_in_layers_2": (320, 320, 3, 3),
    "lora_te2_text_model_encoder_layers_30_mlp_fc1": (5120, 1280),
}
SMALL = {"lora_unet_blocks_0_wide": (40, 24), "lora_unet_blocks_1_filters": (12, 6, 3, 3)}


def attention(blocks, width):
    return {f"transformer.transformer_blocks.{block}.attn.to_q": (width, width) for block in blocks}


def lokr(stem):
    shapes = {"lokr_w1": (4, 2), "lokr_w2_a": (12, 3), "lokr_w2_b": (3, 24)}
    return {f"{stem}.{name}": torch.randn(shape) for name, shape in shapes.items()} | {f"{stem}.alpha": torch.tensor(6)}


def test_info_tells_the_model_from_the_shapes_and_shows_a_strangers_metadata_as_text(tmp_path):
    metadata = {
        "ss_base_model_version": "sd_1.5",
        "modelspec.trigger_phrase": "möchi\x1b[2J\x9b\u202e cat",
        "ss_tag_frequency": json.dumps({"10_a": {"cat": 2, "dog\a": 3}, "5_b": {" cat": 4, "odd": "x"}, "c": 1}),
        "ss_\x1b]0;title\a": "line\nbreak",
        "modelspec.thumbnail": "x" * 10_000,
    }
    tensors = random_lora(SDXL_LAYERS, 4, 2, dtype=torch.float16, names=KOHYA)
    tensors |= random_lora(dict([*SDXL_LAYERS.items()][:1]), 8, 1, dtype=torch.float16, names=KOHYA)
    file = save(tmp_path / "cat.safetensors", tensors, metadata)
    printed = adapter("info", file, "--json").stdout
    expected = {"kind": "lora + locon", "family": "sdxl", "release": "SDXL", "form": "kohya", "dtype": "fp16"}
    expected |= {"layers": 4, "rank": 8, "networks": {"text_encoder_2": 1, "unet": 3}, "resizable": True}
    expected |= {"ranks": [{"rank": 4, "alpha": 2, "layers": 3}, {"rank": 8, "alpha": 1, "layers": 1}]}
    expected |= {"tags": [{"tag": "cat", "count": 6}, {"tag": "dog\a", "count": 3}], "metadata": metadata}
    assert json.loads(printed).items() >= (expected | {"trigger": metadata["modelspec.trigger_phrase"]}).items()
    text = adapter("info", file).stdout
    assert (printed + text).replace("\n", "").isprintable()
    assert len(text) < 1500
    for words in ("sdxl, with the sizes of SDXL", "4 (alpha 2) in 3 layers", "möchi", "cat (6)", "line break"):
        assert words in text


@pytest.mark.covering(release=["sdxl-base", "sd3.5-medium", "z-image"])
@pytest.mark.parametrize("release", FAMILIES)
def test_converting_there_and_back_keeps_every_update(standin, tmp_path, release):
    """Baking reads the names against the model itself."""
    model = standin(release)
    layers = layers_of(model) | (layers_of(model, "text_encoder") if release in WITH_CLIP else {})
    layers = {stem: shape for stem, shape in layers.items() if not stem.endswith(".0.attn.to_k")}
    tensors = random_lora(layers, 2, 3)
    file, there, back = (tmp_path / f"{name}.safetensors" for name in ("peft", "kohya", "diffusers"))
    adapter("convert", save(file, tensors), "--to", "kohya", "--out", there)
    assert all(
        re.fullmatch(r"lora_(unet|te1?)_[\w-]+\.(alpha|lora_(down|up)\.weight)", key) for key in read_tensors(there)
    )
    adapter("bake", there, "--model", model, "--out", tmp_path / "baked")
    assert_baked(weights_of(model), weights_of(tmp_path / "baked"), of_weights(updates_in(tensors)))

    adapter("convert", there, "--to", "diffusers", "--out", back)
    assert {len(down) for key, down in read_tensors(back).items() if ".lora_A." in key} == {2}
    pipeline = load_reference(model).pipeline
    pipeline.load_lora_weights(tmp_path, weight_name=back.name)
    loaded = {
        f"{part}.{path.removeprefix('text_model.')}": layer.get_delta_weight("default_0").flatten(1)
        for part, network in pipeline.components.items()
        if isinstance(network, torch.nn.Module)
        for path, layer in network.named_modules()
        if hasattr(layer, "lora_A")
    }
    expected = {stem.replace(".text_model.", "."): update for stem, update in updates_in(tensors).items()}
    assert_updates(loaded, expected)


def test_a_few_layers_of_a_published_unet_get_its_block_numbers(tmp_path):
    tensors = random_lora(SDXL_LAYERS, 2, 1, dtype=torch.bfloat16, names=KOHYA)
    out, back = tmp_path / "out.safetensors", tmp_path / "back.safetensors"
    adapter("convert", save(tmp_path / "in.safetensors", tensors), "--to", "diffusers", "--out", out)
    assert updates_in(read_tensors(out)).keys() == {
        "unet.down_blocks.1.attentions.0.transformer_blocks.1.attn2.to_k",
        "unet.up_blocks.0.attentions.2.transformer_blocks.9.attn1.to_out.0",
        "unet.down_blocks.0.resnets.0.conv1",
        "text_encoder_2.text_model.encoder.layers.30.mlp.fc1",
    }
    assert {tensor.dtype for tensor in read_tensors(out).values()} == {torch.bfloat16}
    assert adapter("convert", out, "--to", "kohya", "--out", back).stderr == ""
    assert_updates(updates_in(read_tensors(back)), updates_in(tensors))


PUBLISHED = {"sdxl-base": "SDXL", "sd1.5": "SD 1.5", "sd3-medium": "SD3 medium", "sd3.5-medium": "SD3.5 medium"}
PUBLISHED |= {"sd3.5-large": "SD3.5 large", "flux1-dev": "FLUX.1", "flux2-klein-4b": "FLUX.2 klein 4B"}
PUBLISHED |= {"flux2-klein-9b": "FLUX.2 klein 9B", "flux2-dev": "FLUX.2 dev", "z-image": "Z-Image"}
PUBLISHED |= {"krea2-raw": "Krea 2", "anima": "Anima", "qwen-image": "Qwen-Image"}


@pytest.mark.covering(release=["sdxl-base"])
@pytest.mark.parametrize("release", PUBLISHED)
def test_the_outlines_have_the_published_shapes(tmp_path, release):
    layers = {}
    for table in release_data(f"releases/{release}/shapes").glob("[ut][nr]*.tsv"):
        for name, sides in (line.split("\t")[:2] for line in table.read_text().splitlines()):
            if name.endswith(".weight") and "," in sides:
                layers[f"{table.stem}.{name.removesuffix('.weight')}"] = [*map(int, sides.split(","))]
    assert info(save(tmp_path / "all.safetensors", random_lora(layers, 1)))["release"] == PUBLISHED[release]


def test_a_file_that_suits_several_families_is_not_guessed_at(tmp_path):
    file, out = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    convert = ("convert", file, "--to", "kohya", "--out", out)
    save(file, random_lora(attention([0, 18], 3072), 1))
    refuses(convert, "FLUX.1", "Qwen-Image", "--model")
    save(file, random_lora(attention([18], 3072), 1), {"modelspec.architecture": "Flux.1-dev/lora"})
    adapter(*convert)
    assert read_tensors(out)["lora_unet_double_blocks_18_img_attn_qkv.lora_up.weight"].shape == (9216, 1)
    [width] = {shape[0] for stem, shape in layers_of(MINIATURE).items() if stem.endswith("attn.to_q")}
    save(file, random_lora(attention([0], width), 1))
    adapter(*convert, "--model", MINIATURE)
    assert updates_in(read_tensors(out)).keys() == {"lora_unet_double_blocks_0_img_attn_qkv"}


def test_other_kinds_convert_to_kohyas_form_and_have_no_rank_to_change(tmp_path):
    tensors, out = lokr("diffusion_model.double_blocks.3.img_mod.lin"), tmp_path / "out.safetensors"
    file = save(tmp_path / "lokr.safetensors", tensors, {"ss_base_model_version": "flux1"})
    assert info(file).items() >= {"kind": "lokr", "family": "flux1", "rank": 3, "resizable": False}.items()
    adapter("convert", file, "--to", "kohya", "--out", out)
    stem = "lora_unet_double_blocks_3_img_mod_lin"
    expected = {f"{stem}.{key.rsplit('.', 1)[1]}": tensor.float() for key, tensor in tensors.items()}
    torch.testing.assert_close(read_tensors(out), expected, rtol=0, atol=0)
    refuses(("convert", file, "--to", "diffusers", "--out", out), "lokr", "bake")
    refuses(("resize", file, "--rank", 1, "--out", out), "lokr", "bake")
    assert sorted(tmp_path.iterdir()) == [file, out]


def test_changes_to_norms_and_biases_are_added_up_in_kohyas_form(tmp_path):
    norm, out = "lora_unet_input_blocks_4_1_norm", tmp_path / "out.safetensors"
    others = {f"{norm}.w_norm": torch.randn(640), f"{norm}.b_norm": torch.randn(640)}
    first = save(tmp_path / "a", random_lora({"unet.mid_block.attentions.0.proj_in": (1280, 1280)}, 1))
    second = save(tmp_path / "b", random_lora(SDXL_LAYERS, 1, names=KOHYA) | others)
    adapter("merge", first, second, f"{second}:2", "--out", out)
    merged = read_tensors(out)
    assert updates_in(merged).keys() == {*SDXL_LAYERS, "lora_unet_middle_block_1_proj_in"}
    torch.testing.assert_close({key: merged[key] for key in others}, {key: 3 * one for key, one in others.items()})
    refuses(("convert", second, "--to", "diffusers", "--out", out), "norms", "bake")


def truncated(update, rank):
    left, values, right = torch.linalg.svd(update, full_matrices=False)
    return left[:, :rank] * values[:rank] @ right[:rank]


def test_resizing_matches_torchs_svd_and_brings_the_metadata_up_to_date(tmp_path):
    """Of a family that Gesso does not know. One layer's rank is higher than its side, and one is low already."""
    tensors = random_lora(SMALL, 16, 4, names=KOHYA) | random_lora({"lora_te_low": (9, 7)}, 3, 5, names=KOHYA)
    tensors["lora_unet_norm.diff"] = torch.randn(5)
    metadata = {"ss_network_dim": "16", "ss_network_args": '{"conv_dim": "16", "weights": "/home/ann/a.pt"}'}
    metadata |= {"ss_sd_model_name": "C:\\Users\\ann\\base.safetensors", "ss_seed": "7", "sshs_model_hash": "ab"}
    file, out = save(tmp_path / "in.safetensors", tensors, metadata), tmp_path / "out.safetensors"
    said = adapter("resize", file, "--rank", 3, "--out", out).stdout
    whole = updates_in(tensors)
    expected, resized = {stem: truncated(update, 3) for stem, update in whole.items()}, read_tensors(out)
    assert_updates(updates_in(resized), expected)
    assert resized.keys() == tensors.keys()
    assert resized["lora_unet_blocks_1_filters.lora_down.weight"].shape == (3, 6, 3, 3)
    assert all(resized[key].equal(tensors[key]) for key in tensors if "blocks" not in key)

    overall = sum(one.square().sum() for one in expected.values()) / sum(one.square().sum() for one in whole.values())
    least, stem = min((expected[stem].norm() / whole[stem].norm(), stem) for stem in whole)
    shares = [float(share) for share in re.findall(r"([\d.]+)%", said)]
    assert shares == pytest.approx([100 * overall.sqrt().item(), 100 * least.item()], abs=0.1)
    assert stem in said
    written = metadata_of(out)
    assert json.loads(written.pop("ss_network_args")) == {"conv_dim": "3", "conv_alpha": "3", "weights": "a.pt"}
    assert written.items() >= {"ss_sd_model_name": "base.safetensors", "ss_seed": "7", "ss_network_dim": "3"}.items()
    assert "sshs_model_hash" not in written


def test_resizing_takes_the_scale_from_pefts_config(tmp_path):
    tensors, out = random_lora({"base_model.model.to_q": (20, 12)}, 4), tmp_path / "small.safetensors"
    LoraConfig(r=4, lora_alpha=6, use_rslora=True).save_pretrained(tmp_path)
    adapter("resize", save(tmp_path / "adapter_model.safetensors", tensors), "--rank", 2, "--out", out)
    assert_updates(updates_in(read_tensors(out)), {s: truncated(3 * u, 2) for s, u in updates_in(tensors).items()})


def test_merging_is_exact_even_from_half_precision(tmp_path):
    first = random_lora(SMALL, 4, 3, dtype=torch.float16, names=KOHYA)
    second = random_lora(dict([*SMALL.items()][:1]), 2, 7, seed=1, dtype=torch.float16, names=KOHYA)
    headers = [
        {"modelspec.trigger_phrase": word, "ss_seed": word, "ss_optimizer": "adamw"}
        | {"ss_tag_frequency": json.dumps({"img": {word: 1}})}
        for word in ("cat", "dog")
    ]
    files = save(tmp_path / "a.safetensors", first, headers[0]), save(tmp_path / "b:2", second, headers[1])
    words, out = (f"{files[0]}:-0.3", files[1]), tmp_path / "both.safetensors"
    assert "--dtype fp16" in adapter("merge", *words, "--out", out).stdout
    expected = sum_of((-0.3, updates_in(first)), (1, updates_in(second)))
    assert_updates(updates_in(read_tensors(out)), expected)
    written = metadata_of(out)
    assert written.items() >= {"modelspec.trigger_phrase": "cat, dog", "modelspec.merged_from": "a:-0.3, b:2:1"}.items()
    assert [*json.loads(written["ss_tag_frequency"]).values()] == [{"cat": 1}, {"dog": 1}]
    assert written.keys() & {"ss_seed", "ss_optimizer"} == {"ss_optimizer"}
    adapter("merge", *words, "--rank", 3, "--dtype", "fp32", "--out", out)
    assert_updates(updates_in(read_tensors(out)), {stem: truncated(update, 3) for stem, update in expected.items()})


def test_merging_joins_fused_and_split_layers(tmp_path):
    split = {"transformer.transformer_blocks.7.attn.to_v": (8, 8), "transformer.norm_out.linear": (16, 8)}
    split["transformer.single_transformer_blocks.30.proj_mlp"] = (32, 8)
    fused = {"lora_unet_double_blocks_7_img_attn_qkv": (24, 8), "lora_unet_single_blocks_30_linear1": (56, 8)}
    first, second = random_lora(fused, 3, 1, names=KOHYA), random_lora(split, 2, seed=1)
    files, out = [save(tmp_path / name, one) for name, one in (("a", first), ("b", second))], tmp_path / "c.safetensors"
    adapter("merge", f"{files[0]}:0.5", f"{files[1]}:-2", "--out", out)
    values, modulation, mlp = (updates_in(second)[stem] for stem in split)
    stacked = [torch.cat([torch.zeros(16, 8), values]), torch.cat([torch.zeros(24, 8), mlp])]
    as_fused = dict(zip(fused, stacked, strict=True)) | {
        "lora_unet_final_layer_adaLN_modulation_1": modulation.roll(8, 0)
    }
    assert_updates(updates_in(read_tensors(out)), sum_of((0.5, updates_in(first)), (-2, as_fused)))


SOUND = random_lora(SMALL, 2, 1, names=KOHYA)
UP = "lora_unet_blocks_0_wide.lora_up.weight"
BAD_FILES = {
    "empty": (b"", "truncated"),
    "model": ({"vae.conv_in.weight": torch.ones(2, 2), "\x1b[31m": torch.ones(1)}, "not an adapter"),
    "nan": (SOUND | {UP: torch.full((40, 2), torch.nan)}, "NaN"),
    "half": ({key: tensor for key, tensor in SOUND.items() if key != UP}, "damaged"),
    "shape": (SOUND | {UP: torch.ones(41, 2)}, "different models"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_refused_and_nothing_is_written(tmp_path, case):
    contents, words = BAD_FILES[case]
    bad, sound = tmp_path / "bad.safetensors", save(tmp_path / "sound.safetensors", SOUND)
    bad.write_bytes(contents) if isinstance(contents, bytes) else save(bad, contents)
    message = refuses(("merge", sound, bad, "--out", tmp_path / "out.safetensors"), bad, words)
    assert message.strip().isprintable()
    assert sorted(tmp_path.iterdir()) == [bad, sound]


def test_other_families_and_an_input_as_the_output_are_refused(tmp_path):
    sdxl = save(tmp_path / "sdxl.safetensors", random_lora(SDXL_LAYERS, 1, names=KOHYA))
    qwen = save(tmp_path / "qwen.safetensors", random_lora(attention([59], 3072), 1))
    refuses(("merge", sdxl, qwen, "--out", tmp_path / "out.safetensors"), "is for SDXL", "is for Qwen-Image")
    (tmp_path / "link.safetensors").hardlink_to(qwen)
    refuses(("resize", qwen, "--rank", 1, "--out", tmp_path / "link.safetensors"), "also an input")
