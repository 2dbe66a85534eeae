"""Parts of real models, from the hub. Each test is skipped if its model cannot be downloaded."""

import shutil

import pytest
import torch
from huggingface_hub import snapshot_download
from parity import assert_same, check_encoders, our_picture, their_picture
from support import Project

from tools.reference.families import load_reference
from tools.standin import sizes
from tools.standin.releases import write_standin


def download(name, *patterns):
    try:
        return snapshot_download(name, allow_patterns=["*.json", *patterns])
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded ({type(error).__name__})")


def replace(model, source, *parts):
    for part in parts:
        shutil.rmtree(model / part)
        (model / part).symlink_to(source)


def test_t5_of_flan_t5_small(tmp_path):
    flan = download("google/flan-t5-small", "*.safetensors", "*.model")
    model = write_standin(tmp_path / "model", "flux1-dev", sizes.changed(sizes.TINY, t5={"d_model": 512}))
    replace(model, flan, "text_encoder_2", "tokenizer_2")
    check_encoders(model, Project(tmp_path, model).probe("batches"), 512)


def test_the_vae_that_sd15s_users_swap_in(standin, tmp_path):
    """It has the old names for its attention, and its config leaves out the scale."""
    model = shutil.copytree(standin("sd1.5"), tmp_path / "model")
    replace(model, download("stabilityai/sd-vae-ft-mse", "*.safetensors"), "vae")
    check_encoders(model, Project(tmp_path, model).probe("batches"))
    assert_same(our_picture(model, tmp_path), their_picture(load_reference(model)))


def test_sdxls_vae_as_a_folder_and_as_its_original_file(standin, tmp_path):
    vae = download("stabilityai/sdxl-vae", "*.safetensors")
    model = shutil.copytree(standin("sdxl-base"), tmp_path / "model")
    replace(model, vae, "vae")
    check_encoders(model, Project(tmp_path, model).probe("batches"))
    with torch.no_grad():
        expected = their_picture(load_reference(model))
    assert_same(our_picture(model, tmp_path), expected)
    # A file replaces only the weights of a folder's part, whose config stays.
    (model / "vae").unlink()
    (model / "vae").mkdir()
    shutil.copy(f"{vae}/config.json", model / "vae")
    assert_same(our_picture(model, tmp_path, settings={"model.vae": f"{vae}/sdxl_vae.safetensors"}), expected)
