"""`gesso import` for SD 1.5, Z-Image, Krea 2, Anima and Qwen-Image, from each trainer that has them.

The jobs have the settings of those trainers' examples and presets, and the expected values follow from their sources.
"""

import json

import pytest
from importing import Imported
from support import Project
from test_import_ai_toolkit import IGNORE, ONLY, job

FILES = {
    "kohya.toml": '[[datasets]]\nresolution = 512\n[[datasets.subsets]]\nimage_dir = "photos"\n',
    "musubi.toml": '[[datasets]]\nimage_directory = "photos"\ncaption_extension = ".txt"\n',
    "backends.json": '[{"id": "a", "instance_data_dir": "photos"}]',
    "prompts.txt": "a kite\na gull --l 3 --n blur\na pier --l 1\n",
}
PROMPTS = "--sample_prompts prompts.txt --sample_every_n_epochs 1"
QKVO = ["to_q", "to_k", "to_v", "to_out.0"]


def kohya(script, flags):
    return f"python {script}.py --pretrained_model_name_or_path m.safetensors --dataset_config kohya.toml {flags}"


def gui(**fields):
    common = {"pretrained_model_name_or_path": "m.safetensors", "sdxl": False, "max_resolution": "512,512"}
    return json.dumps(common | {"dataset_config": "kohya.toml", "learning_rate": 1e-4} | fields)


def musubi(script, flags, dit="m.safetensors"):
    return f"python {script}.py --dit {dit} --vae v.sft --text_encoder t.sft --dataset_config musubi.toml {flags}"


def toolkit(arch, settings):
    return job({"model.arch": arch} | settings)


def simpletuner(family, **settings):
    common = {"model_family": family, "model_type": "lora", "data_backend_config": "backends.json"}
    return json.dumps(common | {"validation_prompt": "a kite"} | settings)


def onetrainer(model, **settings):
    common = {"model_type": model, "training_method": "LORA", "base_model_name": "some/model"}
    return json.dumps(common | {"concepts": [{"path": "photos"}]} | settings)


def diffusers(script, flags=""):
    data = "--train_data_dir photos" if "text_to" in script else "--instance_data_dir photos --instance_prompt kite"
    return f"python train_{script}.py --pretrained_model_name_or_path some/model {data} {flags}"


# For each job: the release, its text, the values that it gives, and its unsupported keys. `guidances` are its prompts'.
JOBS = {
    "kohya-sd15": (
        "sd1.5",
        kohya("train_network", f"--network_module networks.lora --clip_skip 2 --max_token_length 225 {PROMPTS}"),
        {"model.clip_skip": 2, "model.max_tokens": 225, "adapter.text_encoders": True, "adapter.targets": None}
        | {"sample.sampler": "ddim", "guidances": [7.5, 3, 1], "objective.timesteps": None},
        "",
    ),
    "kohya-dreambooth": (
        "sd1.5",
        kohya("train_db", "--learning_rate_te 1e-6 --stop_text_encoder_training 300"),
        {"adapter.name": "none", "adapter.text_encoders": True, "optimizer.text_encoder_lr": 1e-6},
        "stop_text_encoder_training",
    ),
    "kohya-fine-tune": ("sd1.5", kohya("fine_tune", "--learning_rate_te 1e-6"), {"adapter.text_encoders": False}, ""),
    "gui-dreambooth": (
        "sd1.5",
        gui(stop_text_encoder_training=0, learning_rate_te=1e-5, learning_rate_te1=3e-6, clip_skip=0),
        {"adapter.text_encoders": True, "optimizer.text_encoder_lr": 1e-5, "model.clip_skip": None},
        "",
    ),
    "gui-dreambooth-unet": ("sd1.5", gui(stop_text_encoder_training=-1), {"adapter.text_encoders": False}, ""),
    "kohya-anima": (
        "anima",
        kohya(
            "anima_train_network",
            "--qwen3 t.sft --vae v.sft --network_module networks.lora_anima --network_dim 8 --fp8_base --clip_skip 2"
            f" --network_args train_llm_adapter=True --weighting_scheme cosmap --vae_chunk_size 64 {PROMPTS}",
        ),
        {"model.llm": "t.sft", "model.max_tokens": 512, "model.clip_skip": None, "memory.quantize": None}
        | {"objective.timesteps": "logit_normal", "objective.shift": 1, "adapter.text_encoders": False}
        | {"guidances": [7.5, 3, 1], "sample.sampler": None},
        "network_args.train_llm_adapter weighting_scheme",
    ),
    "kohya-anima-whole": (
        "anima",
        kohya("anima_train", "--llm_adapter_lr 0 --mod_lr 0 --mlp_lr 2e-6 --timestep_sampling flux_shift"),
        {"adapter.name": "none", "objective.shift": "resolution"},
        "mod_lr",
    ),
    "gui-anima": (
        "anima",
        gui(
            LoRA_type="Anima",
            anima_checkbox=True,
            anima_vae="v.sft",
            vae="sdxl_vae.sft",
            anima_timestep_sampling="shift",
            timestep_sampling="uniform",
            anima_discrete_flow_shift=2.5,
            discrete_flow_shift=3,
            anima_attn_mode="flash",
            text_encoder_lr=1e-5,
            unet_lr=1e-4,
        ),
        {"model.vae": "v.sft", "objective.timesteps": "logit_normal", "objective.shift": 2.5},
        "text_encoder_lr",
    ),
    "musubi-z-image": (
        "z-image",
        musubi("zimage_train_network", f"--timestep_sampling shift --discrete_flow_shift 2 --fp8_llm {PROMPTS}"),
        {"model.llm": "t.sft", "model.distilled": None, "objective.shift": 2, "objective.guidance": None}
        | {"adapter.targets": None, "guidances": [5, 4, 1]},
        "",
    ),
    "musubi-z-image-whole": (
        "z-image",
        musubi("zimage_train", "--full_bf16 --fused_backward_pass --timestep_sampling flux_shift"),
        {"adapter.name": "none", "train.weights": "bf16", "output.dtype": "bf16", "objective.shift": "resolution"},
        "",
    ),
    "musubi-krea2": (
        "krea2-raw",
        musubi("krea2_train_network", f"--timestep_sampling krea2_shift --turbo_dit turbo.sft {PROMPTS}"),
        {"adapter.targets": ["all"], "objective.shift": "auto", "guidances": [1, 3, 1], "model.distilled": None},
        "turbo_dit",
    ),
    "musubi-qwen-image": (
        "qwen-image",
        musubi("qwen_image_train_network", f"--timestep_sampling qwen_shift --fp8_base --fp8_scaled {PROMPTS}"),
        {"adapter.targets": ["blocks"], "objective.shift": "auto", "model.max_tokens": 1024}
        | {"memory.quantize": "fp8", "guidances": [4, 3, 1]},
        "",
    ),
    "toolkit-sd15": (
        "sd1.5",
        toolkit(
            None,
            {"train.noise_scheduler": "ddpm", "network.linear": 16, "network.linear_alpha": 8, "network.conv": 16}
            | {ONLY: ["attn2.to_k"], "sample.prompts": ["a kite"], "sample.sampler": "euler_a"},
        ),
        {"adapter.alpha": 8, "adapter.targets": ["transformer_blocks.*.attn2.to_k"], "sample.sampler": "euler_a"},
        "network.conv",
    ),
    "toolkit-z-image": (
        "z-image-turbo",
        toolkit(
            "zimage:turbo",
            {"model.assistant_lora_path": "a/b/c.safetensors", "train.timestep_type": "weighted"}
            | {"model.quantize": True, "sample.prompts": ["a kite"], "sample.guidance_scale": 1},
        ),
        {"adapter.targets": ["layers.*"], "objective.timesteps": "uniform", "objective.shift": 1}
        | {"memory.quantize": "fp8", "sample.guidance": 1, "model.distilled": None},
        "train.timestep_type",
    ),
    "toolkit-krea2": (
        "krea2-raw",
        toolkit(
            "krea2",
            {ONLY: ["attn.gate", "mlp.gate"], IGNORE: ["layerwise"], "model.model_kwargs.max_text_length": 256}
            | {"train.timestep_type": "shift"},
        ),
        {"model.max_tokens": 256, "objective.shift": "auto"}
        | {
            "adapter.targets": [
                f"{x}_blocks.*.{y}" for x in ("transformer", "refiner") for y in ("attn.to_gate", "ff.gate")
            ]
        },
        "train.timestep_type",
    ),
    "toolkit-anima": (
        "anima",
        toolkit("anima", {"train.timestep_type": "shift", "model.model_kwargs.train_text_conditioner": True}),
        {"adapter.targets": ["blocks"], "objective.shift": 3, "adapter.alpha": 4},
        "model.model_kwargs.train_text_conditioner",
    ),
    "toolkit-qwen-image": (
        "qwen-image",
        toolkit("qwen_image:2512", {IGNORE: ["attn", "txt_", "_mlp"], "train.train_text_encoder": True}),
        {"adapter.targets": ["transformer_blocks.*.img_mod.1"], "model.max_tokens": 1024}
        | {"objective.timesteps": "logit_normal", "objective.shift": 1, "adapter.text_encoders": False},
        "train.train_text_encoder",
    ),
    "simpletuner-sd15": (
        "sd1.5",
        simpletuner("sd1x", validation_noise_scheduler="euler-a", snr_gamma=5, train_text_encoder=True),
        {"model.path": "Lykon/dreamshaper-8", "adapter.targets": ["attention"], "adapter.text_encoders": True}
        | {"objective.min_snr": 5, "objective.shift": None, "sample.sampler": "euler_a", "sample.guidance": 7.5},
        "",
    ),
    "simpletuner-z-image": (
        "z-image",
        simpletuner("z_image", model_flavour="base", validation_guidance=4, tokenizer_max_length=256),
        {"model.path": "Tongyi-MAI/Z-Image", "adapter.targets": QKVO, "objective.shift": 3}
        | {"sample.guidance": 5, "model.max_tokens": 256},
        "",
    ),
    "simpletuner-z-image-turbo": (
        "z-image-turbo",
        simpletuner("z_image", model_flavour="turbo", validation_guidance=1, flow_schedule_auto_shift=True),
        {"model.path": "Tongyi-MAI/Z-Image-Turbo", "sample.guidance": 1, "objective.shift": "resolution"},
        "",
    ),
    "simpletuner-krea2": (
        "krea2-raw",
        simpletuner("krea2", validation_guidance=4.5, flow_schedule_auto_shift=True),
        {"model.path": "krea/Krea-2-Raw", "sample.guidance": 5.5, "objective.shift": "auto"},
        "",
    ),
    "simpletuner-anima": (
        "anima",
        simpletuner("anima", model_flavour="preview-2", validation_guidance=4, train_text_encoder=True),
        {"model.path": "MODEL", "sample.guidance": 4, "objective.shift": 3, "adapter.text_encoders": False},
        "model_flavour train_text_encoder",
    ),
    "simpletuner-qwen-image": (
        "qwen-image",
        simpletuner("qwen_image", flow_schedule_shift=1.73, validation_guidance=1, validation_guidance_real=3),
        {"model.path": "Qwen/Qwen-Image-2512", "objective.shift": 1.73, "sample.guidance": 3},
        "",
    ),
    "onetrainer-sd15": (
        "sd1.5",
        onetrainer("STABLE_DIFFUSION_15", layer_filter_preset="attn-mlp", text_encoder_layer_skip=1),
        {"adapter.targets": ["*attentions*"], "model.clip_skip": 2, "adapter.text_encoders": True},
        "",
    ),
    "onetrainer-z-image": (
        "z-image",
        onetrainer(
            "Z_IMAGE",
            layer_filter="^(?=.*attention)(?!.*refiner).*,^(?=.*feed_forward)(?!.*refiner).*",
            layer_filter_regex=True,
            dynamic_timestep_shifting=True,
        ),
        {"adapter.targets": ["layers.*.attention.*", "layers.*.feed_forward.*"], "objective.shift": "resolution"},
        "",
    ),
    "onetrainer-krea2": (
        "krea2-raw",
        onetrainer("KREA_2", layer_filter_preset="attn-mlp", dynamic_timestep_shifting=True),
        {"adapter.targets": ["*attn*", "*ff*"], "objective.shift": "auto", "adapter.text_encoders": None},
        "",
    ),
    "onetrainer-anima": (
        "anima",
        onetrainer("ANIMA", layer_filter="attn1,attn2,ff", transformer={"weight_dtype": "INT_W8A8"}),
        {"adapter.targets": ["*attn1*", "*attn2*", "*ff*"], "objective.shift": 1, "compile.matmul": "int8"},
        "",
    ),
    "onetrainer-qwen-image": (
        "qwen-image",
        onetrainer("QWEN", layer_filter_preset="attn-mlp", text_encoder={"train": True}),
        {"adapter.targets": ["*attn*", "*img_mlp*", "*txt_mlp*"], "model.max_tokens": None},
        "text_encoder.train",
    ),
    "diffusers-dreambooth": (
        "sd1.5",
        diffusers("dreambooth", "--train_text_encoder --offset_noise --validation_prompt kite"),
        {"adapter.name": "none", "optimizer.lr": 5e-6, "optimizer.text_encoder_lr": None}
        | {"objective.noise_offset": 0.1, "sample.every": 100, "sample.steps": 25, "sample.sampler": "dpmpp_2m"},
        "",
    ),
    "diffusers-dreambooth-lora": (
        "sd1.5",
        diffusers("dreambooth_lora", "--rank 8"),
        {"adapter.alpha": 8, "optimizer.lr": 5e-4, "optimizer.weight_decay": 0.01, "data.0.resolution": 512},
        "",
    ),
    "diffusers-text-to-image": (
        "sd1.5",
        diffusers("text_to_image", "--use_ema --dream_training --validation_prompts kite 'a gull'"),
        {"train.ema.decay": 0.9999, "train.batch_size": 16, "sample.every": "5 epochs", "sample.steps": 20}
        | {"sample.prompts": [{"prompt": "kite", "seed": 0}, {"prompt": "a gull", "seed": 1}]},
        "dream_training",
    ),
    "diffusers-text-to-image-lora": (
        "sd1.5",
        diffusers("text_to_image_lora", "--snr_gamma 5 --validation_prompt kite"),
        {"adapter.rank": 4, "objective.min_snr": 5, "train.epochs": 100, "sample.steps": 30},
        "",
    ),
    "diffusers-z-image": (
        "z-image",
        diffusers("dreambooth_lora_z_image", "--rank 16 --guidance_scale 5"),
        {"adapter.alpha": 4, "objective.timesteps": "uniform", "objective.shift": "auto", "objective.guidance": None},
        "",
    ),
    "diffusers-krea2": (
        "krea2-raw",
        diffusers("dreambooth_lora_krea2", "--validation_prompt kite --validation_model_path krea/Krea-2-Turbo"),
        {"adapter.rank": 32, "adapter.alpha": 32, "optimizer.lr": 3e-4, "objective.shift": 1, "sample.steps": None},
        "validation_model_path",
    ),
    "diffusers-qwen-image": (
        "qwen-image",
        diffusers("dreambooth_lora_qwen_image", "--validation_prompt kite"),
        {"objective.shift": 1, "model.max_tokens": 512, "sample.guidance": 1},
        "",
    ),
}


def imported(project, text):
    for name, contents in (FILES | {"job": text}).items():
        (project.folder / name).write_text(contents)
    return Imported(project, "job")


@pytest.mark.parametrize("name", JOBS)
def test_a_job_keeps_its_trainers_meaning_and_plans(standin, project, name):
    release, text, expected, unsupported = JOBS[name]
    result = imported(project, text)
    result.values["guidances"] = [prompt.get("guidance") for prompt in result.values.get("sample.prompts", [])]
    result.has(expected)
    assert result.unsupported() == set(unsupported.split())
    absent = [key for key in ("model.vae", "model.llm", "adapter.helper") if key in result.values]
    unset = [word for key in absent for word in ("--unset", key)]
    small = {"model.path": standin(release), "data.0.resolution": 64}
    if "data.0.captions.column" in result.values:  # the photographs have no table
        small["data.0.captions.missing"] = "empty"
    assert project.plan(small, *unset)["fits"]


def test_a_turbo_file_plans_with_its_parts(standin, tmp_path):
    project = Project(tmp_path, standin("z-image-turbo", "SINGLE_FILE"))
    file, parts = project.single_file()
    file.rename(tmp_path / "z_image_turbo.safetensors")
    flags = f"--vae {parts['model.vae']} --text_encoder {parts['model.llm']}"
    imported(project, musubi("zimage_train_network", flags, "z_image_turbo.safetensors"))
    assert "Turbo" in json.dumps(project.plan({"model.tokenizers": project.model, "data.0.resolution": 64})["model"])


@pytest.mark.parametrize(
    ("text", "distilled", "missing"),
    [
        (musubi("zimage_train_network", "", "z_image_turbo_bf16.safetensors"), True, 0),
        (musubi("zimage_train_network", "", "turbo/z_image_de_turbo_v1_bf16.safetensors"), None, 0),
        ('dit = "turbo.safetensors"\nnetwork_module = "networks.lora_krea2"\nvae = "v.sft"', True, 1),
        (toolkit("zimage:turbo", {"model.name_or_path": "mine.safetensors"}), True, 2),
        (toolkit("zimage:turbo", {"model.name_or_path": "Tongyi-MAI/Z-Image-Turbo"}), None, 0),
        (
            onetrainer("Z_IMAGE", transformer={"model_name": "https://example.org/z_image_de_turbo.safetensors"}),
            None,
            2,
        ),
    ],
)
def test_a_denoisers_own_file_is_marked_turbo_and_needs_its_parts(project, text, distilled, missing):
    result = imported(project, text)
    result.has({"model.distilled": distilled})
    assert sum("own file needs it" in line for line in result.report["to_check"]) == missing
