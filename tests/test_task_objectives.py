"""DPO, ORPO, latent consistency distillation and sliders, as their scripts' formulas over diffusers and PEFT."""

import math
from contextlib import contextmanager

import diffusers
import pytest
import torch
from parity import IN_ORDER, TOKENS, UPDATE, assert_same, difference, our_picture, their_picture, twin
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file
from support import Project
from tasks import add_copies, add_partners, check_losses, check_run, usual_losses
from torch.nn.functional import logsigmoid

from tools.reference.dumps import read_updates, under
from tools.reference.families import load_reference

PAIRS = {"data.0.rejected": "worse"}
SLIDER = {
    "objective.name": "slider",
    "objective.positive": "a red cat in the sun",
    "objective.negative": "a blue cat",
    "objective.target": "a cat",
}


@contextmanager
def at_strength(reference, strength):
    parts = (reference.denoiser, *reference.encoders().values())
    layers = [layer for part in parts for layer in part.modules() if isinstance(layer, LoraLayer)]
    for layer in layers:
        layer.set_scale("default", strength)
    yield
    for layer in layers:
        layer.set_scale("default", 1)


def mean_square(error):
    return error.square().mean((1, 2, 3))


def probed(standin, tmp_path, release, settings):
    project = Project(tmp_path, standin(release))
    if "data.0.rejected" in settings:
        add_partners(project, "worse")
    dump = project.probe("gradients", UPDATE | settings)
    return dump, *twin(standin(release), under(load_file(dump), "weights"), UPDATE)


def pair_losses(reference, batch):
    both = (batch, batch | {"latents": batch["batch.rejected"]})
    return list(map(usual_losses(reference, IN_ORDER), both))


@pytest.mark.covering
@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize("release", ["sdxl-base", "z-image"])
def test_dpo(standin, tmp_path, release, recompute):
    settings = PAIRS | {"objective.name": "dpo", "objective.beta": 30, "memory.recompute": recompute}
    dump, reference, twins = probed(standin, tmp_path, release, settings)

    def losses(batch):
        with torch.no_grad(), at_strength(reference, 0):
            base_winner, base_loser = pair_losses(reference, batch)
        winner, loser = pair_losses(reference, batch)
        return -logsigmoid(30 / 2 * ((base_winner - base_loser) - (winner - loser)))

    check_losses(dump, twins, losses)


def test_orpo(standin, tmp_path):
    dump, reference, twins = probed(standin, tmp_path, "flux1-dev", PAIRS | {"objective.name": "orpo"})

    def losses(batch):
        winner, loser = pair_losses(reference, batch)
        return winner - 0.1 * logsigmoid(loser - winner)

    check_losses(dump, twins, losses)


def test_a_rejected_image_is_encoded_with_its_partners_crop_and_flip(standin, tmp_path):
    project = Project(tmp_path, standin("flux2-klein-base-4b"))  # whose latents are not drawn
    add_copies(project, "worse")
    moving = {"data.0.crop": "random", "data.0.flip": True, "objective.name": "orpo", "train.steps": 12}
    for [batch] in read_updates(project.probe("batches", PAIRS | moving)):
        assert batch["batch.rejected"].equal(batch["latents"])


@pytest.mark.parametrize("name", ["dpo", "orpo"])
def test_the_margin_grows(project, name):
    add_partners(project, "worse")
    settings = {"train.steps": 20, "train.batch_size": 6, "optimizer.lr": 1e-3, "objective.timestep_range": [0.5, 0.5]}
    metrics = project.train(PAIRS | settings | {"objective.name": name, "objective.beta": 10})
    margins = [line["objective"]["margin"] for line in metrics]
    assert min(margins[-5:]) > max(margins[:5])
    assert metrics[-1]["objective"]["accuracy"] > 0.8
    assert name != "dpo" or metrics[0]["loss"] == pytest.approx(math.log(2), rel=1e-5)


@pytest.mark.parametrize(
    ("release", "more"),
    [
        ("sdxl-base", {}),
        ("sdxl-v-prediction", {"adapter.text_encoders": True, "objective.timestep_range": [0, 0.9]}),
        ("sd1.5", {"objective.loss": "huber", "objective.timestep_range": [0, 0.05]}),
    ],
)
def test_consistency_distillation(standin, tmp_path, release, more):
    settings = UPDATE | {"objective.name": "lcm"} | more
    dump = Project(tmp_path, standin(release)).probe("gradients", settings)
    reference, twins = twin(standin(release), under(load_file(dump), "weights"), settings)
    config = reference.pipeline.scheduler.config
    solver = diffusers.DDIMScheduler.from_config(config, clip_sample=False, set_alpha_to_one=False)
    solver.set_timesteps(50)
    boundary = diffusers.LCMScheduler.from_config(config).get_scalings_for_boundary_condition_discrete

    def solved(prediction, time, noisy):
        steps = [solver.step(*one) for one in zip(prediction, time.long(), noisy, strict=True)]
        return [torch.stack([step[key] for step in steps]) for key in ("pred_original_sample", "prev_sample")]

    def consistent(noisy, batch, text):
        skip, out = boundary(batch["time"].view(-1, 1, 1, 1))
        return skip * noisy + out * solved(reference.denoise(noisy, batch, *text), batch["time"], noisy)[0]

    def losses(batch):
        captions = [IN_ORDER[picture] for picture in batch["pictures"]]
        noisy, scale = reference.noised(batch)[0], batch["batch.cfg"]
        assert (batch["time"] % 20 == 19).all()
        assert ((scale >= 4) & (scale <= 16)).all()
        with torch.no_grad():
            with at_strength(reference, 0):
                text, empty = (reference.text(own, TOKENS) for own in (captions, [""] * len(captions)))
                empty = empty if release == "sd1.5" else map(torch.zeros_like, text)
                towards, away = (reference.denoise(noisy, batch, *own) for own in (text, empty))
            stepped = solved(towards + (scale - 1) * (towards - away), batch["time"], noisy)[1]
            earlier = batch | {"time": (batch["time"] - 20).clamp(min=0)}
            target = consistent(stepped, earlier, reference.text(captions, TOKENS))
        error = consistent(noisy, batch, reference.text(captions, TOKENS)) - target
        if "objective.loss" in more:
            return ((error.square() + 0.001**2).sqrt() - 0.001).mean((1, 2, 3))
        return mean_square(error)

    check_losses(dump, twins, losses)


def test_a_distilled_locon_gives_diffusers_picture_with_the_lcm_sampler(standin, tmp_path):
    model = standin("sdxl-base")
    project = Project(tmp_path, model)
    project.train({"objective.name": "lcm", "adapter.name": "locon", "optimizer.lr": 0.01})
    export = project.run / "exports/cat-000004.diffusers.safetensors"
    reference = load_reference(model)
    reference.pipeline.load_lora_weights(export)
    reference.pipeline.scheduler = diffusers.LCMScheduler.from_config(reference.pipeline.scheduler.config)
    assert_same(our_picture(model, tmp_path, "--adapter", export, "--sampler", "lcm"), their_picture(reference))


@pytest.mark.parametrize(
    ("release", "more"),
    [
        ("flux1-dev", {"memory.recompute": "all"}),
        ("qwen-image", {"objective.anchor": "a boat on a very wide river", "objective.anchor_weight": 0.7}),
    ],
)
def test_slider(standin, tmp_path, release, more):
    dump, reference, twins = probed(standin, tmp_path, release, SLIDER | more)

    def like(values, other):
        mean, deviation = (
            lambda of, moment=moment: moment(of, (1, 2, 3), keepdim=True) for moment in (torch.mean, torch.std)
        )
        return (values - mean(values)) / (deviation(values) + 1e-8) * deviation(other) + mean(other)

    def losses(batch):
        def predict(prompt, strength):
            text = reference.text([(SLIDER | more)[f"objective.{prompt}"]] * len(batch["time"]), TOKENS)
            with at_strength(reference, strength), torch.set_grad_enabled(strength != 0):
                return reference.denoise(reference.noised(batch)[0], batch, *text)

        neutral, direction = predict("target", 0), predict("positive", 0) - predict("negative", 0)
        total = 0
        for sign in (1, -1):
            total += 2 * mean_square(predict("target", sign) - like(neutral + sign * 3 * direction, neutral))
            if "objective.anchor" in more:
                total += 0.7 * mean_square(predict("anchor", sign) - predict("anchor", 0))
        return total / 3 / 2

    check_losses(dump, twins, losses)


@pytest.mark.parametrize(("name", "strength"), [("dpo", 1), ("orpo", 1), ("slider", -1)])
def test_load_lora_weights_on_the_export_gives_our_picture(standin, tmp_path, name, strength):
    project = Project(tmp_path, standin("flux1-dev")).with_one_picture()
    add_partners(project, "worse")
    project.train({"objective.name": name, "optimizer.lr": 0.03} | (SLIDER if name == "slider" else PAIRS))
    export, reference = project.run / "exports/cat-000004.diffusers.safetensors", load_reference(project.model)
    ours = our_picture(project.model, tmp_path, "--adapter", f"{export}:{strength}")
    assert difference(ours, their_picture(reference)).mean() > 1
    reference.pipeline.load_lora_weights(export)
    assert_same(ours, their_picture(reference, **{reference.scale_argument: {"scale": strength}}))


@pytest.mark.parametrize("name", ["dpo", "orpo", "lcm", "slider"])
def test_each_resumes_and_takes_what_was_forecast(standin, tmp_path, name):
    project = Project(tmp_path, standin("sdxl-base")) if name == "lcm" else Project(tmp_path)
    add_partners(project, "worse")
    check_run(
        project,
        {"objective.name": name} | {"slider": SLIDER, "lcm": {}}.get(name, PAIRS),
        512 if name == "lcm" else 128,
    )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"objective.name": "dpo"}, ['"dpo"', "data.0.rejected is not set"]),
        (PAIRS, ["data.0.rejected is set", '"denoising"']),
        (PAIRS | {"objective.name": "dpo", "adapter.name": "none"}, ['"dpo"', '"none"']),
        ({"objective.name": "dpo", "data.0.rejected": "photos"}, ["the dataset's own path"]),
        ({"objective.name": "lcm"}, ['"lcm"', "FLUX.1", "no lcm sampler"]),
        ({"objective.name": "slider"}, ["objective.positive"]),
        (SLIDER | {"embeddings.0.token": "cat", "embeddings.0.init": "red"}, ['"slider"', "[[embeddings]]"]),
    ],
)
def test_what_an_objective_cannot_do_is_refused_by_the_plan(project, settings, words):
    if "adapter.name" in settings:
        add_partners(project, "worse")
    project.refuses(*words, settings=settings, words=("plan",))
