"""Model files as people download them, with their oddities. diffusers and transformers say what they mean."""

import json
import shutil

import diffusers
import pytest
import torch
import transformers
from parity import PICTURE, PROMPT, UPDATE, assert_same, check_encoders, our_picture, their_picture
from PIL import Image
from safetensors.torch import load_file, save_file
from support import Project, column, read_tensors
from tekken import assert_tokenizes_as, tekken_of
from transformers.integrations.mistral.tokenizer import MistralConverter

from tools.photographs import CAPTIONS
from tools.reference.families import load_reference

CLIP_L = "text_encoder/model.safetensors"


def change_json(file, **changes):
    contents = json.loads(file.read_text()) | changes
    file.write_text(json.dumps({key: value for key, value in contents.items() if value is not None}))


@pytest.mark.parametrize("adapter", ["dora", "none"])
def test_sdxl_never_runs_the_last_layer_of_clip_l(standin, tmp_path, adapter):
    project = Project(tmp_path, standin("sdxl-base"))
    settings = {"adapter.name": adapter, "adapter.text_encoders": True, "train.steps": 2}
    expected = column(project.train(settings | {"output.dir": "sound"}), "loss")
    picture = their_picture(load_reference(project.model))
    file = project.own_model() / CLIP_L
    sound = read_tensors(file)
    last = [name for name in sound if ".layers.1." in name or "final_layer_norm" in name]
    save_file(sound | {name: sound[name] * torch.nan for name in last}, file)

    assert column(project.train(settings), "loss") == expected
    assert_same(our_picture(project.model, tmp_path), picture)
    if adapter == "none":
        exported = load_file(project.run / "exports/cat-000002" / CLIP_L)
        assert {name for name, tensor in exported.items() if tensor.isnan().all()} == set(last)
        return
    project.train({"output.dir": "frozen"})
    read = "text_model.encoder.layers.0.mlp.fc1.weight"
    save_file(sound | {read: sound[read] * torch.nan}, file)
    project.refuses("not finite", settings={"output.dir": "damaged"})


def test_sd3_takes_the_identity_for_a_clip_l_without_a_projection(standin, tmp_path):
    project = Project(tmp_path, standin("sd3-medium", "SINGLE_FILE"))
    for folder in ("text_encoder", "text_encoder_2"):
        tensors = read_tensors(project.model / folder / "model.safetensors")
        del tensors["text_projection.weight"]
        save_file(tensors, tmp_path / folder)
    reference = load_reference(project.model)
    torch.nn.init.eye_(reference.pipeline.text_encoder.text_projection.weight)
    settings = {"model.clip_l": tmp_path / "text_encoder"}
    assert_same(our_picture(project.model, tmp_path, settings=settings), their_picture(reference))
    project.train(settings | {"adapter.name": "none", "train.steps": 1})
    assert load_file(project.run / "exports/cat-000001" / CLIP_L)["text_projection.weight"].equal(torch.eye(64))
    project.refuses("text_projection.weight", settings={"model.clip_g": tmp_path / "text_encoder_2", "output.dir": "g"})


@pytest.mark.parametrize("release", ["flux1-dev", "sd3-medium"])
def test_a_whole_clip_gives_its_text_half(standin, tmp_path, release):
    model = standin(release, "SINGLE_FILE")
    reference = load_reference(model)
    half = reference.pipeline.text_encoder
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = half.config.to_dict() | {"projection_dim": 512}
    whole = transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=vision, projection_dim=64))
    renamed = {
        name if name.startswith("text_") else f"text_model.{name}": tensor for name, tensor in half.state_dict().items()
    }
    assert not whole.load_state_dict(renamed, strict=False).unexpected_keys
    whole.save_pretrained(tmp_path / "clip")
    for path in ("clip", "clip/model.safetensors"):
        assert_same(our_picture(model, tmp_path, settings={"model.clip_l": tmp_path / path}), their_picture(reference))


def test_sd3_takes_clip_g_in_openclips_layout(standin, tmp_path):
    """SDXL's single file has that layout, and is checked against diffusers' converter."""
    donor = Project(tmp_path, standin("sdxl-base", "SINGLE_FILE"))
    model = standin("sd3-medium", "SINGLE_FILE")
    whole, prefix = read_tensors(donor.single_file()[0]), "conditioner.embedders.1.model."
    save_file({name.removeprefix(prefix): whole[name] for name in whole if prefix in name}, tmp_path / "open_clip")
    expected = our_picture(model, tmp_path, settings={"model.clip_g": donor.model / "text_encoder_2"})
    assert_same(our_picture(model, tmp_path, settings={"model.clip_g": tmp_path / "open_clip"}), expected)


def test_a_vae_with_a_smaller_decoder(standin, tmp_path):
    stock = standin("flux2-klein-base-4b", "SINGLE_FILE")
    model = shutil.copytree(stock, tmp_path / "small")
    config = json.loads((model / "vae/config.json").read_text())
    torch.manual_seed(0)
    small = diffusers.AutoencoderKLFlux2.from_config(config | {"decoder_block_out_channels": (32, 32, 32, 96)})
    small.save_pretrained(model / "vae")
    expected = their_picture(load_reference(model))
    bare = {"model.vae": model / "vae/diffusion_pytorch_model.safetensors"}
    project = Project(tmp_path, stock)
    denoiser, parts = project.single_file()
    for path, settings in ((model, {}), (stock, bare), (denoiser, parts | bare)):
        assert_same(our_picture(path, tmp_path, settings=settings), expected)
    project.train(PICTURE | bare | {"adapter.name": "none", "train.steps": 1, "sample.prompts": [PROMPT]})
    drawn = Image.open(project.run / "samples/cat-000001-1.png")
    assert_same(drawn, their_picture(load_reference(project.run / "exports/cat-000001")))


def all_in_one(project, encoder, **more):
    file, _ = project.single_file()
    sources = {
        "model.diffusion_model.": read_tensors(file),
        "vae.": read_tensors(project.model / "vae/diffusion_pytorch_model.safetensors"),
        f"text_encoders.{encoder}.transformer.": read_tensors(project.model / "text_encoder/model.safetensors") | more,
    }
    save_file({prefix + name: tensor for prefix, part in sources.items() for name, tensor in part.items()}, file)
    return file


@pytest.mark.parametrize(
    ("release", "encoder"),
    [("flux2-klein-base-4b", "qwen3_4b"), ("flux2-klein-base-4b", "qwen3_8b"), ("flux2-dev", "mistral3_24b")],
)
def test_an_all_in_one_file_of_flux2(standin, tmp_path, release, encoder):
    project = Project(tmp_path, standin(release, "SINGLE_FILE"))
    picture = our_picture(all_in_one(project, encoder), tmp_path, settings={"model.tokenizers": project.model})
    assert_same(picture, their_picture(load_reference(project.model)))


def test_mistrals_own_tokenizer_is_used(standin, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project = Project(tmp_path, standin("flux2-dev", "SINGLE_FILE"))
    captions = CAPTIONS | {"odd.png": "Café № 1999,\tnaïve\u00ad 猫 [INST] <SPECIAL_8>  photos!"}
    project.add_picture("odd.png", Image.new("RGB", (64, 64)), captions["odd.png"].encode())
    text = json.dumps(tekken_of(project.model))
    (tmp_path / "tekken.json").write_text(text)
    settings = {"model.max_tokens": 200}
    settings["model.path"] = all_in_one(
        project, "mistral3_24b", tekken_model=torch.tensor(list(text.encode()), dtype=torch.uint8)
    )

    theirs = MistralConverter(str(tmp_path / "tekken.json")).converted()
    assert_tokenizes_as(project, settings, theirs)
    [converted] = tmp_path.glob("xdg-cache/gesso/tokenizers/*")
    assert transformers.AutoTokenizer.from_pretrained(converted).encode(captions["odd.png"]) == [
        token for token in theirs.encode(captions["odd.png"]).ids if token != theirs.token_to_id("<pad>")
    ]


def test_flux2_dev_pads_on_the_left_unless_its_files_name_a_side(standin, tmp_path):
    """One cache serves all three, so an entry of the other side would show."""
    project = Project(tmp_path, standin("flux2-dev"))
    left, config = project.model, project.own_model() / "tokenizer/tokenizer_config.json"
    settings = UPDATE | {"model.max_tokens": 200}
    change_json(config, padding_side="right")
    check_encoders(project.model, project.probe("batches", settings), 200)
    assert transformers.LlamaTokenizerFast.padding_side == "left"
    for name in ("LlamaTokenizerFast", None):
        change_json(config, padding_side=None, tokenizer_class=name)
        check_encoders(left, project.probe("batches", settings), 200)
