"""`gesso import` on kohya's files. The expected values follow from its meanings and defaults."""

import shutil

from importing import Imported, own


def test_kohya_toml_with_its_datasets_and_prompts(project):
    result = own(project, "kohya/config.toml")
    result.has({"model.path": "D:/models/base model.safetensors", "model.max_tokens": 225, "train.precision": "fp32"})
    result.has({"adapter.rank": 8, "adapter.alpha": 1, "adapter.text_encoders": True})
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
    assert result.unsupported() == {"network_args.conv_dim", "optimizer_args.slice_p", "datasets.0.subsets.0.color_aug"}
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
    result.has({"adapter.name": "lokr", "adapter.factor": 8, "adapter.rank": 4096, "adapter.text_encoders": False})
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


def test_only_the_numbered_folders_are_taken_where_kohya_skips_others(project):
    for name in ("img/5_fox", "img/rejects"):
        shutil.copytree(project.photos, project.folder / name)
    (project.folder / "k.toml").write_text('train_data_dir = "img"\nnetwork_module = "networks.lora"')
    Imported(project, "k.toml").has({"data.0.path": "./img/5_fox", "data.1.path": None})
    assert (
        project.plan(
            {"model.path": project.model, "adapter.text_encoders": False}, "--unset", "optimizer.text_encoder_lr"
        )["samples"]
        == 30
    )
