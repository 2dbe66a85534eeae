"""The settings that come from sd-scripts and SimpleTuner, each against its source's arithmetic."""

import pytest
import torch
from safetensors.torch import load_file
from scipy import stats
from support import read_tensors, relative_error, results

from tools.reference.dumps import read_updates

# The up matrices start at zero, so after this step they are minus their gradients.
ONE_PLAIN_STEP = {"optimizer.name": "sgd", "optimizer.lr": 1, "train.max_grad_norm": 0, "train.steps": 1}


def after_a_step(project, name, settings):
    project.train(ONE_PLAIN_STEP | {"output.dir": name} | settings)
    return read_tensors(project.folder / name / "checkpoints/step-000001/weights.safetensors")


def ups(weights):
    return {name: tensor for name, tensor in weights.items() if name.endswith("lora_up") and tensor.any()}


def test_rank_dropout_scales_up_the_ranks_that_stay_and_module_dropout_does_not(project):
    plain = ups(after_a_step(project.with_one_picture(), "plain", {}))
    dropped = after_a_step(project, "dropped", {"adapter.rank_dropout": 0.25, "adapter.module_dropout": 0.4})
    stay = {name: dropped[name].any(0) for name in plain if dropped[name].any()}
    for name, ranks in stay.items():
        assert relative_error(dropped[name], plain[name] * ranks / 0.75) < 1e-4
    assert len({tuple(ranks.tolist()) for ranks in stay.values()}) > len(stay) / 2
    assert len(stay) < len(plain)
    assert stats.binomtest(len(stay), len(plain), 0.6).pvalue > 1e-3
    ranks = torch.cat(list(stay.values()))
    assert stats.binomtest(int(ranks.sum()), len(ranks), 0.75).pvalue > 1e-3


def test_max_norm_scales_both_matrices_of_the_layers_that_are_over_it(project):
    free = after_a_step(project, "free", {"adapter.alpha": 4})
    pairs = {up: up.replace("lora_up", "lora_down") for up in ups(free)}
    norms = {up: (free[up] @ free[down] * 4 / 16).norm() for up, down in pairs.items()}
    most = torch.stack(list(norms.values())).median().item()
    limited = after_a_step(project, "limited", {"adapter.alpha": 4, "adapter.max_norm": most})
    for up, down in pairs.items():
        ratio = norms[up].clamp(max=most) / norms[up]
        for name in (up, down):
            assert relative_error(limited[name], free[name] * ratio.sqrt()) < 1e-5


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_clipping_by_value_is_torchs(project, precision):
    free = ups(after_a_step(project, "free", {"train.precision": precision}))
    most = torch.cat([tensor.flatten() for tensor in free.values()]).abs().quantile(0.9).item()
    clipped = after_a_step(project, "clipped", {"train.precision": precision, "train.max_grad_value": most})
    for name, step in free.items():
        parameter = torch.nn.Parameter(torch.zeros_like(step))
        parameter.grad = -step
        torch.nn.utils.clip_grad_value_(parameter, most)
        assert relative_error(clipped[name], -parameter.grad) < 1e-6


def test_clipping_by_value_takes_the_place_of_the_default_norm(project):
    project.train({"train.max_grad_value": 2, "train.steps": 1})
    assert "max_grad_norm = 0.0" in (project.run / "config.toml").read_text()


@pytest.mark.parametrize("scale", [0.5, -2])
def test_adaptive_noise_scale_follows_each_channels_mean_and_stops_at_zero(project, scale):
    def batch(settings):
        return read_updates(project.probe("batches", {"train.steps": 1} | settings))[0][0]

    plain, unit = batch({}), batch({"objective.noise_offset": 1})
    adaptive = batch({"objective.noise_offset": 0.3, "objective.adaptive_noise_scale": scale})
    offsets = (0.3 + scale * plain["latents"].mean((2, 3), keepdim=True).abs()).clamp(min=0)
    assert (offsets == 0).any() == (scale < 0)
    assert relative_error(adaptive["noise"], plain["noise"] + offsets * (unit["noise"] - plain["noise"])) < 1e-6


def test_they_resume_exactly_under_gradient_checkpointing_and_on_two_ranks(project):
    settings = {
        "adapter.rank_dropout": 0.2,
        "adapter.module_dropout": 0.2,
        "adapter.max_norm": 0.01,
        "train.max_grad_value": 1e-4,
        "train.global_batch": 2,
        "optimizer.name": "sgd",
        "optimizer.lr": 10,
    }
    unbroken = project.train(settings | {"output.dir": "unbroken"})
    project.train(settings | {"train.steps": 2})
    assert results(project.train(settings)) == results(unbroken)
    project.train(settings | {"output.dir": "ranks", "distributed.nproc": 2, "memory.recompute": "all"})
    one, two = (load_file(run / "exports/cat-000004.safetensors") for run in (project.run, project.folder / "ranks"))
    one, two = (torch.cat([file[name].flatten() for name in one if "lora_up" in name]) for file in (one, two))
    assert relative_error(two, one) < 1e-3


def test_saving_by_steps_and_by_epochs_at_once(project):
    settings = {"output.save_every": "4 steps, 1 epoch", "output.keep": 10, "train.steps": 13}
    project.train(settings)
    assert project.names("checkpoints") == [f"step-{step:06}" for step in (4, 6, 8, 12, 13)]
    assert len(project.names("exports")) == 2 * 5
    both, one = (project.plan(settings | more)["disk"]["exports"] for more in ({}, {"output.export_every": 13}))
    assert both == 5 * one
    for text in ("1,000 epochs", "4 steps, 5 steps"):
        project.refuses("output.save_every", "250 steps, 1 epoch", settings={"output.save_every": text})


def test_a_denoiser_at_rate_zero_stays_as_it_is_while_the_encoders_learn(project):
    settings = {"adapter.text_encoders": True, "optimizer.lr": 0, "optimizer.text_encoder_lr": 1e-3}
    printed = project.gesso("train", settings=settings).stderr
    assert "the denoiser stays as it is; text encoders at 0.001" in printed
    assert "usually runs" not in printed
    moved = ups(read_tensors(project.run / "checkpoints/step-000004/weights.safetensors"))
    assert {name.split(".")[0] for name in moved} == {"text_encoder"}
