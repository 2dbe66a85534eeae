"""In fp32, Gesso computes what diffusers, transformers and PEFT compute. The references run on the CPU."""

import json
import shutil

import pytest
import torch
from diffusers import FluxPipeline, FluxTransformer2DModel
from diffusers.optimization import get_scheduler
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from support import Project, column, relative_error

from tools import reference, standin
from tools.photographs import CAPTIONS
from tools.reference import groups, under

LIMIT = 1e-4
RANK, ALPHA = 4, 2
# Six photographs in two or three buckets make passes of one and of two pictures.
UPDATE = {
    "model.max_tokens": 40,
    "data.0.resolution": 96,
    "adapter.rank": RANK,
    "adapter.alpha": ALPHA,
    "train.steps": 1,
    "train.batch_size": 2,
    "train.global_batch": 6,
    "objective.guidance": 3.5,
}


def parts_of(path):
    """The layers that diffusers makes of one matrix of the original layout, which Gesso names by the first."""
    if path.endswith("attn.add_q_proj"):
        return [path.replace("add_q", f"add_{part}") for part in "qkv"]
    if not path.endswith("attn.to_q"):
        return [path]
    qkv = [path[:-1] + part for part in "qkv"]
    return [*qkv, path.replace("attn.to_q", "proj_mlp")] if path.startswith("single") else qkv


def peft_twin(model, weights):
    """The transformer with Gesso's LoRA, and its matrices by Gesso's names. Fused layers share one down matrix."""
    transformer = FluxTransformer2DModel.from_pretrained(model / "transformer", torch_dtype=torch.float32)
    reference.add_lora(transformer, RANK, ALPHA)
    matrices = {}
    for name, value in weights.items():
        path, kind = name.removeprefix("transformer.").rsplit(".", 1)
        layers = [transformer.get_submodule(part) for part in parts_of(path)]
        if kind == "lora_down":
            matrices[name] = [torch.nn.Parameter(value.clone())]
            for layer in layers:
                layer.lora_A.default.weight = matrices[name][0]
        else:
            matrices[name] = [layer.lora_B.default.weight for layer in layers]
            for matrix, rows in zip(matrices[name], value.split([layer.out_features for layer in layers]), strict=True):
                matrix.data.copy_(rows)
    assert {id(p) for p in transformer.parameters() if p.requires_grad} == {id(p) for ps in matrices.values() for p in ps}
    return transformer, matrices


@torch.no_grad()
def check_encoders(model, pictures, tokens):
    pipeline = FluxPipeline.from_pretrained(model, torch_dtype=torch.float32)
    assert pictures.keys() == CAPTIONS.keys()
    for name, ours in pictures.items():
        caption = CAPTIONS[name]
        padded = {"padding": "max_length", "truncation": True}
        assert ours["text_encoder"].tolist() == pipeline.tokenizer(caption, max_length=77, **padded).input_ids
        assert ours["text_encoder_2"].tolist() == pipeline.tokenizer_2(caption, max_length=tokens, **padded).input_ids
        text, pooled, _ = pipeline.encode_prompt(caption, None, max_sequence_length=tokens)
        assert relative_error(ours["text"], text) < LIMIT
        assert relative_error(ours["pooled"], pooled) < LIMIT
        posterior, config = pipeline.vae.encode(ours["pixels"]).latent_dist, pipeline.vae.config
        assert relative_error(ours["mean"], (posterior.mean - config.shift_factor) * config.scaling_factor) < LIMIT
        assert relative_error(ours["deviation"], posterior.std * config.scaling_factor) < LIMIT


def check_update(model, dump):
    tensors = load_file(dump)
    transformer, matrices = peft_twin(model, under(tensors, "weights"))
    passes = reference.read_updates(dump)[0]
    assert any(batch["latents"].shape[2] != batch["latents"].shape[3] for batch in passes)
    for batch in passes:
        assert relative_error(reference.pack(batch["prediction"]), reference.predict(transformer, batch)[0]) < LIMIT
    assert relative_error(tensors["loss"], reference.accumulate(transformer, passes)) < LIMIT
    for name, parts in matrices.items():
        assert relative_error(tensors[f"gradients/{name}"], torch.cat([part.grad for part in parts])) < LIMIT, name


@pytest.mark.parametrize("strategy", ["eager", "fused"])
def test_ids_encoder_outputs_and_latents(standins, tmp_path, strategy):
    # T5's position buckets stop growing at a distance of 128.
    dump = Project(tmp_path, standins["flux1-dev"]).probe("batches", {"compile.name": strategy, "data.0.resolution": 96})
    check_encoders(standins["flux1-dev"], groups(under(load_file(dump), "pictures")), 512)


@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("strategy", ["eager", "fused"])
@pytest.mark.parametrize("release", ["flux1-dev", "flux1-schnell"])
def test_prediction_loss_and_every_lora_gradient(standins, tmp_path, release, strategy, recompute):
    settings = UPDATE | {"compile.name": strategy, "memory.recompute": recompute}
    check_update(standins[release], Project(tmp_path, standins[release]).probe("gradients", settings))


@pytest.mark.parametrize(("strategy", "recompute"), [("eager", "none"), ("fused", "none"), ("fused", "all")])
def test_gradients_of_all_weights(standins, tmp_path, strategy, recompute):
    model = standins["flux1-dev"]
    settings = UPDATE | {"adapter.name": "none", "compile.name": strategy, "memory.recompute": recompute}
    dump = Project(tmp_path, model).probe("gradients", settings)
    transformer = FluxTransformer2DModel.from_pretrained(model / "transformer")
    reference.accumulate(transformer, reference.read_updates(dump)[0])
    expected = {name: parameter.grad for name, parameter in transformer.named_parameters()}
    for name, gradient in under(load_file(dump), "gradients").items():
        path, kind = name.removeprefix("transformer.").rsplit(".", 1)
        assert relative_error(gradient, torch.cat([expected.pop(f"{part}.{kind}") for part in parts_of(path)])) < LIMIT, name
    assert not expected


@pytest.mark.parametrize("layout", ["resaved", "sharded", "fp16", "bf16", "fp16 variant"])
def test_folders_as_people_have_them(standins, tmp_path, layout):
    model = tmp_path / "model"
    if layout in standin.DTYPES:
        standin.write_flux1(model, dtype=standin.DTYPES[layout], depth=(1, 3))
    elif layout == "sharded":
        standin.write_flux1(model, shard_size="40KB")
        assert len(list(model.glob("*/*.index.json"))) == 4
    else:
        variant = "fp16" if layout == "fp16 variant" else None
        FluxPipeline.from_pretrained(standins["flux1-dev"]).save_pretrained(model, variant=variant)
    dump = Project(tmp_path, model).probe("gradients", UPDATE)
    twin = standins["flux1-dev"] if layout == "fp16 variant" else model
    check_encoders(twin, groups(under(load_file(dump), "pictures")), UPDATE["model.max_tokens"])
    check_update(twin, dump)


def test_t5_on_the_real_weights_of_flan_t5_small(tmp_path):
    try:
        flan = snapshot_download("google/flan-t5-small", allow_patterns=["*.json", "*.safetensors", "*.model"])
    except OSError as error:
        pytest.skip(f"google/flan-t5-small cannot be downloaded ({type(error).__name__})")
    model = standin.write_flux1(tmp_path / "model", shapes=standin.TINY | {"t5": standin.TINY["t5"] | {"d_model": 512}})
    for part in ("text_encoder_2", "tokenizer_2"):
        shutil.rmtree(model / part)
        (model / part).symlink_to(flan)
    check_encoders(model, groups(under(load_file(Project(tmp_path, model).probe("batches")), "pictures")), 512)


@pytest.mark.parametrize("scheduler", ["constant", "linear", "cosine"])
def test_a_whole_run_follows_pytorch(standins, tmp_path, scheduler):
    """Accumulation, clipping, AdamW and the schedule together, through `gesso train` to the exported file."""
    model, steps, rate, max_norm = standins["flux1-dev"], 8, 2e-3, 0.02
    project = Project(tmp_path, model)
    settings = UPDATE | {"train.steps": steps, "train.global_batch": 4, "train.max_grad_norm": max_norm}
    settings |= {"optimizer.lr": rate, "optimizer.weight_decay": 0.5, "optimizer.betas": [0.8, 0.9]}
    settings |= {"scheduler.name": scheduler, "scheduler.warmup_steps": 2}
    metrics = project.train(settings)
    dump = project.probe("gradients", settings)

    transformer, matrices = peft_twin(model, under(load_file(dump), "initial"))
    trained = [part for parts in matrices.values() for part in parts]
    optimizer = torch.optim.AdamW(trained, lr=rate, weight_decay=0.5, betas=(0.8, 0.9))
    schedule = get_scheduler(scheduler.replace("constant", "constant_with_warmup"), optimizer, None, 2, steps)
    for line, passes in zip(metrics, reference.read_updates(dump), strict=True):
        assert line["lr"] == pytest.approx(schedule.get_last_lr()[0], rel=1e-12)
        assert line["loss"] == pytest.approx(reference.accumulate(transformer, passes).item(), rel=LIMIT)
        assert line["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(trained, max_norm).item(), rel=LIMIT)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert max(column(metrics, "grad_norm")) > max_norm

    exported = load_file(project.run / "exports/cat-000008.diffusers.safetensors")
    ours, theirs = [], []
    for path, layer in transformer.named_modules():
        if hasattr(layer, "lora_A"):
            up, down = (exported.pop(f"transformer.{path}.lora_{side}.weight") for side in "BA")
            ours.append((up @ down).flatten())
            theirs.append(layer.get_delta_weight("default").flatten())
    assert not exported
    assert relative_error(torch.cat(ours), torch.cat(theirs)) < LIMIT


@pytest.mark.parametrize("strategy", ["eager", "fused"])
def test_bf16_is_as_close_to_fp32_as_diffusers_bf16_is(standins, tmp_path, strategy):
    model = standins["flux1-schnell"]
    dump = Project(tmp_path, model).probe("gradients", UPDATE | {"train.precision": "bf16", "compile.name": strategy})
    tensors, passes = load_file(dump), reference.read_updates(dump)[0]
    assert {tensor.dtype for tensor in under(tensors, "weights").values()} == {torch.float32}
    assert passes[0]["text"].dtype == torch.bfloat16

    def gradients(dtype, batches):
        transformer, matrices = peft_twin(model, under(tensors, "weights"))
        for parameter in transformer.parameters():
            parameter.data = parameter.data.to(torch.float32 if parameter.requires_grad else dtype)
        reference.accumulate(transformer, batches)
        return torch.cat([part.grad.flatten() for name in sorted(matrices) for part in matrices[name]])

    ours = torch.cat([gradient.flatten() for _, gradient in sorted(under(tensors, "gradients").items())])
    # diffusers rounds the timestep in bf16 and Gesso does not, so each is compared with fp32 at its own timestep.
    rounded = [batch | {"time": (batch["time"].bfloat16() * 1000).float() / 1000} for batch in passes]
    theirs = relative_error(gradients(torch.bfloat16, passes), gradients(torch.float32, rounded))
    assert relative_error(ours, gradients(torch.float32, passes)) < 1.2 * theirs


def test_what_is_drawn_for_each_picture(standins, tmp_path):
    """Latents come from the VAE's distribution, noise is standard, and sigma is logit-normal with the sampler's shift."""
    project = Project(tmp_path, standins["flux1-dev"])
    for file in project.photos.iterdir():
        if file.stem != "coffee":
            file.unlink()
    settings = {"model.max_tokens": 4, "data.0.repeats": 4000, "train.steps": 1, "train.batch_size": 4000}
    dump = project.probe("batches", settings)
    [[batch]], picture = reference.read_updates(dump), under(load_file(dump), "pictures/coffee.png")

    config = json.loads((project.model / "scheduler/scheduler_config.json").read_text())
    tokens = batch["latents"][0, 0].numel() // 4
    mu = calculate_shift(tokens, *(config[key] for key in ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift")))
    draws = (batch["latents"] - picture["mean"]) / picture["deviation"]
    for values in (draws, batch["noise"], batch["time"].double().logit() - mu):
        assert values.mean().item() == pytest.approx(0, abs=4 / values.numel() ** 0.5)
        assert values.std().item() == pytest.approx(1, abs=4 / values.numel() ** 0.5)
    assert (draws * batch["noise"]).mean().item() == pytest.approx(0, abs=4 / draws.numel() ** 0.5)
    assert batch["guidance"].eq(1).all()

    [[batch]] = reference.read_updates(project.probe("batches", settings | {"objective.timesteps": "uniform", "objective.shift": 3}))
    unshifted = batch["time"] / (3 - 2 * batch["time"])
    assert (unshifted.sort().values - torch.linspace(0, 1, 4000)).abs().max() < 0.03  # Kolmogorov-Smirnov, p = 0.002
