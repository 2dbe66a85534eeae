"""Resolutions, square crops, LoRA+, the newer optimizers and Weights & Biases, from each trainer that has them."""

import json

import pytest
from importing import SECRET, Imported

SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
KOHYA = {"pretrained_model_name_or_path": SDXL, "network_module": "networks.lora", "train_data_dir": "photos"}
ONETRAINER = {"__version": 11, "model_type": "STABLE_DIFFUSION_XL_10_BASE", "training_method": "LORA"}
ONETRAINER |= {"base_model_name": SDXL, "learning_rate": 2e-3, "layer_filter": "attn"}
SIMPLETUNER = {"model_family": "flux", "model_type": "lora", "data_backend_config": "data.json"}
MUSUBI = "python flux_2_train_network.py --dit m.safetensors --network_module networks.lora_flux_2 "
DIFFUSERS = "python train_dreambooth_lora_sdxl.py --instance_data_dir photos --instance_prompt kite "
SQUARES = [{"instance_data_dir": "photos", "crop": True, "resolution": 512, "resolution_type": "pixel"}]


def ai_toolkit(*datasets, **process):
    model = {"name_or_path": SDXL, "arch": "sdxl"}
    return {"type": "sd_trainer", "model": model, "network": {"type": "lora"}, "datasets": datasets} | process


def optimizer(name, **options):
    return ONETRAINER | {"optimizer": {"optimizer": name} | options}


def imported(project, source):
    (project.folder / "source").write_text(source if isinstance(source, str) else json.dumps(source))
    (project.folder / "data.json").write_text(json.dumps(SQUARES))
    return Imported(project, "source")


CASES = {
    "kohya": (
        KOHYA
        | {"resolution": "768,768", "log_with": "wandb", "wandb_api_key": SECRET, "sample_at_first": True}
        | {"network_args": ["loraplus_lr_ratio=16"], "optimizer_type": "came_pytorch.CAME"}
        | {"optimizer_args": ["betas=(0.9,0.99,0.999)", "eps=(1e-30,1e-12)"]},
        {"data.0.buckets": False, "trackers.wandb": "network_train", "adapter.lr_ratio": 16, "optimizer.name": "came"}
        | {"optimizer.betas": [0.9, 0.99, 0.999], "optimizer.eps": [1e-30, 1e-12]},
        "",
    ),
    "kohya, with a ratio for each group": (
        KOHYA
        | {"resolution": "512,768", "enable_bucket": False, "log_with": "all", "log_tracker_name": "cats"}
        | {"network_args": ["loraplus_unet_lr_ratio=16", "loraplus_text_encoder_lr_ratio=4"]}
        | {"optimizer_type": "prodigyplus.ProdigyPlusScheduleFree", "lr_scheduler": "cosine", "learning_rate": 1}
        | {"optimizer_args": ["eps=None", "use_orthograd=True", "use_schedulefree=False", "factored_fp32=True"]},
        {"data.0.buckets": None, "trackers.wandb": "cats", "adapter.lr_ratio": 16, "scheduler.name": None}
        | {"optimizer.name": "prodigy_schedule_free", "optimizer.eps": "atan2", "optimizer.use_orthograd": True},
        "enable_bucket network_args.loraplus_text_encoder_lr_ratio optimizer_args.use_schedulefree",
    ),
    "kohya, without text encoders": (
        KOHYA
        | {"enable_bucket": True, "log_with": "tensorboard", "log_tracker_name": "cats"}
        | {"network_args": ["loraplus_unet_lr_ratio=8", "loraplus_lr_ratio=4"], "network_train_unet_only": True}
        | {"optimizer_type": "torch.optim.Muon"},
        {"data.0.buckets": True, "trackers.wandb": None, "adapter.lr_ratio": 8, "optimizer.name": "muon"}
        | {"optimizer.adjust_lr_fn": "original", "optimizer.weight_decay": 0.1},
        "",
    ),
    "kohya, a LoHa": (
        KOHYA
        | {"network_module": "lycoris.kohya", "network_args": ["algo=loha", "loraplus_lr_ratio=4"]}
        | {"no_metadata": True},
        {"adapter.lr_ratio": None, "output.tags": False},
        "network_args.loraplus_lr_ratio",
    ),
    "musubi-tuner": (
        MUSUBI + f"--network_args loraplus_lr_ratio=4 --log_with wandb --wandb_api_key {SECRET} "
        "--optimizer_type pytorch_optimizer.CAME --no_metadata",
        {"adapter.lr_ratio": 4, "trackers.wandb": "network_train", "optimizer.name": "came", "output.tags": False},
        "",
    ),
    "diffusers": (
        DIFFUSERS + "--report_to wandb",
        {"data.0.buckets": False, "trackers.wandb": "train_dreambooth_lora_sdxl"},
        "",
    ),
    "ai-toolkit": (
        ai_toolkit(
            {"folder_path": "photos", "resolution": [768, 512, 768]},
            {"folder_path": "photos", "square_crop": True},
            {"folder_path": "photos", "buckets": False},
            logging={"use_wandb": True},
        ),
        {"data.0.resolution": [512, 768], "data.1.resolution": 768, "data.1.upscale": False, "data.1.buckets": None}
        | {"data.2.buckets": False, "data.2.upscale": None, "data.3.buckets": False, "trackers.wandb": "ai-toolkit"},
        "",
    ),
    "SimpleTuner": (
        SIMPLETUNER | {"report_to": "wandb", "optimizer": "prodigy", "learning_rate": 1, "prodigy_steps": 300},
        {"data.0.buckets": False, "trackers.wandb": "simpletuner", "optimizer.name": "prodigy_schedule_free"}
        | {"optimizer.prodigy_steps": 300, "optimizer.split_groups_mean": True},
        "",
    ),
    "OneTrainer's CAME": (
        optimizer("CAME", beta1=0.8, beta3=0.99, eps2=1e-12, use_cautious=True, d0=5) | {"resolution": "768x768"},
        {"optimizer.betas": [0.8, 0.999, 0.99], "optimizer.eps": [1e-30, 1e-12], "data.0.buckets": False},
        "optimizer.use_cautious",
    ),
    "OneTrainer's Muon": (
        optimizer("MUON", MuonWithAuxAdam=True, muon_adam_lr=5e-4, muon_adam_config={"beta2": 0.99, "eps": 1e-8})
        | {"aspect_ratio_bucketing": False},
        {"optimizer.name": "muon", "optimizer.adjust_lr_fn": "original", "optimizer.adam_lr_ratio": 0.25}
        | {"optimizer.adam_betas": [0.9, 0.99], "optimizer.adam_eps": 1e-8, "data.0.buckets": False},
        "",
    ),
    "OneTrainer's Prodigy": (
        optimizer("PRODIGY_PLUS_SCHEDULE_FREE", beta2=0.95, beta3=0.9, eps=None, factored=False, use_schedulefree=True)
        | {"resolution": "512,768", "epochs": 5},
        {"optimizer.name": "prodigy_schedule_free", "optimizer.betas": [0.9, 0.95], "optimizer.beta3": 0.9}
        | {"optimizer.eps": "atan2", "optimizer.factored": False, "train.epochs": 3},
        "epochs",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_is_carried_over(project, case):
    source, expected, unsupported = CASES[case]
    result = imported(project, source)
    result.has(expected)
    assert result.unsupported() == set(unsupported.split())


def test_onetrainers_run_keeps_its_length_and_each_concepts_share(project):
    """There each of 12 epochs uses an image once, and twice in the second concept."""
    own = {"path": "photos", "balancing": 2, "image": {"enable_resolution_override": True, "resolution_override": "80"}}
    run = {"resolution": "32,48,64", "epochs": 12, "batch_size": 1, "save_every": 6, "save_every_unit": "EPOCH"}
    result = imported(project, ONETRAINER | run | {"concepts": [{"path": "photos"}, own]})
    result.has({"data.0.resolution": [32, 48, 64], "data.0.repeats": 1, "data.1.repeats": 6})
    result.has({"train.epochs": 4, "output.export_every": "2 epochs"})
    assert result.unsupported() == set()
    assert len(project.uses({"model.path": project.model, "adapter": {}, "optimizer": {}})) == 12 * 6 * (1 + 2)
