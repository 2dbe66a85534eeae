"""`gesso import` on musubi-tuner's files. The expected values follow from its meanings and defaults."""

import json

import pytest
from importing import Imported, own

FOLDER = '[[datasets]]\nimage_directory = "photos"\ncaption_extension = ".txt"\n'


def write(project, flags, dataset=FOLDER, script="flux_2_train_network"):
    (project.folder / "data.toml").write_text(dataset)
    (project.folder / "run.sh").write_text(f"python {script}.py --dit dit.sft --dataset_config data.toml {flags}\n")


def command(project, flags=""):
    write(project, flags)
    return Imported(project, "run.sh")


def refuses(project, file, words):
    project.refuses("nothing was written", words, words=("import", file, "-o", "new.toml"))


def test_a_command_over_its_config_with_datasets_and_prompts(project):
    result = own(project, "musubi/train.sh")
    assert result.report["trainer"] == "musubi-tuner"
    result.has({"model.path": "weights/klein.safetensors", "model.vae": "weights/ae.safetensors"})
    result.has({"model.llm": "./weights/qwen", "model.distilled": True, "memory.quantize": "fp8"})
    result.has({"adapter.rank": 24, "adapter.alpha": 1, "adapter.rank_dropout": 0.1, "adapter.max_norm": 2})
    result.has({"train.epochs": 9, "train.steps": None, "train.batch_size": 2, "train.precision": "bf16"})
    result.has({"optimizer.name": "adamw8bit", "optimizer.betas": [0.9, 0.99], "optimizer.weight_decay": 0.05})
    result.has({"objective.timesteps": "logit_normal", "objective.shift": "resolution", "objective.guidance": 1})
    result.has({"data.0.path": "photos", "data.0.repeats": 4, "data.0.upscale": True, "data.0.subfolders": False})
    result.has({"data.1.resolution": 64, "data.1.repeats": 1, "data.1.upscale": False})
    result.has({"output.dir": "./loras/kite", "output.name": "kite", "output.save_every": "200 steps, 1 epoch"})
    result.has({"output.hub.repo": "example/kite", "output.hub.folder": "v2", "output.hub.private": True})
    assert result.values["sample.prompts"] == [
        {
            "prompt": "a kite over a beach",
            "size": "768x1024",
            "steps": 1000,
            "guidance": 3.5,
            "seed": 3,
            "negative": "blurry, dark",
        },
        {"prompt": "a kite", "size": "256x256", "steps": 20, "images": ["other.png"]},
    ]
    result.has({"adapter.lr_ratio": 4})
    assert result.unsupported() == {"prompts.1.guidance_scale"}


def test_a_config_alone(project):
    result = own(project, "musubi/config.toml")
    result.has({"adapter.rank": 8, "train.steps": 700, "optimizer.lr": 3e-4, "data.0.repeats": 4})


def test_a_dataset_file_alone_says_nothing_of_training(project):
    result = own(project, "musubi/dataset.toml")
    assert result.report["trainer"] == "musubi-tuner"
    result.has({"data.0.repeats": 4, "train.batch_size": 2, "optimizer.lr": None, "adapter.rank": None})


def test_the_defaults(project):
    result = command(project)
    result.has({"adapter.name": "lora", "adapter.rank": 4, "adapter.alpha": 1, "adapter.text_encoders": None})
    result.has({"train.steps": 1600, "optimizer.lr": 2e-6, "train.max_grad_norm": 1, "output.dtype": "fp32"})
    result.has({"objective.timesteps": "uniform", "objective.shift": 1, "model.distilled": None})
    result.has({"data.0.resolution": round((960 * 544) ** 0.5), "data.0.captions.missing": "exclude"})


@pytest.mark.parametrize(
    ("flags", "expected", "unsupported"),
    [
        # Under sigma the scheduler's list is not shifted, and starts at noise.
        (
            "--weighting_scheme logit_normal --logit_mean 0.4 --discrete_flow_shift 3 --optimizer_type adafactor"
            " --guidance_scale 4 --network_alpha 0 --base_weights merged.safetensors",
            {"objective.timesteps": "logit_normal", "objective.logit_mean": -0.4, "objective.shift": 1}
            | {"optimizer.relative_step": True, "optimizer.lr": None, "objective.guidance": 1, "adapter.alpha": "auto"},
            "base_weights",
        ),
        (
            "--timestep_sampling shift --discrete_flow_shift 2.2 --sigmoid_scale 1.3 --min_timestep 200"
            " --preserve_distribution_shape --network_module networks.lokr --network_args factor=8 module_dropout=0.1",
            {"objective.shift": 2.2, "objective.logit_std": 1.3, "objective.timestep_range": [0.2, 1]}
            | {"adapter.name": "lokr", "adapter.factor": 8},
            "preserve_distribution_shape network_args.module_dropout",
        ),
        (
            "--timestep_sampling logsnr --logit_mean -6 --logit_std 2 --save_every_n_steps 10 --save_last_n_steps 30"
            " --lr_scheduler warmup_stable_decay --lr_warmup_steps 5% --lr_decay_steps 400 --lr_scheduler_min 0.5",
            {"objective.logit_mean": 3, "objective.logit_std": 1, "objective.shift": 1, "output.keep_exports": 4}
            | {"scheduler.warmup_share": 0.05, "scheduler.decay_share": 0.25, "scheduler.final_lr": 1e-6},
            "",
        ),
        (
            "--timestep_sampling flux_shift --weighting_scheme cosmap --network_module lycoris.kohya --network_args"
            " algo=locon dora_wd=True --optimizer_type schedulefree.AdamWScheduleFree --lr_scheduler cosine",
            {"adapter.name": "dora", "optimizer.name": "schedule_free", "scheduler.name": None},
            "timestep_sampling weighting_scheme",
        ),
    ],
)
def test_flags(project, flags, expected, unsupported):
    result = command(project, flags)
    result.has(expected)
    assert result.unsupported() == set(unsupported.split())


@pytest.mark.parametrize("absolute", [False, True])
def test_a_jsonl_list_gives_its_pictures_and_no_others(project, absolute):
    (project.folder / "sets").mkdir()
    photos = project.photos.rename(project.folder / "sets/photos")
    picture = photos / "coffee.png" if absolute else "sets/photos/coffee.png"
    (project.folder / "list.jsonl").write_text(json.dumps({"image_path": str(picture), "caption": "a cup"}) + "\n")
    (project.folder / "data.toml").write_text('[[datasets]]\nimage_jsonl_file = "list.jsonl"\nresolution = 64\n')
    Imported(project, "data.toml")
    assert [use["caption"] for use in project.uses({"model.path": project.model, "train.epochs": 1})] == ["a cup"]


@pytest.mark.parametrize(
    ("script", "flags", "dataset", "words"),
    [
        ("wan_train_network", "--task t2v-14B", FOLDER, "Wan, a video model. Of musubi-tuner's models, Gesso trains"),
        ("qwen_image_train_network", "--model_version layered", FOLDER, "Layered"),
        ("next_train_network", "", FOLDER, "next_train_network.py"),
        ("flux_2_train_network_self_flow", "--self_flow", FOLDER, "Self-Flow"),
        ("flux_2_train_network", "--network_module networks.oft", FOLDER, "networks.oft"),
        ("qwen_image_train_network", "", FOLDER + 'control_directory = "before"', "control images"),
        ("zimage_train_network", "", '[[datasets]]\nimage_jsonl_file = "pairs.jsonl"', "control images"),
    ],
)
def test_a_refusal_gives_the_true_reason(project, script, flags, dataset, words):
    (project.folder / "pairs.jsonl").write_text('{"image_path": "a/1.png", "control_path": "b/1.png", "caption": ""}')
    write(project, flags, dataset, script)
    refuses(project, "run.sh", words)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('dit = "a.safetensors"\nnetwork_module = "networks.lora_wan"', "Wan"),
        ('dit = "a.safetensors"\nnetwork_module = "networks.lokr"', "which model"),
        ('[[datasets]]\nvideo_jsonl_file = "clips.jsonl"', "video"),
    ],
)
def test_a_file_for_another_model_is_never_taken_for_kohyas(project, text, words):
    (project.folder / "source.toml").write_text(text)
    refuses(project, "source.toml", words)


@pytest.mark.parametrize(
    "text",
    [
        "python flux_train_network.py --network_module networks.lora_flux --ae ae.sft --timestep_sampling flux_shift",
        '[[datasets]]\n[[datasets.subsets]]\nimage_dir = "photos"',
    ],
)
def test_sd_scripts_files_stay_kohyas(project, text):
    (project.folder / "source").write_text(text)
    assert Imported(project, "source").report["trainer"] == "kohya"
