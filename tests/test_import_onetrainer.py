"""`gesso import` on OneTrainer's files. The expected values follow from its meanings and defaults."""

import json
import shutil

import pytest
from importing import Imported, flat, own

SDXL = {"model_type": "STABLE_DIFFUSION_XL_10_BASE", "training_method": "LORA", "base_model_name": "some/model"}
FLUX = SDXL | {"model_type": "FLUX_DEV_1"}
FROZEN = {"train": False}
CURRENT = SDXL | {"__version": 11, "layer_filter": "attn", "text_encoder": FROZEN, "text_encoder_2": FROZEN}


def imported(project, config, name="config.json"):
    """Also checks that each key is reported once, under the name that the file has."""
    (project.folder / name).write_text(json.dumps(config))
    result = Imported(project, name)
    keys = list(flat(config))
    for table in ("concepts", "samples"):
        keys += [key for i, entry in enumerate(config.get(table, [])) for key in flat(entry, f"{table}.{i}")]
    assert sorted(key["key"] for key in result.report["keys"] if key["stated"]) == sorted(keys)
    return result


def remark(result, name):
    return next(key["remark"] for key in result.report["keys"] if key["key"] == name)


def saved(version, model=SDXL):
    """One job as each version saves it, made by undoing OneTrainer's steps from the last."""
    denoiser = "unet" if model is SDXL else ("transformer" if version > 8 else "prior")
    config = model | {"epochs": 12, "optimizer": {"optimizer": "LION", "beta2": 0.98}, "lora_rank": 24}
    config |= {"save_every": 3, "save_every_unit": "EPOCH", "timestep_distribution": "UNIFORM", "noising_bias": 0.0}
    config |= {"layer_filter": "attn.", "layer_filter_regex": True, "layer_filter_preset": "custom"}
    config[denoiser] = {"train": True, "learning_rate": 2e-4, "weight_dtype": "FLOAT_8"}
    for part in ("text_encoder", "text_encoder_2"):
        trained = model is SDXL or part == "text_encoder"
        config[part] = {"train": trained, "learning_rate": 5e-5, "stop_training_after": 40}
        config[part]["stop_training_after_unit"] = "EPOCH"
    if model is SDXL:
        config |= {"loss_weight_fn": "MIN_SNR_GAMMA", "loss_weight_strength": 4.0}

    def rename(**names):
        config.update({old: config.pop(name) for name, old in names.items()})

    if version <= 10:
        config["gradient_checkpointing"] = "CPU_OFFLOADED" if version > 4 else True
    if version <= 9:
        config["weight_dtype"], config[denoiser]["weight_dtype"] = "FLOAT_8", "NONE"
    if version <= 7:
        rename(layer_filter="lora_layers", layer_filter_regex="lora_layers_regex")
        rename(layer_filter_preset="lora_layer_preset")
    if version <= 6:
        config["lora_layer_preset"] = None
    if version <= 5:
        rename(save_every="save_after", save_every_unit="save_after_unit")
    if version <= 3:
        del config["timestep_distribution"]
        config["noising_bias"] = 0.5
    if version <= 2 and config.pop("loss_weight_fn", None):
        rename(loss_weight_strength="min_snr_gamma")
    for part in (denoiser, "text_encoder", "text_encoder_2") if version <= 1 else ():
        names = {"train": f"train_{part}", "stop_training_after": f"train_{part}_epochs"}
        config |= {names.get(key, f"{part}_{key}"): value for key, value in config.pop(part).items()}
        config.pop(f"{part}_stop_training_after_unit", None)
    if version == 0:
        config |= {"optimizer": "LION", "optimizer_beta2": 0.98, "optimizer_relative_step": True}
    return config | {"__version": version}


def test_onetrainer(standin, project):
    result = own(project, "onetrainer/config.json")
    result.has(
        {"adapter.name": "dora", "adapter.rank": 16, "adapter.alpha": 1, "adapter.targets": ["*attn1*", "*ff.net*"]}
    )
    result.has({"optimizer.lr": 4e-4, "optimizer.text_encoder_lr": 1e-4, "optimizer.eps": [1e-20, 0.01]})
    result.has({"scheduler.cycles": 3, "scheduler.warmup_steps": 100, "scheduler.final_lr": 1e-4})
    result.has(
        {"train.max_grad_norm": 0, "train.precision": "fp16", "output.name": "fox", "output.export_every": "2 epochs"}
    )
    result.has(
        {
            "data.0.repeats": 3,
            "data.0.flip": True,
            "data.0.captions.keep": 1,
            "data.0.masks": "photos",
            "data.1.path": None,
        }
    )
    assert result.values["sample.prompts"] == [
        {"prompt": "a fox", "seed": 42, "size": "768x768", "sampler": "dpmpp_2m"}
    ]
    assert result.unsupported() == {"concepts.0.image.enable_random_hue"}
    shutil.copy(project.photos / "coffee.png", project.photos / "coffee-masklabel.png")
    assert project.plan({"model.path": standin("sdxl-base"), "data.0.resolution": 64})["pictures"] == 6


@pytest.mark.parametrize(("model", "versions"), [(SDXL, range(11)), (FLUX, [6])], ids=["sdxl", "flux"])
def test_every_version_gives_what_its_current_twin_gives(project, model, versions):
    twin = imported(project, saved(11, model))
    twin.has({"adapter.rank": 24, "adapter.targets": ["*attn?*"], "memory.quantize": "fp8", "optimizer.lr": 2e-4})
    twin.has({"optimizer.text_encoder_lr": 5e-5, "optimizer.betas": [0.9, 0.98], "output.export_every": "3 epochs"})
    twin.has({"objective.min_snr": 4 if model is SDXL else None})
    results = [imported(project, saved(version, model)) for version in versions]
    # A preset has no version, whatever its age.
    preset = saved(versions[0], model)
    del preset["__version"]
    for result in (*results, imported(project, preset, "#old.json")):
        assert (result.values, result.unsupported()) == (twin.values, set())
        assert result.fates.get("weight_dtype", "carried over") == "carried over"


def test_an_old_file_keeps_its_names_and_plans(standin, project):
    (project.folder / "concepts.json").write_text(json.dumps([{"path": "photos", "repeats": 2}]))
    config = saved(0) | {"concept_file_name": "concepts.json", "noising_weight": 3.0}
    del config["__version"]
    (project.folder / "#.json").write_text(json.dumps(config))
    result = Imported(project, "#.json")
    assert result.unsupported() == {"noising_weight"}  # which then meant sigmoid timesteps
    assert result.fates["concepts.0.repeats"] == "carried over"
    assert "lr = 0.0002  # unet_learning_rate" in project.config.read_text()
    assert project.plan({"model.path": standin("sdxl-base"), "data.0.resolution": 64})["updates"] == 6 * 2 * 12


def test_steps_follow_the_stated_version(project):
    both = FLUX | {"prior": {"weight_dtype": "NFLOAT_4", "attention_mask": True}, "weight_dtype": "FLOAT_8"}
    both |= {"transformer": {"weight_dtype": "INT_8"}, "timestep_distribution": "LOGIT_NORMAL"}
    old = imported(project, both | {"__version": "8"})
    old.has({"memory.quantize": "nf4"})
    assert old.unsupported() == {"prior.attention_mask"}
    imported(project, both).has({"memory.quantize": "int8", "objective.timesteps": "logit_normal"})


def test_presets_are_read_as_the_window_reads_them(project):
    preset = SDXL | {"layer_filter_preset": "attn-mlp", "optimizer": {"optimizer": "ADAFACTOR"}, "noising_weight": 3}
    preset["optimizer_defaults"] = {"ADAFACTOR": {"decay_rate": -0.5}, "ADAMW": {"weight_decay": 0.3}}
    result = imported(project, preset, "#sdxl.json")
    result.has({"adapter.targets": ["*attentions*"], "optimizer.decay_rate": -0.5, "optimizer.weight_decay": None})
    assert not result.unsupported()


def test_concepts_of_each_version(project):
    concepts = [
        {"path": "a", "repeats": 2, "prompt_source": "filename", "enable_random_flip": True},
        {"__version": 0, "path": "b", "repeats": 3.0},
        {"__version": 1, "path": "c", "balancing": 4.0, "validation_concept": False},
        {"__version": 1, "path": "d", "validation_concept": True},
        {"__version": 2, "path": "e", "type": "VALIDATION"},
        {"__version": 2, "path": "f", "type": "PRIOR_PREDICTION"},
        {"__version": 2, "path": "g", "balancing": 0.0},
    ]
    result = imported(project, CURRENT | {"concepts": concepts})
    result.has({"data.0.repeats": 2, "data.0.captions.missing": "filename", "data.0.flip": True})
    result.has({"data.1.repeats": 3, "data.2.repeats": 4, "data.3.path": None})
    assert result.unsupported() == {"concepts.3.validation_concept", "concepts.4.type", "concepts.5.type"}
    assert "for validation" in remark(result, "concepts.4.type")
    assert "base model's predictions" in remark(result, "concepts.5.type")


TRAINED = {"text_encoder": {"learning_rate": 4e-5}, "text_encoder_2": {"learning_rate": 4e-5}}
NEVER = {"stop_training_after": 0, "stop_training_after_unit": "EPOCH"}
PHOTOS = {"concepts": [{"path": "photos"}]}
GPUS = {"multi_gpu": True, "device_indexes": "0,1,2,3", "learning_rate": 1e-4}
# Each line is a change and its result. Those of a group go into one file, since each import starts a process.
CARRIED = [
    [
        ({"force_v_prediction": True}, {"model.prediction": "v", "model.zero_terminal_snr": None}),
        (TRAINED | {"unet": FROZEN}, {"optimizer.lr": 0, "optimizer.text_encoder_lr": 4e-5}),
        (PHOTOS | {"masked_training": True, "unmasked_probability": 0.1}, {"data.0.masks": "photos"}),
        ({"workspace_dir": "/runs", "output_model_destination": "a/fox.safetensors"}, {"output.dir": "/runs/fox"}),
    ],
    [
        ({"force_epsilon_prediction": True}, {"model.prediction": "epsilon"}),
        ({"text_encoder": NEVER, "text_encoder_2": {"learning_rate": 0}}, {"adapter.text_encoders": None}),
        ({"optimizer": {"optimizer": "LION_8BIT"}}, {"optimizer.betas": [0.9, 0.999]}),
        ({"workspace_dir": "/w/v1.5", "output_model_destination": "a/v1.5/"}, {"output.dir": "/w/v1.5"}),
    ],
    [
        ({"rescale_noise_scheduler_to_zero_terminal_snr": True}, {"model.zero_terminal_snr": True}),
        ({"force_epsilon_prediction": True}, {"model.prediction": "v"}),
        (GPUS | {"learning_rate_scaler": "GLOBAL_BATCH"}, {"optimizer.lr": 2e-4}),
    ],
    [
        ({"model_type": "STABLE_DIFFUSION_35", "force_v_prediction": True}, {"model.prediction": None}),
        ({"text_encoder_3": {"include": False}}, {"model.use_t5": False}),
        ({"optimizer": {"optimizer": "SCHEDULE_FREE_ADAMW"}}, {"optimizer.name": "schedule_free"}),
        ({"gradient_accumulation_steps": 4}, {"scheduler.warmup_steps": 200}),
        ({"layer_filter": "attn,"}, {"adapter.targets": ["all"]}),
    ],
]
UNSUPPORTED = [
    [
        ({"masked_training": True}, "masked_training"),
        ({"normalize_masked_area_loss": True}, "normalize_masked_area_loss"),
        ({"custom_conditioning_image": True}, "custom_conditioning_image"),
        ({"resolution": "512,512"}, "resolution"),
        ({"layer_filter": "attn,resnets"}, "layer_filter"),  # with the DoRA below
        ({"lora_decompose": True, "lora_decompose_output_axis": False}, "lora_decompose_output_axis"),
        ({"text_encoder_2": {"train": True}}, "text_encoder.train"),
        ({"unet": NEVER | {"stop_training_after": 5}}, "unet.stop_training_after"),
        ({"ema": "GPU", "ema_update_step_interval": 5}, "ema_update_step_interval"),
        ({"timestep_shift": 3, "min_noising_strength": 0.2}, "min_noising_strength"),
        ({"optimizer": {"optimizer": "ADAMW_8BIT", "percentile_clipping": 5}}, "optimizer.percentile_clipping"),
        ({"continue_last_backup": True}, "continue_last_backup"),
    ],
    [
        (FLUX | {"loss_weight_fn": "MIN_SNR_GAMMA"}, "loss_weight_fn"),
        ({"transformer": {"model_name": "tuned.gguf"}}, "base_model_name"),
        ({"resolution": "832x1216"}, "resolution"),
        ({"layer_filter": "attn[12]", "layer_filter_regex": True}, "layer_filter"),
        ({"peft_type": "LOKR", "lokr_full_matrix": True}, "lokr_full_matrix"),
        ({"optimizer": {"__version": 1}}, "optimizer.__version"),
    ],
    [({"training_method": "FINE_TUNE"}, "layer_filter")],
]
REFUSED = [
    ({"model_type": "STABLE_DIFFUSION_20_INPAINTING"}, "SD 2"),
    ({"model_type": "QWEN", "base_model_name": "Qwen/Qwen-Image-Edit-2511"}, "Edit"),
    ({"model_type": "FLUX_2", "training_method": "EMBEDDING"}, "only to CLIP"),
    ({"training_method": "FINE_TUNE_VAE"}, "trains the VAE"),
    ({"peft_type": "OFT_2"}, "OFT"),
    ({"unet": FROZEN, "additional_embeddings": [FROZEN]}, "nor an embedding"),
    (TRAINED | {"unet": FROZEN, "optimizer": {"optimizer": "ADAFACTOR", "relative_step": True}}, "relative_step"),
    ({"__version": 12}, "Upgrade Gesso"),
    ({"concepts": [{"balancing_strategy": "REPEAT"}]}, "REPEATS or SAMPLES"),
    ({"concepts": [{"__version": 3}]}, "reads 0 to 2"),
]


def together(group):
    return CURRENT | {key: value for change, _ in group for key, value in change.items()}


@pytest.mark.parametrize("group", CARRIED)
def test_what_changes_the_learning_is_carried_over(project, group):
    result = imported(project, together(group))
    for _, expected in group:
        result.has(expected)
    assert not result.unsupported()


@pytest.mark.parametrize("group", UNSUPPORTED)
def test_or_else_it_is_unsupported(project, group):
    assert imported(project, together(group)).unsupported() == {key for _, key in group}


def test_refusals_name_the_reason(project):
    for change, reason in REFUSED:
        (project.folder / "config.json").write_text(json.dumps(CURRENT | change))
        project.refuses(reason, words=("import", "config.json", "-o", "new.toml"))


def test_a_transformer_of_its_own_replaces_the_base_models(project):
    base = project.own_model()
    config = CURRENT | FLUX | {"base_model_name": str(base), "transformer": {"model_name": "/models/tuned.gguf"}}
    imported(project, config).has({"model.path": "/models/tuned.gguf", "model.t5": "model/text_encoder_2"})


def test_a_bad_sample_does_not_stop_the_import(project):
    samples = [{"prompt": "a", "seed": -1, "diffusion_steps": 8}, {"prompt": "b", "width": "wide"}]
    result = imported(project, CURRENT | {"samples": samples, "sample_after_unit": "EPOCH"})
    assert result.values["sample.prompts"] == [{"prompt": "a", "steps": 8}]
    assert result.unsupported() == {"samples.0.seed", "samples.1.prompt", "samples.1.width"}
