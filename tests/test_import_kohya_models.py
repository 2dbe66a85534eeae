"""Which model and method `gesso import` takes a job of kohya's to be for."""

import json

import numpy as np
import pytest
from importing import Imported
from safetensors.numpy import save_file

MODEL = "pretrained_model_name_or_path"
LEFTOVERS = {"ae": "ae.sft", "timestep_sampling": "sigmoid", "model_prediction_type": "raw", "min_snr_gamma": 5}


def write(project, source):
    (project.folder / "source").write_text(source if isinstance(source, str) else json.dumps(source))
    return "source"


def write_models(project):
    """Each has the name of another family."""
    for name, pipeline in {"flux1-mix": "StableDiffusionXLPipeline", "sdxl-mix": "PixArtSigmaPipeline"}.items():
        (project.folder / name).mkdir()
        (project.folder / name / "model_index.json").write_text(json.dumps({"_class_name": pipeline}))
    tensors = {"model.diffusion_model.input_blocks.0.0.weight": np.zeros((8, 4, 3, 3), np.float32)}
    save_file(tensors, project.folder / "sdxl.safetensors")
    (project.folder / "ponyMix.safetensors").write_text("a download that failed")


@pytest.mark.parametrize(
    "source",
    [
        {MODEL: "./flux1-mix", "flux1_checkbox": True},
        {MODEL: "D:\\flux\\sd_xl_base_1.0.safetensors", "network_module": "networks.lora_flux"},
        {MODEL: "ponyMix.safetensors", "network_module": "lycoris.kohya"},
        {MODEL: "mine.safetensors", "network_module": "networks.lora"},
    ],
)
def test_keys_left_from_another_family_do_not_choose_the_model(project, source):
    write_models(project)
    result = Imported(project, write(project, source | LEFTOVERS))
    result.has({"objective.min_snr": 5, "objective.timesteps": None, "model.vae": None})
    assert {result.fates[key] for key in ("ae", "timestep_sampling", "model_prediction_type")} == {"not needed"}
    is_guess = any("was read as SDXL" in key["remark"] for key in result.report["keys"])
    assert is_guess == (source[MODEL] == "mine.safetensors")


@pytest.mark.parametrize(
    ("source", "is_guess"),
    [
        ({MODEL: "runwayml/stable-diffusion-v1-5"}, False),
        ({MODEL: "sdxl.safetensors", "sdxl": True}, False),
        ({MODEL: "mine.ckpt", "max_resolution": "768,768", "sdxl": False}, False),
        ({MODEL: "mine.ckpt", "resolution": "512,512"}, True),
    ],
)
def test_sd15_is_told_from_sdxl(project, source, is_guess):
    write_models(project)
    result = Imported(project, write(project, source | LEFTOVERS | {"network_module": "networks.lora", "clip_skip": 2}))
    result.has({"model.clip_skip": 2, "objective.min_snr": 5, "objective.timesteps": None})
    assert any("was read as SD 1.5" in key["remark"] for key in result.report["keys"]) == is_guess


def test_the_script_says_whether_an_adapter_is_trained(project):
    (project.folder / "job.toml").write_text('network_module = "networks.lora"\nnetwork_dim = 8')
    result = Imported(project, write(project, "python sdxl_train.py --config_file job"))
    result.has({"adapter.name": "none"})
    assert result.fates["network_dim"] == "not needed"


def test_the_guis_fields_for_each_family(project):
    fields = {"LoRA_type": "Standard", "sdxl": False, "clip_l": "a", "sd3_clip_l": "b", "t5xxl_max_token_length": 512}
    fields |= {"network_dim": 4, "weighting_scheme": "logit_normal", "timestep_sampling": "sigma"}
    result = Imported(project, write(project, fields | {"sd3_checkbox": True}))
    result.has({"model.clip_l": "b", "model.max_tokens": 256, "objective.timesteps": "logit_normal"})
    result = Imported(project, write(project, fields | {"flux1_checkbox": True, "split_mode": True}))
    result.has({"model.clip_l": "a", "model.max_tokens": 512, "objective.timesteps": "uniform"})
    result.has({"adapter.targets": ["single_transformer_blocks.*"]})


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ({MODEL: "stabilityai/stable-diffusion-2-1"} | LEFTOVERS, "SD 2"),
        ("python train_network.py --v2 --network_dim 8", "SD 2"),
        ({MODEL: "z_image_bf16.safetensors"}, "musubi-tuner"),
        ({MODEL: "./sdxl-mix"}, "PixArtSigmaPipeline"),
        ({MODEL: "flux1-kontext-dev.safetensors"}, "Kontext"),
        ("python train_textual_inversion_XTI.py --token_string qlv", "XTI"),
        ("python train_textual_inversion.py --init_word cat", "no token_string"),
        ({MODEL: "sd_xl_base_1.0.safetensors", "conditioning_data_dir": "edges", "cond_emb_dim": 32}, "LLLite"),
        ({MODEL: "sd_xl_base_1.0.safetensors", "instance_data_dir": "a"}, "not a config of kohya's"),
        ("python flux_train_network.py --model_type chroma", "Chroma"),
        ("python lumina_train.py --seed 1", "Lumina"),
        (f"python flux_train.py --{MODEL} ./flux1-mix", "flux_train.py is for FLUX.1"),
        ("python my_train_network.py --network_dim 8", "my_train_network.py, which is no script"),
        ("python sdxl_train_network.py --unet_lr 0 --network_train_unet_only", "trains nothing"),
    ],
)
def test_other_models_methods_and_scripts_are_refused_by_name(project, source, reason):
    write_models(project)
    project.refuses("nothing was written", reason, words=("import", write(project, source), "-o", "new.toml"))
