"""`gesso import` on kohya's files. The expected values follow from its meanings and defaults."""

import json

import pytest
from importing import Imported, own

SDXL = "stabilityai/stable-diffusion-xl-base-1.0"
LORA = {"pretrained_model_name_or_path": SDXL, "network_module": "networks.lora", "learning_rate": 3e-4}
GUI = {"pretrained_model_name_or_path": SDXL, "max_resolution": "1024,1024", "sdxl": True, "learning_rate": 3e-4}


def imported(project, source):
    """Of a command, or of arguments."""
    (project.folder / "source").write_text(source if isinstance(source, str) else json.dumps(source))
    return Imported(project, "source")


def test_kohya_toml_with_its_datasets_and_prompts(project):
    result = own(project, "kohya/config.toml")
    result.has({"model.path": "D:/models/base model.safetensors", "model.max_tokens": 225, "train.precision": "fp32"})
    result.has({"adapter.name": "locon", "adapter.rank": 8, "adapter.alpha": 1, "adapter.text_encoders": True})
    result.has({"train.epochs": 3, "train.steps": None, "train.batch_size": 2, "output.keep_exports": 3})
    result.has({"optimizer.name": "prodigy", "optimizer.lr": 2e-4, "optimizer.text_encoder_lr": 3e-4})
    result.has({"optimizer.betas": [0.9, 0.95], "optimizer.d_coef": 2, "optimizer.safeguard_warmup": True})
    result.has({"scheduler.name": "polynomial", "scheduler.power": 2, "scheduler.warmup_share": 0.1})
    result.has({"objective.min_snr": 5, "objective.timestep_range": [0, 0.9], "sample.sampler": "euler"})
    result.has({"data.0.path": "photos", "data.0.resolution": 887, "data.0.repeats": 4, "data.0.captions.keep": 3})
    result.has({"data.0.captions.shuffle": True, "data.0.captions.lines": "first", "data.1.captions.keep": 2})
    result.has({"data.1.captions.shuffle": False, "data.1.regularize": True, "data.1.captions.fallback": "fox"})
    assert result.values["sample.prompts"] == [
        {
            "prompt": 'a fox, "watercolour"',
            "size": "824x1216",
            "steps": 12,
            "guidance": 5.5,
            "seed": 3,
            "negative": "blurry, dark",
        },
        {"prompt": "a café", "size": "512x512", "steps": 30, "guidance": 7.5},
    ]
    assert result.unsupported() == {"optimizer_args.slice_p", "datasets.0.subsets.0.color_aug"}
    assert [line.split()[0] for line in result.report["to_check"]] == ["model.path", "data.1.path"]


def test_a_command_line_is_read_and_never_run_and_its_paths_become_those_of_wsl(project):
    result = own(project, "kohya/train.bat", {"WSL_DISTRO_NAME": "Debian"})
    result.has({"model.path": "/mnt/e/ai/models/flux1-dev.safetensors", "model.vae": "/mnt/e/ai/models/ae.sft"})
    result.has({"data.0.path": "/mnt/e/my photos", "data.0.captions.missing": "folder", "train.precision": "bf16"})
    result.has({"adapter.rank": 4, "adapter.targets": ["transformer_blocks.*"], "adapter.text_encoders": False})
    result.has({"optimizer.relative_step": True, "optimizer.lr": None, "memory.quantize": "fp8", "memory.stream": None})
    result.has({"objective.shift": "resolution", "objective.logit_std": 1.2, "objective.guidance": 3.5})
    result.has({"distributed.nproc": 2, "train.epochs": 2, "output.name": "$(touch ran)"})
    assert not (project.folder / "ran").exists()


def test_a_command_line_wins_over_its_config_file(project):
    own(project, "kohya/config.toml")
    (project.folder / "run.sh").write_text(
        "RANK=64\npython sdxl_train_network.py --config_file=config.toml \\\r\n --network_dim ${RANK}"
    )
    Imported(project, "run.sh").has({"adapter.rank": 64, "train.epochs": 3})


def test_the_guis_json(project):
    result = own(project, "kohya/gui.json")
    result.has({"adapter.name": "lokr", "adapter.factor": 8, "adapter.rank": 4096, "adapter.text_encoders": True})
    result.has({"train.epochs": 6, "train.seed": 7, "distributed.nproc": None, "optimizer.weight_decay": 0.2})
    result.has({"scheduler.cycles": 6, "scheduler.warmup_share": 0.1, "optimizer.lr": 4e-4, "sample.every": "2 epochs"})
    result.has({"objective.noise_offset": 0.05, "objective.pyramid_levels": None, "objective.timesteps": None})
    assert [prompt["seed"] for prompt in result.values["sample.prompts"]] == [1, 2]


def test_as_pasted_from_the_log(project):
    (project.folder / "log.txt").write_text(
        "```\n"
        "09:15:02-104233 INFO     Showing toml config file: config_lora.toml\n"
        "09:15:02-107410 INFO     network_dim = 12                          \n"
        '                         optimizer_args = [ "weight_decay=0.1",    \n'
        '                         "eps=1e-6",]                              \n'
        '                         train_data_dir = "C:\\training\\a-very-long-folder-n\n'
        '                         ame\\img"\n'
        "09:15:02-110954 INFO     end of toml config file: config_lora.toml\n"
        "```\n"
    )
    result = Imported(project, "log.txt")
    result.has({"adapter.rank": 12, "optimizer.eps": 1e-6, "data.0.path": "C:/training/a-very-long-folder-name/img"})


def test_as_pasted_from_a_forum(project):
    (project.folder / "post").write_text(
        '```json\n// mine\n{"model_family":\u00a0"sdxl", "output_dir": "D:\\out"}\n```'
    )
    Imported(project, "post").has({"output.dir": "D:/out", "model.path": "stabilityai/stable-diffusion-xl-base-1.0"})


@pytest.mark.parametrize(
    ("source", "denoiser", "encoders"),
    [
        (GUI | {"LoRA_type": "Standard", "unet_lr": 0, "text_encoder_lr": ""}, 3e-4, 3e-4),
        (GUI | {"LoRA_type": "Standard", "unet_lr": 1e-4}, 1e-4, None),
        (GUI | {"LoRA_type": "Standard", "unet_lr": "", "text_encoder_lr": "5e-5"}, 0, 5e-5),
        (GUI | {"learning_rate_te1": 1e-6, "learning_rate_te2": 1e-6}, 3e-4, 1e-6),
        (LORA | {"unet_lr": 0.0}, 0, 3e-4),
        (LORA | {"network_train_text_encoder_only": True, "unet_lr": 1e-4, "text_encoder_lr": 5e-5}, 0, 5e-5),
        (LORA | {"learning_rate": 0, "unet_lr": 1e-4}, 1e-4, None),
        ("sdxl_train.py --learning_rate 0 --train_text_encoder --learning_rate_te1 2 --learning_rate_te2 2", 0, 2),
    ],
)
def test_what_is_trained_and_at_which_rate(project, source, denoiser, encoders):
    result = imported(project, source)
    result.has({"optimizer.lr": denoiser, "optimizer.text_encoder_lr": encoders})
    result.has({"adapter.text_encoders": encoders is not None})
    assert not result.unsupported()


@pytest.mark.parametrize(
    ("flags", "odd"),
    [
        ("sdxl_train.py --train_text_encoder --learning_rate_te1 1e-6 --learning_rate_te2 0", "learning_rate_te2"),
        ("sd3_train.py --train_text_encoder --learning_rate_te1 0", "learning_rate_te1"),
        ("sdxl_train_network.py --optimizer_type adafactor --unet_lr 0", "unet_lr"),
    ],
)
def test_a_frozen_part_that_gesso_would_train_is_reported(project, flags, odd):
    assert imported(project, flags).unsupported() == {odd}


def test_no_break_spaces_part_the_guis_additional_parameters(project):
    source = GUI | {"additional_parameters": "--seed\u00a07\u00a0--flip_aug"}
    imported(project, source).has({"train.seed": 7, "data.0.flip": True})


def test_the_prediction_type(project):
    flags = "--v_parameterization --zero_terminal_snr --scale_v_pred_loss_like_noise_pred"
    result = imported(project, f"python sdxl_train_network.py {flags}")
    result.has({"model.prediction": "v", "model.zero_terminal_snr": True})
    assert result.unsupported() == {"scale_v_pred_loss_like_noise_pred"}
    imported(project, GUI | {"v_parameterization": False}).has({"model.prediction": "epsilon"})
    result = imported(project, f"python flux_train_network.py {flags} --model_prediction_type additive")
    result.has({"model.prediction": None, "model.zero_terminal_snr": None})
    assert result.unsupported() == {"model_prediction_type"}


def test_masked_loss_needs_masks(project):
    result = imported(project, LORA | {"masked_loss": True, "train_data_dir": "img"})
    assert result.unsupported() == {"masked_loss"}
    assert any("no mask was found" in line for line in result.report["to_check"])
    subsets = [{"image_dir": "a", "conditioning_data_dir": "photos"}, {"image_dir": "b", "alpha_mask": True}]
    result = imported(project, LORA | {"masked_loss": True, "datasets": [{"subsets": subsets}]})
    result.has({"data.0.masks": "photos", "data.1.alpha_mask": True, "adapter.name": "lora"})
    assert result.fates["masked_loss"] == "carried over"


def test_regularisers_saves_and_the_hub(project):
    settings = {
        "scale_weight_norms": 1.5,
        "network_args": ["rank_dropout=0.1", "module_dropout=0.2"],
        "noise_offset": 0.03,
        "adaptive_noise_scale": 0.003,
        "save_every_n_steps": 250,
        "save_every_n_epochs": 1,
        "output_dir": "out",
        "output_name": "kites",
        "huggingface_repo_id": "me/loras",
        "huggingface_path_in_repo": "/kites/",
        "huggingface_token": "made-up-secret",
    }
    result = imported(project, LORA | settings)
    result.has({"adapter.max_norm": 1.5, "adapter.rank_dropout": 0.1, "adapter.module_dropout": 0.2})
    result.has({"objective.adaptive_noise_scale": 0.003, "output.save_every": "250 steps, 1 epoch"})
    result.has({"output.hub.repo": "me/loras", "output.hub.folder": "kites", "output.hub.private": True})
    result.has({"output.dir": "out/kites", "output.name": "kites"})
    assert not result.unsupported()
    other = {"network_module": "lycoris.kohya", "network_args": ["algo=lokr"], "huggingface_repo_visibility": "public"}
    result = imported(project, LORA | settings | other)
    result.has({"adapter.max_norm": None, "output.hub.private": False})
    assert result.unsupported() == {"scale_weight_norms", "network_module"}  # LyCORIS takes the convolutions too


def test_repeats_come_from_the_folders_names_or_else_from_dataset_repeats(project):
    (project.folder / "img/10_kite/rejects").mkdir(parents=True)
    base = LORA | {"dataset_repeats": 7, "train_data_dir": "img"}
    result = imported(project, base | {"reg_data_dir": "photos"})
    result.has({"data.0.path": "img", "data.0.subfolders": "numbered", "data.0.repeats": None})
    result.has({"data.1.regularize": True, "data.1.subfolders": False})
    assert any(line.startswith("reg_data_dir has no folder such as") for line in result.report["to_check"])
    imported(project, base | {"in_json": "meta.json"}).has({"data.0.repeats": 7, "data.0.subfolders": False})
    subsets = [{"image_dir": "a"}, {"image_dir": "b", "num_repeats": 2}]
    imported(project, base | {"datasets": [{"subsets": subsets}]}).has({"data.0.repeats": 7, "data.1.repeats": 2})


def test_prompt_options_are_read_as_far_as_they_are_numbers(project):
    (project.folder / "prompts.txt").write_text(
        "a kite --w 768, --H 1024px --d 3, --l 6.5, --s 24.5\n"
        "a gull --d -1 --s 0 --w 8 --h wide --l 1.2.3 --ar 3:2 --n\n"
        f"a pier --s 5000 --d {10**30} --l 900 --w 99999 --ss heun --\n"
    )
    result = Imported(project, "prompts.txt")
    assert result.values["sample.prompts"] == [
        {"prompt": "a kite", "size": "768x1024", "steps": 24, "guidance": 6.5, "seed": 3},
        {"prompt": "a gull", "size": "64x512", "steps": 1, "guidance": 7.5},
        {"prompt": "a pier", "size": "512x512", "steps": 1000, "sampler": "auto"},
    ]
    assert result.unsupported() == {f"prompts.2.{key}" for key in ("seed", "scale", "width", "sample_sampler")}
    result.has({"adapter.name": None})


@pytest.mark.parametrize(
    ("mark", "line_end", "folder"), [("\\", "\n", "/gym/outputs/"), ("^", "\r\n", "C:\\outputs\\")]
)
def test_fluxgyms_marks_before_a_flag_and_at_the_very_end(project, mark, line_end, folder):
    (project.folder / "lines.txt").write_text("a kite")
    lines = [
        "accelerate launch sd-scripts/flux_train_network.py",
        f'--max_grad_norm 0.0 {mark}--sample_prompts="{folder}lines.txt" --sample_every_n_steps="100"',
        f'--output_dir "{folder}kite" --output_name kite',
        "--loss_type l1",
    ]
    result = imported(project, f"{line_end}  ".join(f"{line} {mark}" for line in lines))
    result.has({"train.max_grad_norm": 0, "sample.every": 100, "objective.loss": "l1"})
    assert result.values["output.dir"].endswith("/outputs/kite")
    assert result.values["sample.prompts"] == [{"prompt": "a kite", "size": "512x512", "steps": 20, "guidance": 3.5}]


def test_a_command_without_marks_and_powershells_backslashes(project):
    script = '$top = "D:\\ai"\npython sd3_train_network.py\n --seed=4 \n --train_data_dir=$top"\\"img\n\n--seed 5'
    imported(project, script).has({"train.seed": 4, "data.0.path": "D:/ai/img"})
