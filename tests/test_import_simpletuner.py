"""`gesso import` on SimpleTuner's files. The expected values follow from its meanings and defaults."""

import json

import pytest
from importing import SECRET, Imported, own

LORA = {"model_family": "flux", "model_type": "lora", "data_backend_config": "data.json"}
MASKS = {"id": "m", "dataset_type": "conditioning", "conditioning_type": "mask", "instance_data_dir": "masks"}


def write(project, settings, *datasets, **files):
    """The first dataset's keys are added to those of the photographs."""
    first, *others = datasets or [{}]
    files |= {"config": LORA | settings, "data": [{"id": "a", "instance_data_dir": "photos"} | first, *others]}
    for name, contents in files.items():
        (project.folder / f"{name}.json").write_text(json.dumps(contents))
    return "config.json"


def imported(project, settings, *datasets, **files):
    result = Imported(project, write(project, settings, *datasets, **files))
    labels = [key["key"] for key in result.report["keys"] if key["stated"]]
    assert len(labels) == len(set(labels))
    assert {name.removeprefix("--") for name in settings} <= set(labels)
    return result


def test_simpletuner(project):
    result = own(project, "simpletuner/config.json")
    result.has({"model.path": "black-forest-labs/FLUX.1-dev", "adapter.alpha": 32, "adapter.dropout": 0.1})
    result.has({"train.steps": 2000, "train.batch_size": 4, "train.ema.decay": 0.995, "memory.quantize": "int8"})
    result.has(
        {"optimizer.name": "lion", "optimizer.weight_decay": 0.05, "scheduler.power": 0.8, "scheduler.final_lr": 4e-7}
    )
    result.has({"objective.shift": "resolution", "objective.guidance": 1, "output.save_every": 250, "output.keep": 5})
    result.has(
        {"data.0.resolution": 1024, "data.0.repeats": 3, "data.0.crop": "random", "data.0.captions.dropout": 0.1}
    )
    result.has({"data.1.resolution": 512, "data.1.repeats": 1, "data.1.regularize": True, "data.2.path": None})
    assert [prompt["size"] for prompt in result.values["sample.prompts"]] == ["1024x1024", "832x1216"]
    assert result.unsupported() == {"webhook_config", "datasets.2.is_regularisation_data"}
    captions = {use["caption"] for use in project.uses({"model.path": project.model, "train.steps": 20})}
    assert captions == {
        "",
        "ohwx fox",
        "astronaut",
        "chelsea",
        "coffee",
        "rocket",
        "motorcycle left",
        "hubble deep field",
    }


def test_the_minimum_size_is_in_the_unit_of_the_resolution(project):
    cases = [
        ({"crop": True}, pytest.approx(500_000**0.5), 707),
        ({"resolution_type": "pixel", "minimum_image_size": 300}, None, 300),
        ({"minimum_image_size": 300}, 300, None),
        ({"minimum_image_size": 300, "crop": True}, 300, 300),
        ({"minimum_image_size": 300, "crop": True, "crop_aspect": "preserve"}, 300, None),
        ({"resolution_type": "area", "resolution": 1, "minimum_image_size": 0.25}, 500, None),
        ({"minimum_image_size": 0}, None, None),
    ]
    result = imported(project, {"minimum_image_size": 0.5}, *(dataset for dataset, _, _ in cases))
    for index, (_, area, side) in enumerate(cases):
        result.has({f"data.{index}.min_resolution": area, f"data.{index}.min_side": side})
    assert result.values["data.0.min_resolution"] ** 2 <= 500_000  # so 1000 by 500 stays


def case(*rows):
    """Rows of settings, what they become, and the unsupported keys. They share an import, which saves its start."""
    settings, expected, unsupported = {}, {}, set()
    for row in rows:
        settings |= row[0]
        expected |= row[1]
        unsupported |= set(row[2:])
    return settings, expected, unsupported


@pytest.mark.parametrize(
    ("settings", "expected", "unsupported"),
    [
        case(
            ({}, {"train.max_grad_value": 2, "train.max_grad_norm": 0}),
            ({"checkpoint_epoch_interval": 2}, {"output.save_every": "500 steps, 2 epochs"}),
            ({"push_to_hub": "true", "hub_model_id": "me/fox"}, {"output.hub.repo": "me/fox"}),
            ({"hub_token": SECRET}, {"output.hub.private": True}, "hub_token"),
            ({"prediction_type": "v_prediction"}, {"model.prediction": None}, "prediction_type"),
            ({"--lora_rank": 4, "lora_rank": 8}, {"adapter.rank": 8, "adapter.alpha": 8}),
        ),
        case(
            ({"model_family": "sdxl", "prediction_type": "v_prediction"}, {"model.prediction": "v"}),
            ({"rescale_betas_zero_snr": True}, {"model.zero_terminal_snr": True}),
            ({"grad_clip_method": "norm"}, {"train.max_grad_value": None, "train.max_grad_norm": 2}),
            ({"checkpoint_epoch_interval": 1, "checkpoint_step_interval": 0}, {"output.save_every": "1 epoch"}),
            ({"push_to_hub": True, "hub_model_id": "https://huggingface.co/me/fox"}, {"output.hub.repo": "me/fox"}),
            ({"model_card_private": False}, {"output.hub.private": False}),
        ),
        case(
            ({"model_family": "sdxl", "prediction_type": "vpred"}, {"model.zero_terminal_snr": False}),
            ({"max_grad_norm": 0}, {"train.max_grad_value": 0, "train.max_grad_norm": 0}),
            ({"checkpoints_total_limit": 0, "seed": -1}, {"output.keep": 10**9, "train.seed": None}),
            ({"push_to_hub": True, "hub_model_id": "fox"}, {"output.hub.repo": None}, "push_to_hub", "hub_model_id"),
        ),
        case(
            ({"model_family": "sdxl", "prediction_type": "epsilon"}, {"model.prediction": "epsilon"}),
            ({"tokenizer_max_length": 512}, {"model.zero_terminal_snr": None, "model.max_tokens": None}),
            ({"optimizer": "prodigy"}, {"train.max_grad_value": None, "train.max_grad_norm": 0}),
            ({"push_to_hub": False, "hub_model_id": "me/fox"}, {"output.hub.repo": None}),
        ),
        case(
            ({"model_family": "sd3", "tokenizer_max_length": 256}, {"model.max_tokens": 154}),
            ({"learning_rate": 0.25, "train_batch_size": 16}, {}),
            ({"lr_scale": True, "lr_scale_sqrt": True}, {"optimizer.lr": 1}),
            ({"use_ema": True, "ema_update_interval": 10}, {"train.ema.decay": 0.995}, "ema_update_interval"),
            ({"validation_prompt": "a"}, {}),
            ({"validation_resolution": 1}, {"sample.prompts": [{"prompt": "a", "size": "1024x1024"}]}),
            ({"validation_num_inference_steps": 5000}, {"sample.steps": None}, "validation_num_inference_steps"),
        ),
        case(
            ({"model_family": "flux2", "flux_guidance_value": 4}, {"objective.guidance": 1}),
            ({"optimizer": "adamw_schedulefree"}, {"optimizer.weight_decay": 0.01}),
            ({"lr_scheduler": "cosine"}, {"scheduler.name": None}),
            ({"peft_lora_target_modules": '["to_q", "to_v"]'}, {"adapter.targets": ["to_q", "to_v"]}),
            ({"validation_prompt": "a"}, {"sample.prompts": [{"prompt": "a", "size": "auto"}]}),
            ({"validation_resolution": "big"}, {}, "validation_resolution"),
            ({"user_prompt_library": "photos/coffee.txt"}, {}, "user_prompt_library"),
        ),
    ],
)
def test_each_setting_is_carried_over_or_unsupported(project, settings, expected, unsupported):
    result = imported(project, settings)
    result.has(expected)
    assert result.unsupported() == unsupported


def test_lycoris_has_its_own_defaults_and_takes_layers_by_class(project):
    settings = {"lora_type": "lycoris", "lycoris_config": "lycoris.json"}
    result = imported(project, settings, lycoris={"algo": "lokr"})
    result.has({"adapter.name": "lokr", "adapter.rank": 4, "adapter.alpha": 1, "adapter.targets": ["all"]})
    preset = {
        "target_module": ["Attention"],
        "module_algo_map": {"Attention": {"factor": 4}, "FeedForward": {"factor": 2}},
    }
    result = imported(
        project, settings, lycoris={"algo": "lokr", "full_matrix": True, "factor": 8, "apply_preset": preset}
    )
    result.has({"adapter.rank": 4096, "adapter.factor": 4, "adapter.targets": ["attention", "ff.*", "ff_context.*"]})
    assert result.unsupported() == {"lycoris.apply_preset.module_algo_map.FeedForward.factor"}
    assert project.plan({"model.path": project.model, "data.0.resolution": 64})["fits"]


def test_only_pictures_are_trained_on_and_masks_weigh_their_loss(project):
    (project.folder / "masks").mkdir()
    result = imported(
        project,
        {},
        {"conditioning_data": "m", "train_batch_size": 2},
        MASKS,
        {"id": "e", "dataset_type": "eval", "instance_data_dir": "held"},
        {"id": "loose", "conditioning_type": "mask", "instance_data_dir": "unused"},
        {"id": "never", "instance_data_dir": "photos", "probability": 0},
        {"id": "off", "instance_data_dir": "photos", "disabled": False, "disable": True},
        {"id": "text", "dataset_type": "text_embeds", "caption_filter_list": "filters.txt"},
    )
    result.has({"data.0.path": "photos", "data.0.masks": "masks", "data.1.path": None})
    lost = ("0.train_batch_size", "2.dataset_type", "3.conditioning_type", "6.caption_filter_list")
    assert result.unsupported() == {f"datasets.{key}" for key in lost}

    zoomed = {"crop": True, "crop_aspect": "preserve", "maximum_image_size": 2048, "target_downsample_size": 2048}
    result = imported(project, {}, {"conditioning_data": ["m"]} | zoomed, MASKS | {"type": "aws"})
    lost = ("conditioning_data", "maximum_image_size", "target_downsample_size")
    assert result.unsupported() == {f"datasets.0.{key}" for key in lost} | {"datasets.1.conditioning_type"}


def test_the_web_page_s_wrapping_and_a_list_of_datasets_alone(project):
    write(project, {}, saved={"_metadata": {"name": "fox"}, "config": {f"--{key}": LORA[key] for key in LORA}})
    Imported(project, "saved.json").has({"adapter.name": "lora", "data.0.path": "photos"})
    Imported(project, "data.json").has({"model.path": "MODEL", "adapter.name": None, "data.0.captions.dropout": 0.1})


@pytest.mark.parametrize(
    ("settings", "datasets", "words"),
    [
        ({"model_family": "sd2x"}, (), "SD 2"),
        ({"model_family": "krea2", "krea2_reference_latents": True}, (), "reference images"),
        ({"model_family": None}, (), "no model_family"),
        ({"model_family": "z_image", "controlnet": 1}, (), "ControlNet for Z-Image"),
        ({"distillation_method": "lcm"}, (), "distillation"),
        ({"diffusion_blocks_config": {"layers_per_block": 4}}, (), "DiffusionBlocks"),
        ({"pretrained_model_name_or_path": "black-forest-labs/FLUX.1-Fill-dev"}, (), "Fill"),
        ({"model_family": "sdxl", "model_flavour": "refiner-1.0"}, (), "refiner"),
        ({"model_family": "sdxl", "prediction_type": "flow_matching"}, (), "prediction_type"),
        ({"model_type": "embedding"}, (), "full or lora"),
        ({}, ({"slider_strength": -1},), "slider"),
        ({}, ({"dataset_type": "video"},), "video"),
        ({}, ({"conditioning_data": "m"},), "conditioning_data"),
        ({}, ({"conditioning": {"type": "canny"}},), "control or reference images"),
        ({}, ({"conditioning_data": "m"}, MASKS | {"conditioning_type": "reference_loose"}), "reference images"),
    ],
)
def test_another_model_or_method_is_refused_by_name(project, settings, datasets, words):
    project.refuses(
        "nothing was written", words, words=("import", write(project, settings, *datasets), "-o", "new.toml")
    )
