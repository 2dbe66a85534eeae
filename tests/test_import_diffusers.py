"""`gesso import` on commands for diffusers' example scripts. The expected values follow from those scripts."""

import json

import pytest
from importing import Imported, own

DREAMBOOTH = "--pretrained_model_name_or_path example/model --instance_data_dir photos --instance_prompt 'a zwx kite'"
CAPTIONED = "--pretrained_model_name_or_path example/model --train_data_dir photos"


def write(project, script, flags, launcher=""):
    base = CAPTIONED if "text_to_image" in script else DREAMBOOTH
    (project.folder / "run.sh").write_text(f"accelerate launch {launcher} {script}.py {base} {flags}\n")


def command(project, script, flags="", launcher=""):
    write(project, script, flags, launcher)
    return Imported(project, "run.sh")


def differing(result):
    """The unsupported keys, defaults included."""
    return {key["key"] for key in result.report["keys"] if key["fate"] == "unsupported"}


def test_a_command_as_the_readmes_write_them(project):
    result = own(project, "diffusers/train.sh")
    assert result.report["trainer"] == "diffusers"
    result.has({"model.path": "example/flux-model", "model.max_tokens": 512, "train.precision": "bf16"})
    result.has({"adapter.name": "lora", "adapter.rank": 12, "adapter.alpha": 6, "adapter.text_encoders": False})
    result.has({"train.steps": 900, "train.batch_size": 2, "train.accumulation": 3, "train.seed": 5})
    result.has({"optimizer.name": "adamw8bit", "optimizer.lr": 2e-4, "optimizer.weight_decay": 1e-4})
    result.has({"scheduler.name": "constant", "scheduler.warmup_steps": None, "objective.guidance": 3.5})
    result.has({"objective.timesteps": "uniform", "objective.shift": 1, "data.0.crop": "random", "data.0.flip": True})
    result.has({"output.dir": "kite-lora", "output.save_every": 300, "output.keep": 2, "sample.every": "20 epochs"})
    result.has({"output.hub.repo": "example/kite", "output.hub.private": True})
    assert result.values["sample.prompts"] == [{"prompt": "a zwx kite over a beach", "seed": seed} for seed in (5, 6)]
    assert not differing(result)


def test_the_prompts_are_the_only_captions_and_class_pictures_join_each_batch(project):
    (project.folder / "kites").mkdir()
    (project.photos / "coffee.png").rename(project.folder / "kites/one.png")
    (project.photos / "below").mkdir()
    (project.photos / "below/two.png").write_bytes((project.folder / "kites/one.png").read_bytes())
    flags = "--with_prior_preservation --class_data_dir kites --class_prompt 'a kite' --prior_loss_weight 0.5"
    flags += " --resolution 64 --repeats 2 --random_flip --train_batch_size 5 --max_train_steps 2"
    result = command(project, "train_dreambooth_lora_flux", f"{flags} --pretrained_model_name_or_path {project.model}")
    result.has({"objective.prior_weight": 0.5, "data.1.regularize": True, "data.1.flip": None, "data.1.repeats": None})
    assert result.unsupported() == set()
    assert "num_class_images" in differing(result)
    # Two steps of the script take 5 instance pictures and 5 class pictures each.
    captions = [use["caption"] for use in project.uses()]
    assert sorted(captions) == ["a kite"] * 10 + ["a zwx kite"] * 10


ATTENTION = ["to_k", "to_q", "to_v", "to_out.0"]
SD3 = {"objective.timesteps": "logit_normal", "objective.shift": "auto", "model.max_tokens": 77}
FLUX = {"objective.timesteps": "uniform", "objective.shift": 1, "data.0.resolution": 512}
LORA = {"adapter.name": "lora", "adapter.rank": 4, "adapter.alpha": 4}
WHOLE = {"adapter.name": "none", "adapter.rank": None}
BOOTH = {"train.batch_size": 4, "train.epochs": 1, "optimizer.weight_decay": 1e-4}
TEXTS = {"train.batch_size": 16, "train.epochs": 100, "optimizer.weight_decay": 1e-2, "data.0.captions.column": "text"}
SDXL = {"data.0.resolution": 1024, "objective.timesteps": None, "model.max_tokens": None}


@pytest.mark.parametrize(
    ("script", "expected", "differs"),
    [
        ("dreambooth_lora_sdxl", BOOTH | LORA | SDXL | {"adapter.targets": ATTENTION}, ""),
        ("dreambooth_lora_sdxl_advanced", BOOTH | LORA | SDXL | {"adapter.targets": ATTENTION}, ""),
        ("text_to_image_lora_sdxl", TEXTS | LORA | SDXL | {"adapter.targets": ATTENTION}, ""),
        ("text_to_image_sdxl", TEXTS | WHOLE | SDXL, ""),
        ("dreambooth_lora_sd3", BOOTH | LORA | SD3, "precondition_outputs"),
        ("dreambooth_sd3", BOOTH | WHOLE | SD3, "precondition_outputs"),
        ("dreambooth_lora_flux", BOOTH | LORA | FLUX | {"model.max_tokens": 512, "objective.guidance": 3.5}, ""),
        ("dreambooth_lora_flux_advanced", BOOTH | LORA | FLUX | {"model.max_tokens": 512}, ""),
        ("dreambooth_flux", BOOTH | WHOLE | FLUX | {"model.max_tokens": 77, "objective.guidance": 3.5}, ""),
        ("dreambooth_lora_flux2", BOOTH | LORA | FLUX | {"objective.guidance": 3.5}, ""),
        ("dreambooth_lora_flux2_klein", BOOTH | LORA | FLUX | {"objective.guidance": None}, "text_encoder_out_layers"),
    ],
)
def test_each_scripts_defaults(project, script, expected, differs):
    result = command(project, f"train_{script}")
    result.has(expected | {"optimizer.name": "adamw", "optimizer.lr": 1e-4, "output.save_every": 500})
    result.has({"data.0.buckets": False})
    assert differing(result) == set(differs.split())


@pytest.mark.parametrize(
    ("script", "flags", "expected", "unsupported"),
    [
        # Alpha follows the rank where there is no flag for it. A rate of 0 is read as none.
        (
            "dreambooth_lora_sdxl",
            "--rank 32 --use_dora --train_text_encoder --text_encoder_lr 0 --adam_weight_decay_text_encoder 0"
            " --loss_type huber --pretrained_vae_model_name_or_path madebyollin/sdxl-vae-fp16-fix --push_to_hub",
            {"adapter.alpha": 32, "adapter.name": "dora", "adapter.text_encoders": True, "model.vae": None}
            | {"optimizer.text_encoder_lr": None, "objective.huber_schedule": "snr", "output.hub.repo": None},
            "adam_weight_decay_text_encoder pretrained_vae_model_name_or_path push_to_hub",
        ),
        # The draw indexes a list that starts at noise.
        (
            "dreambooth_lora_sd3",
            "--lora_layers 'attn.to_k, ff.net.2' --lora_blocks 1,12 --logit_mean 0.5 --precondition_outputs 0",
            {"adapter.targets": [f"transformer_blocks.{i}.{to}" for i in (1, 12) for to in ("attn.to_k", "ff.net.2")]}
            | {"objective.logit_mean": -0.5},
            "",
        ),
        (
            "dreambooth_lora_sdxl_advanced",
            "--use_blora --token_abstraction TOK --train_text_encoder --train_text_encoder_frac 0.5 --clip_skip 1",
            {"adapter.targets": [f"*up_blocks.0.attentions.{i}*.{name}" for i in (0, 1) for name in ATTENTION]},
            "train_text_encoder_frac clip_skip",
        ),
        # The two weights of the loss cancel.
        (
            "dreambooth_sd3",
            "--weighting_scheme sigma_sqrt --precondition_outputs 1 --train_text_encoder --lr_scheduler cosine",
            {"objective.timesteps": "uniform", "optimizer.text_encoder_lr": 5e-6, "scheduler.warmup_steps": 500},
            "train_text_encoder",
        ),
        (
            "dreambooth_lora_flux_advanced",
            "--rank 32 --train_text_encoder --text_encoder_lr 0 --weighting_scheme sigma_sqrt --guidance 0"
            " --lr_scheduler polynomial --lr_power 2 --lr_warmup_steps 0",
            {"adapter.alpha": 4, "adapter.text_encoders": False, "objective.guidance": 0}
            | {"scheduler.power": 2, "scheduler.final_lr": 1e-7, "scheduler.warmup_steps": 0},
            "weighting_scheme",
        ),
        (
            "dreambooth_lora_flux",
            "--optimizer Prodigy --learning_rate 1. --use_8bit_adam --train_text_encoder --prodigy_beta3 0.9",
            {"optimizer.name": "prodigy", "optimizer.lr": 1, "optimizer.text_encoder_lr": None}
            | {"optimizer.beta3": 0.9, "optimizer.use_bias_correction": True, "optimizer.safeguard_warmup": True},
            "",
        ),
        (
            "text_to_image_sdxl",
            "--prediction_type v_prediction --use_ema --proportion_empty_prompts 0.2 --snr_gamma 5 --noise_offset 0.1"
            " --timestep_bias_strategy later --timestep_bias_multiplier 2 --dataset_name example/kites",
            {"model.prediction": "v", "train.ema.decay": 0.9999, "data.0.captions.dropout": 0.2}
            | {"objective.min_snr": 5, "objective.noise_offset": 0.1},
            "timestep_bias_strategy timestep_bias_multiplier dataset_name",
        ),
        (
            "dreambooth_lora_flux2",
            "--aspect_ratio_buckets '512,2048;1024,1024' --final_val kite --max_train 70 --bnb bnb.json",
            {"data.0.resolution": 1024, "memory.quantize": "nf4", "sample.every": 70},
            "aspect_ratio_buckets",
        ),
    ],
)
def test_flags(project, script, flags, expected, unsupported):
    (project.folder / "bnb.json").write_text('{"load_in_4bit": true, "bnb_4bit_quant_type": "nf4"}')
    result = command(project, f"train_{script}", flags)
    result.has(expected)
    assert result.unsupported() == set(unsupported.split())


def test_scale_lr_counts_the_instance_pictures_of_all_ranks(project):
    flags = "--scale_lr --train_batch_size 3 --gradient_accumulation_steps 5 --train_text_encoder"
    result = command(project, "train_dreambooth_lora_sdxl", flags, "--multi_gpu --num_processes 2")
    result.has({"optimizer.lr": pytest.approx(30e-4), "optimizer.text_encoder_lr": 5e-6, "distributed.nproc": 2})


def test_a_dataset_in_a_folder_gives_its_train_split_and_the_named_column(project):
    (project.folder / "set").mkdir()
    train = project.with_one_picture().photos.rename(project.folder / "set/train")
    (train / "metadata.jsonl").write_text(json.dumps({"file_name": "coffee.png", "text": "wrong", "long": "a cup"}))
    flags = "--dataset_name set --caption_column long --resolution 64 --train_batch_size 1 --instance_prompt TOK"
    (project.folder / "run.sh").write_text(
        f"python train_dreambooth_lora_flux.py --pretrained_model_name_or_path {project.model} {flags}"
    )
    Imported(project, "run.sh").has({"data.0.path": "./set/train"})
    assert [use["caption"] for use in project.uses()] == ["a cup"]


@pytest.mark.parametrize(
    ("script", "flags", "words"),
    [
        ("train_dreambooth_lora", "--pretrained_model_name_or_path stabilityai/stable-diffusion-2-1", "SD 2"),
        ("train_dreambooth_lora_sana", "", "SANA, and Gesso trains SD 1.5, SDXL"),
        ("train_dreambooth_lora_qwen_image", "--pretrained_model_name_or_path Qwen/Qwen-Image-Edit", "Edit"),
        ("train_controlnet_flax", "", "flags of its own"),
        ("train_lcm_distill_sdxl_wds", "", "guidance embedding"),
        ("train_diffusion_dpo", "--loss_type hinge", "sigmoid"),
        ("textual_inversion", "", "--placeholder_token"),
        ("train_custom_diffusion", "--modifier_token a+b --initializer_token c", "a word for each"),
        ("train_dreambooth_lora_next", "", "train_dreambooth_lora_next.py"),
        ("train_dreambooth_flux", "--rank 8", "whole model"),
        ("train_dreambooth_lora_flux", "--lora 8", "--lora_alpha"),
        ("train_text_to_image_sdxl", "--prediction_type sample", "prediction_type"),
    ],
)
def test_a_refusal_gives_the_true_reason(project, script, flags, words):
    write(project, script, flags)
    project.refuses("nothing was written", words, words=("import", "run.sh", "-o", "new.toml"))
