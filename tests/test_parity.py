"""In fp32, every release computes what diffusers, transformers and PEFT compute."""

import json

import pytest
import torch
from axes import FAMILIES, WITH_CLIP
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from parity import (
    IN_ORDER,
    LIMIT,
    TOKENS,
    UPDATE,
    assert_same,
    check_encoders,
    check_update,
    our_picture,
    their_picture,
    twin,
)
from PIL import Image
from safetensors.torch import load_file
from support import Project, relative_error

from tools.photographs import CAPTIONS
from tools.reference.dumps import groups, read_updates, under
from tools.reference.families import load_reference
from tools.reference.trained import gradients_of
from tools.standin.releases import RELEASES, write_standin

# Every release runs the default way. In the full product, one of each family runs all the other ways too.
WAYS = [(release, "fused", "none") for release in RELEASES]
WAYS += [(release, *way) for release in FAMILIES for way in (("eager", "none"), ("eager", "all"), ("fused", "all"))]


@pytest.mark.covering(adapter=["lora"], strategy=["fused"], recompute=["none"])
@pytest.mark.covering(adapter=["none"], release=FAMILIES)
@pytest.mark.parametrize(("release", "strategy", "recompute"), WAYS)
@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_ids_encoders_latents_prediction_loss_and_gradients(standin, tmp_path, release, strategy, recompute, adapter):
    settings = UPDATE | {"compile.name": strategy, "memory.recompute": recompute, "adapter.name": adapter}
    dump = Project(tmp_path, standin(release)).probe("gradients", settings)
    if adapter == "lora" and recompute == "none":
        check_encoders(standin(release), dump)
    check_update(standin(release), dump, settings)


@pytest.mark.covering
@pytest.mark.parametrize(("release", "strategy"), [way[:2] for way in WAYS if way[2] == "none"])
def test_the_pipelines_picture(standin, tmp_path, release, strategy):
    picture = our_picture(standin(release), tmp_path, settings={"compile.name": strategy})
    assert_same(picture, their_picture(load_reference(standin(release))))


@pytest.mark.covering
@pytest.mark.parametrize("release", WITH_CLIP)
@pytest.mark.parametrize(("adapter", "recompute"), [("lora", "all"), ("none", "none")])
def test_trained_clip_encoders(standin, tmp_path, release, adapter, recompute):
    settings = UPDATE | {"adapter.name": adapter, "adapter.text_encoders": True, "memory.recompute": recompute}
    check_update(standin(release), Project(tmp_path, standin(release)).probe("gradients", settings), settings)


@pytest.mark.parametrize("release", ["flux1-dev", "flux2-dev"])
def test_the_full_length_of_text(standin, tmp_path, release):
    """T5's position buckets stop growing at a distance of 128, and Mistral is padded on the left."""
    check_encoders(standin(release), Project(tmp_path, standin(release)).probe("batches"), 512)


def test_sdxl_encodes_long_captions_in_chunks(standin, tmp_path):
    project = Project(tmp_path, standin("sdxl-base"))
    caption = " ".join(IN_ORDER)
    (project.photos / "coffee.txt").write_text(caption)
    ours = under(load_file(project.probe("batches", {"model.max_tokens": 225})), "pictures/coffee.png")
    pipeline = load_reference(project.model).pipeline
    for suffix in ("", "_2"):
        tokenizer, encoder = getattr(pipeline, f"tokenizer{suffix}"), getattr(pipeline, f"text_encoder{suffix}")
        words = tokenizer(caption, add_special_tokens=False).input_ids
        assert 75 < len(words) < 150
        chunks = [
            [tokenizer.bos_token_id, *words[start : start + 75], tokenizer.eos_token_id] for start in (0, 75, 150)
        ]
        ids = torch.tensor([chunk + [tokenizer.pad_token_id] * (77 - len(chunk)) for chunk in chunks])
        output = encoder(ids, output_hidden_states=True)
        assert relative_error(ours[f"text_encoder{suffix}.hidden"][0], output.hidden_states[-2].flatten(0, 1)) < LIMIT
    assert relative_error(ours["text_encoder_2.pooled"], output.text_embeds[:1]) < LIMIT


def test_sdxl_is_told_each_pictures_size_and_crop(standin, tmp_path):
    project = Project(tmp_path, standin("sdxl-base"))
    dump = project.probe("batches", UPDATE)
    pixels = [picture["pixels"] for picture in groups(under(load_file(dump), "pictures")).values()]
    for batch in read_updates(dump)[0]:
        for index, geometry in zip(batch["pictures"], batch["geometry"].tolist(), strict=True):
            (width, height), (rows, columns) = (
                Image.open(project.photos / sorted(CAPTIONS)[index]).size,
                pixels[index].shape[2:],
            )
            scale = max(rows / height, columns / width)
            crop = (height * scale - rows) / 2, (width * scale - columns) / 2
            assert geometry == pytest.approx([height, width, *crop, rows, columns], abs=0.99)


@pytest.mark.covering(release=["flux1-dev"])
@pytest.mark.covering(layout=["resaved"])
@pytest.mark.parametrize("layout", ["resaved", "sharded", "fp16", "bf16", "fp16 variant"])
@pytest.mark.parametrize("release", ["flux1-dev", "flux2-dev"])
def test_folders_as_people_have_them(standin, tmp_path, release, layout):
    model = tmp_path / "model"
    if layout in ("fp16", "bf16"):
        write_standin(model, release, dtype=torch.float16 if layout == "fp16" else torch.bfloat16)
    elif layout == "sharded":
        write_standin(model, release, shard_size="20KB")
        assert len(list(model.glob("*/*.index.json"))) >= 3
    else:
        load_reference(standin(release)).pipeline.save_pretrained(
            model, variant="fp16" if "variant" in layout else None
        )
    dump = Project(tmp_path, model).probe("gradients", UPDATE)
    same = standin(release) if "variant" in layout else model
    check_encoders(same, dump)
    check_update(same, dump)


@pytest.mark.parametrize("strategy", ["eager", "fused"])
def test_bf16_is_as_close_to_fp32_as_diffusers_bf16_is(standin, tmp_path, strategy):
    model = standin("flux1-schnell")
    dump = Project(tmp_path, model).probe("gradients", UPDATE | {"train.precision": "bf16", "compile.name": strategy})
    tensors, passes = load_file(dump), read_updates(dump)[0]
    assert {tensor.dtype for tensor in under(tensors, "weights").values()} == {torch.float32}
    assert passes[0]["text_encoder_2.hidden"].dtype == torch.bfloat16

    def flat(gradients):
        return torch.cat([gradients[name].flatten() for name in sorted(gradients)])

    def gradients(dtype, batches):
        reference, twins = twin(model, under(tensors, "weights"), UPDATE, dtype)
        reference.accumulate(batches, TOKENS)
        return flat(gradients_of(twins))

    # diffusers rounds the timestep in bf16 and Gesso does not, so each is compared with fp32 at its own timestep.
    rounded = [batch | {"time": (batch["time"].bfloat16() * 1000).float() / 1000} for batch in passes]
    theirs = relative_error(gradients(torch.bfloat16, passes), gradients(torch.float32, rounded))
    assert relative_error(flat(under(tensors, "gradients")), gradients(torch.float32, passes)) < 1.2 * theirs


def test_what_is_drawn_for_each_picture(standin, tmp_path):
    """Latents follow the VAE's distribution, noise is standard, and sigma is logit-normal with the sampler's shift."""
    project = Project(tmp_path, standin("flux1-dev")).with_one_picture()
    settings = {"model.max_tokens": 4, "data.0.repeats": 4000, "train.steps": 1, "train.batch_size": 4000}
    dump = project.probe("batches", settings)
    [[batch]], picture = read_updates(dump), under(load_file(dump), "pictures/coffee.png")

    config = json.loads((project.model / "scheduler/scheduler_config.json").read_text())
    tokens = batch["latents"][0, 0].numel() // 4
    mu = calculate_shift(
        tokens, *(config[key] for key in ("base_image_seq_len", "max_image_seq_len", "base_shift", "max_shift"))
    )
    draws = (batch["latents"] - picture["mean"]) / picture["deviation"]
    for values in (draws, batch["noise"], batch["time"].double().logit() - mu):
        assert values.mean().item() == pytest.approx(0, abs=4 / values.numel() ** 0.5)
        assert values.std().item() == pytest.approx(1, abs=4 / values.numel() ** 0.5)
    assert (draws * batch["noise"]).mean().item() == pytest.approx(0, abs=4 / draws.numel() ** 0.5)
    assert batch["guidance"].eq(1).all()

    [[batch]] = read_updates(
        project.probe("batches", settings | {"objective.timesteps": "uniform", "objective.shift": 3})
    )
    unshifted = batch["time"] / (3 - 2 * batch["time"])
    assert (unshifted.sort().values - torch.linspace(0, 1, 4000)).abs().max() < 0.03  # Kolmogorov-Smirnov, p = 0.002
