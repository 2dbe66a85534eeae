"""`gesso import` for the tasks beyond text to image. The expected values follow from each trainer's source."""

import json
import shutil

import pytest
from importing import flat
from test_import_ai_toolkit import SDXL, job
from test_import_families import diffusers, gui, imported, kohya, musubi, onetrainer, simpletuner, toolkit


def lines(*rows):
    return "\n".join(map(json.dumps, rows))


def conditioned(*types):
    """SimpleTuner's datasets, with one of each conditioning_type."""
    others = [
        {"id": folder, "dataset_type": "conditioning", "conditioning_type": kind, "instance_data_dir": folder}
        for folder, kind in zip(("before", "worse"), types, strict=False)
    ]
    return json.dumps(
        [{"id": "a", "instance_data_dir": "photos", "conditioning_data": [o["id"] for o in others]}, *others]
    )


FILES = {
    "controls.toml": '[[datasets]]\nresolution = 64\n[[datasets.subsets]]\nimage_dir = "photos"\n'
    'conditioning_data_dir = "before"',
    "edits.toml": '[[datasets]]\nimage_directory = "photos"\ncaption_extension = ".txt"\ncontrol_directory = "before"\n'
    "no_resize_control = true",
    "listed.toml": '[[datasets]]\nimage_jsonl_file = "listed.jsonl"\n[[datasets]]\nimage_jsonl_file = "unlike.jsonl"',
    "listed.jsonl": lines(
        {"image_path": "photos/a.png", "control_path_0": "before/a_0.jpg", "control_path_1": "before/a_1.jpg"}
    ),
    "unlike.jsonl": lines({"image_path": "photos/a.png", "control_path": "before/b.png"}),
    "train.jsonl": lines({"image": "photos/coffee.png", "conditioning_image": "before/coffee.png", "text": "a cup"}),
    "images.txt": "a kite --cn before/coffee.png --ci before/coffee.png --ci worse/coffee.png\na gull",
    "control.json": conditioned("controlnet"),
    "references.json": conditioned("reference_strict", "reference_loose"),
    "canny.json": '[{"instance_data_dir": "photos", "conditioning": {"type": "canny"}}]',
    "loha.json": '{"algo": "loha", "linear_dim": 8, "linear_alpha": 2, "conv_dim": 3}',
    "attention.json": '{"algo": "loha", "apply_preset": {"target_module": ["Attention"]}}',
    "concepts.json": json.dumps(
        [
            {"instance_data_dir": "photos", "instance_prompt": "a <a> cup", "class_data_dir": "worse"}
            | {"class_prompt": "a cup"},
            {"instance_data_dir": "before", "instance_prompt": "a <b> pot", "class_data_dir": "worse"}
            | {"class_prompt": "a pot"},
        ]
    ),
}
IMAGES = "--sample_prompts images.txt --sample_every_n_steps 9"
BEFORE, WORSE = "./before/coffee.png", "./worse/coffee.png"
INPUTS, FROZEN = {"data.0.inputs": ["before"]}, {"adapter.name": "frozen"}
TURBO_HELPER = "zimage_turbo_training_adapter/zimage_turbo_training_adapter_v2.safetensors"
XL = "STABLE_DIFFUSION_XL_10_BASE"


def script(name, flags):
    return f"python {name}.py --pretrained_model_name_or_path some/model {flags}"


def word(index=0, **keys):
    return {f"embeddings.{index}.{key}": value for key, value in keys.items()}


# For each job: its text, the values that it gives, and its unsupported keys. `images` are its prompts'.
JOBS = {
    "toolkit-kontext": (
        toolkit("flux_kontext", {"dataset.control_path": "before", "sample.prompts": [f"a --ctrl_img {BEFORE}"]}),
        INPUTS | {"images": [[BEFORE]], "objective.guidance": 1},
        "",
    ),
    "toolkit-flux2": (
        toolkit("flux2_klein_4b", {"dataset.control_path": ["before", "worse"], "sample.prompts": ["a"]}),
        {"data.0.inputs": ["before", "worse"], "images": [None]},
        "",
    ),
    "toolkit-qwen-edit": (
        toolkit(
            "qwen_image_edit_plus:2511",
            {"dataset.control_path": "photos", "dataset.control_path_1": "before", "dataset.control_path_3": "worse"}
            | {"sample.samples": [{"prompt": "a", "ctrl_img_1": BEFORE, "ctrl_img_2": WORSE}, {"prompt": "b"}]},
        ),
        {"data.0.inputs": ["before", "worse"], "images": [[BEFORE, WORSE]], "model.edit": "plus"},
        "sample.samples.1.prompt",
    ),
    "toolkit-helper": (
        job({"model.assistant_lora_path": "ostris/FLUX.1-schnell-training-adapter"}),
        {"adapter.helper": "FLUX.1-schnell-training-adapter/pytorch_lora_weights.safetensors"},
        "",
    ),
    "toolkit-locon": (
        job(SDXL | {"network.type": "locon", "network.linear": 8, "network.conv": 4}),
        {"adapter.name": "locon", "adapter.alpha": 1, "adapter.conv_rank": 4, "adapter.conv_alpha": None},
        "",
    ),
    "toolkit-embedding": (
        job(SDXL | {"type": "textual_inversion_trainer", "network": None, "embedding.trigger": "zwx1"}),
        FROZEN | word(token="zwx1", init="*", vectors=4, lr=None) | {"data.0.trigger": "zwx1"},
        "",
    ),
    "toolkit-pivotal": (
        job(SDXL | {"embedding": {}, "train.embedding_lr": 1e-3, "trigger_word": "kite", "sample.prompts": ["a"]}),
        word(token="custom_embedding", lr=1e-3) | {"adapter.name": "lora", "optimizer.lr": 1e-6},
        "trigger_word",
    ),
    "toolkit-slider": (
        job(
            {"type": "concept_slider", "slider.positive_prompt": "old", "slider.target_class": "a face"}
            | {"slider.anchor_class": "a dog", "slider.anchor_strength": 2, "train.loss_type": "mse"}
        ),
        flat({"name": "slider", "positive": "old", "negative": "", "target": "a face", "scale": 3}, "objective")
        | {"objective.anchor": "a dog", "objective.anchor_weight": 2},
        "",
    ),
    "kohya-locon": (
        kohya("train_network", "--network_module networks.lora --network_alpha 2 --network_args conv_dim=3"),
        {"adapter.name": "locon", "adapter.conv_rank": 3, "adapter.conv_alpha": 1},
        "",
    ),
    "kohya-lycoris-lora": (
        kohya("train_network", "--network_module lycoris.kohya --network_alpha 2 --network_args algo=lora conv_dim=3"),
        {"adapter.name": "locon", "adapter.conv_rank": 3, "adapter.conv_alpha": 2},
        "",
    ),
    "kohya-loha": (
        kohya("sdxl_train_network", "--network_module lycoris.kohya --network_args algo=loha --network_dropout 0.1"),
        {"adapter.name": "loha", "adapter.conv_rank": None, "adapter.conv_alpha": None},
        "network_dropout",
    ),
    "gui-loha": (gui(LoRA_type="Kohya LoHa", conv_dim=0), {"adapter.name": "loha", "adapter.conv_rank": 0}, ""),
    "gui-lora": (gui(LoRA_type="Standard", conv_dim=1, conv_alpha=1), {"adapter.name": "lora"}, ""),
    "kohya-inversion": (
        kohya("sdxl_train_textual_inversion", "--token_string zwx1 --init_word cat --use_object_template --weights w"),
        FROZEN | word(token="zwx1", init="cat", vectors=1) | {"data.0.captions.lines": "alternatives"},
        "weights",
    ),
    "gui-inversion": (
        gui(token_string="zwx1", num_vectors_per_token=3, template="caption", stop_text_encoder_training=0),
        FROZEN | word(token="zwx1", init=None, vectors=3) | {"data.0.captions.fallback": None, "optimizer.lr": 1e-4},
        "",
    ),
    "kohya-controlnet": (
        kohya("sdxl_train_control_net", f"--dataset_config controls.toml --control_net_lr 1e-3 {IMAGES}"),
        INPUTS | {"adapter.name": "controlnet", "data.0.masks": None, "images": [[BEFORE]]},
        "control_net_lr prompts.1.prompt",
    ),
    "kohya-controlnet-by-diffusers-name": (
        script("train_controlnet", "--train_data_dir photos --conditioning_data_dir before --resolution 64"),
        INPUTS | {"adapter.name": "controlnet", "data.0.subfolders": False, "optimizer.lr": 2e-6},
        "",
    ),
    "kohya-flux-controlnet": (
        kohya("flux_train_control_net", "--model_prediction_type raw"),
        {"adapter.blocks": 2, "adapter.single_blocks": 0, "data.0.inputs": ["INPUTS"]},
        "the_script",
    ),
    "kohya-inpainting": (
        kohya("train_network", "--pretrained_model_name_or_path sd-v1-5-inpainting.ckpt --train_inpainting"),
        {"adapter.name": "lora", "data.0.inpaint_masks": None},
        "",
    ),
    "kohya-widening": (kohya("train_db", "--train_inpainting"), {"adapter.name": "none"}, "train_inpainting"),
    "musubi-kontext": (
        "python flux_kontext_train_network.py --dit m.sft --text_encoder1 t.sft --text_encoder2 c.sft"
        f" --dataset_config edits.toml --timestep_sampling flux_shift {IMAGES}",
        INPUTS
        | {"model.t5": "t.sft", "model.clip_l": "c.sft", "objective.shift": "resolution"}
        | {"objective.guidance": 1, "images": [[BEFORE, WORSE], None]},
        "datasets.0.no_resize_control",
    ),
    "musubi-qwen-edit": (
        musubi("qwen_image_train_network", "--model_version edit-2511 --dataset_config listed.toml"),
        INPUTS | {"model.edit": "2511", "data.0.path": "photos", "data.1.inputs": ["INPUTS"]},
        "datasets.1.image_jsonl_file",
    ),
    "musubi-qwen-edit-plus": (musubi("qwen_image_train", "--edit_plus"), {"model.edit": "plus"}, ""),
    "musubi-helper-loha": (
        musubi("zimage_train_network", "--base_weights h.sft --network_module networks.loha", "z_turbo.sft"),
        {"adapter.helper": "h.sft", "adapter.name": "loha"},
        "",
    ),
    "simpletuner-kontext": (
        simpletuner("flux", model_flavour="kontext", data_backend_config="references.json"),
        INPUTS | {"model.path": "black-forest-labs/FLUX.1-Kontext-dev"},
        "datasets.2.conditioning_type",
    ),
    "simpletuner-qwen-edit": (
        simpletuner(
            "qwen_image",
            model_flavour="edit-v2+",
            data_backend_config="references.json",
            conditioning_multidataset_sampling="combined",
        ),
        {"data.0.inputs": ["before", "worse"], "model.path": "Qwen/Qwen-Image-Edit-2509", "model.edit": "2511"},
        "validation_prompt",
    ),
    "simpletuner-controlnet": (
        simpletuner("flux", controlnet=True, model_type="full", data_backend_config="control.json"),
        INPUTS | {"adapter.name": "controlnet", "adapter.single_blocks": 10, "images": []},
        "validation_prompt",
    ),
    "simpletuner-controlnet-lora": (
        simpletuner("sdxl", controlnet=True, controlnet_model_name_or_path="a/b", data_backend_config="canny.json"),
        {"adapter.init_from": "b", "data.0.inputs": ["INPUTS"]},
        "model_type validation_prompt datasets.0.conditioning",
    ),
    "simpletuner-loha": (
        simpletuner("sdxl", lora_type="lycoris", lycoris_config="loha.json"),
        {"adapter.name": "loha", "adapter.rank": 8, "adapter.conv_rank": 3, "adapter.conv_alpha": 2},
        "",
    ),
    "simpletuner-loha-on-attention": (
        simpletuner("sd1x", lora_type="lycoris", lycoris_config="attention.json"),
        {"adapter.targets": ["attention"], "adapter.conv_rank": 0},
        "",
    ),
    "simpletuner-helper": (simpletuner("z_image"), {"adapter.helper": TURBO_HELPER}, ""),
    "simpletuner-no-helper": (simpletuner("z_image", disable_assistant_lora=True), {"adapter.helper": None}, ""),
    "onetrainer-embedding": (
        onetrainer(XL, training_method="EMBEDDING", embedding_learning_rate=3e-4, embedding={"token_count": None}),
        FROZEN | word(token="<embedding>", init="*", vectors=None, lr=None) | {"optimizer.lr": 3e-4},
        "",
    ),
    "onetrainer-additional": (
        onetrainer(
            "FLUX_DEV_1",
            epochs=20,
            embedding_learning_rate=1e-3,
            additional_embeddings=[
                {"placeholder": "<fixed>", "train": False, "model_name": "a.safetensors"},
                {"placeholder": "<a>", "token_count": 3, "stop_training_after": 5, "stop_training_after_unit": "EPOCH"},
            ],
        ),
        word(token="<a>", vectors=3, lr=1e-3, train_share=0.25) | {"adapter.name": "lora", "optimizer.lr": 3e-6},
        "additional_embeddings.0.model_name",
    ),
    "onetrainer-inpainting": (
        onetrainer(
            f"{XL}_INPAINTING",
            masked_training=True,
            unmasked_probability=0.2,
            samples=[{"prompt": "a", "sample_inpainting": True, "base_image_path": BEFORE, "mask_image_path": WORSE}],
        ),
        {"data.0.inpaint_masks": "photos", "data.0.masks": "photos", "images": [[BEFORE]], "adapter.name": "locon"},
        "unmasked_probability",
    ),
    "onetrainer-fill": (onetrainer("FLUX_FILL_DEV_1"), {"data.0.inpaint_masks": None, "adapter.name": "lora"}, ""),
    "onetrainer-loha": (
        onetrainer(XL, peft_type="LOHA", layer_filter_preset="attn-mlp"),
        {"adapter.name": "loha", "adapter.targets": ["*attentions*"], "adapter.conv_rank": 0},
        "",
    ),
    "diffusers-kontext": (
        script("train_dreambooth_lora_flux_kontext", "--dataset_name a/b --cond_image_column c --caption_column d")
        + f" --image_column e --validation_prompt kite --num_validation_images 1 --validation_image {BEFORE}",
        {"data.0.inputs": ["INPUTS"], "data.0.captions.column": "d", "images": [[BEFORE]], "adapter.alpha": 4},
        "dataset_name cond_image_column",
    ),
    "diffusers-flux2": (
        script("train_dreambooth_lora_flux2_klein_img2img", "--dataset_name . --cond_image_column conditioning_image")
        + " --instance_prompt kite --caption_column text",
        INPUTS | {"data.0.path": "photos", "data.0.captions.table": "train.jsonl"},
        "",
    ),
    "diffusers-inpainting": (
        diffusers("dreambooth_inpaint_lora"),
        {"adapter.rank": 4, "adapter.alpha": 4, "optimizer.lr": 5e-6, "optimizer.weight_decay": 0.01},
        "",
    ),
    "diffusers-pix2pix": (
        script("train_instruct_pix2pix_sdxl", "--train_data_dir photos --conditioning_dropout_prob 0.05")
        + " --validation_prompt red --num_validation_images 1 --val_image_url_or_path https://example.org/a.png?x",
        {"adapter.name": "none", "data.0.input_dropout": 0.05, "data.0.inputs": ["INPUTS"], "data.0.resolution": 256}
        | {"data.0.captions.column": "edit_prompt", "images": [["a.png"]], "sample.every": 100},
        "",
    ),
    "diffusers-controlnet": (
        script("train_controlnet", f"--train_data_dir . --validation_prompt a --validation_image {BEFORE} {WORSE}")
        + " --num_validation_images 2 --proportion_empty_prompts 0.5",
        INPUTS
        | {"adapter.name": "controlnet", "optimizer.lr": 5e-6, "data.0.crop": "center"}
        | {"data.0.captions.dropout": 0.5, "images": [[BEFORE]] * 2 + [[WORSE]] * 2},
        "",
    ),
    "diffusers-sd3-controlnet": (
        script("train_controlnet_sd3", "--train_data_dir . --controlnet_model_name_or_path worse"),
        {"adapter.init_from": "worse", "objective.timesteps": "logit_normal", "model.max_tokens": 77},
        "",
    ),
    "diffusers-flux-controlnet": (
        script("train_controlnet_flux", "--jsonl_for_train train.jsonl --num_single_layers 0 --use_adafactor"),
        INPUTS
        | {"adapter.blocks": 4, "adapter.single_blocks": 0, "objective.guidance": 3.5}
        | {"optimizer.name": "adafactor", "optimizer.weight_decay": 0.01, "output.dtype": "fp32"},
        "",
    ),
    "diffusers-t2i-adapter": (
        script("train_t2i_adapter_sdxl", "--train_data_dir ."),
        INPUTS | {"adapter.name": "t2i_adapter", "objective.timesteps": "cubic", "output.keep": 3},
        "",
    ),
    "diffusers-inversion": (
        script("textual_inversion", "--train_data_dir photos --placeholder_token '<a>' --initializer_token toy"),
        FROZEN
        | word(token="<a>", init="toy", vectors=1)
        | {"train.steps": 5000, "train.max_grad_norm": 0}
        | {"data.0.repeats": 100, "data.0.flip": True, "output.export_every": 500},
        "",
    ),
    "diffusers-pivotal": (
        diffusers("dreambooth_lora_sdxl_advanced", "--train_text_encoder_ti --instance_prompt 'a TOK kite'"),
        word(token="<TOK>", init=None, vectors=2, lr=5e-6, train_share=0.5)
        | {"adapter.name": "lora", "data.0.captions.fallback": "a <TOK> kite"},
        "",
    ),
    "diffusers-pure-pivotal": (
        diffusers("dreambooth_lora_flux_advanced", "--train_text_encoder_ti --train_transformer_frac 0 --enable_t5_ti")
        + " --train_text_encoder_ti_frac 1 --initializer_concept 'red kite'",
        FROZEN | word(init="red kite", vectors=None, train_share=1),
        "enable_t5_ti",
    ),
    "diffusers-custom": (
        script("train_custom_diffusion", "--concepts_list concepts.json --with_prior_preservation --scale_lr --hflip")
        + " --modifier_token '<a>+<b>' --freeze_model crossattn",
        word(token="<a>", init="ktn")
        | word(1, token="<b>", init="pll")
        | {"adapter.name": "custom_diffusion", "optimizer.lr": pytest.approx(8e-5), "train.seed": 42}
        | {"data.0.weight": 4, "data.1.weight": None, "data.2.path": "before", "data.3.captions.fallback": "a pot"},
        "freeze_model",
    ),
    "diffusers-lcm": (
        "python train_lcm_distill_lora_sdxl.py --pretrained_teacher_model a/b --train_data_dir photos --lora_rank 8"
        " --loss_type huber",
        {"model.path": "a/b", "adapter.name": "locon", "adapter.rank": 8, "adapter.alpha": 64, "optimizer.lr": 1e-6}
        | flat({"name": "lcm", "cfg_range": [4, 16], "ddim_steps": 50, "loss": "huber", "huber_c": 0.001}, "objective"),
        "",
    ),
    "diffusers-lcm-shards": (
        "python train_lcm_distill_lora_sd_wds.py --pretrained_teacher_model a/b --train_shards_path_or_url 0.tar",
        {"objective.cfg_range": [6, 16], "data.0.path": "PICTURES", "data.0.resolution": 512, "optimizer.lr": 1e-4},
        "train_shards_path_or_url",
    ),
    "diffusers-dpo": (
        script("train_diffusion_dpo", "--dataset_name a/b --no_hflip --random_crop --run_validation"),
        {"objective.name": "dpo", "objective.beta": 5000, "data.0.rejected": "REJECTED", "data.0.crop": "random"}
        | {"data.0.flip": False, "optimizer.lr": 5e-4},
        "dataset_name run_validation",
    ),
    "diffusers-orpo": (
        script("train_diffusion_orpo_sdxl_lora", "--dataset_name a/b"),
        {"objective.name": "orpo", "objective.beta": 0.1, "data.0.crop": "center", "data.0.flip": True},
        "dataset_name",
    ),
}


def imported_job(project, name):
    project.with_one_picture()
    for folder in ("before", "worse"):
        shutil.copytree(project.photos, project.folder / folder)
    for file, contents in FILES.items():
        (project.folder / file).write_text(contents)
    return imported(project, JOBS[name][0])


@pytest.mark.parametrize("name", JOBS)
def test_a_job_keeps_its_trainers_meaning(project, name):
    _, expected, unsupported = JOBS[name]
    result = imported_job(project, name)
    result.values["images"] = [prompt.get("images") for prompt in result.values.get("sample.prompts", [])]
    result.has(expected)
    assert {key.replace(" ", "_") for key in result.unsupported()} == set(unsupported.split())


def test_a_helper_on_the_hub_comes_with_the_command_that_fetches_it(project):
    command = (
        "hf download ostris/zimage_turbo_training_adapter zimage_turbo_training_adapter_v2.safetensors"
        " --local-dir zimage_turbo_training_adapter"
    )
    assert any(command in line for line in imported_job(project, "simpletuner-helper").report["to_check"])


@pytest.mark.parametrize(
    ("name", "release"),
    [
        ("toolkit-flux2", "flux2-klein-base-4b"),
        ("toolkit-locon", "sdxl-base"),
        ("toolkit-slider", "flux1-dev"),
        ("kohya-inversion", "sdxl-base"),
        ("kohya-controlnet", "sdxl-base"),
        ("musubi-kontext", "flux1-dev"),
        ("diffusers-controlnet", "sd1.5"),
        ("diffusers-pivotal", "sdxl-base"),
        ("diffusers-custom", "sd1.5"),
        ("diffusers-lcm", "sdxl-base"),
    ],
)
def test_a_job_plans(standin, project, name, release):
    result = imported_job(project, name)
    unset = [word for key in ("model.t5", "model.clip_l") if key in result.values for word in ("--unset", key)]
    small = {key: 64 for key in result.values if key.endswith(".resolution")}
    if name == "diffusers-lcm":  # the photographs have no table
        small["data.0.captions.missing"] = "empty"
    assert project.plan(small | {"model.path": standin(release)}, *unset)["fits"]
