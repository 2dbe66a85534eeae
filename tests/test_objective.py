"""The loss, the noise, the timesteps, masks, regularisation, held-out pictures and fp16."""

import shutil
from collections import Counter

import numpy as np
import pytest
import torch
from diffusers import DDPMScheduler
from diffusers.pipelines.flux.pipeline_flux import calculate_shift
from diffusers.training_utils import compute_snr
from parity import UPDATE, check_update
from PIL import Image
from safetensors.torch import load_file, save_file
from scipy import special, stats
from support import Project, column, relative_error

from tools.reference.dumps import read_updates, under
from tools.reference.families import load_reference

MANY = {"model.max_tokens": 4, "data.0.repeats": 2000, "train.steps": 1, "train.batch_size": 2000}


def per_picture(values):
    return values.view(-1, 1, 1, 1)


def process_of(model):
    return DDPMScheduler.from_pretrained(model / "scheduler")


class PseudoHuber(torch.autograd.Function):
    """SciPy's, with a slope by central differences."""

    @staticmethod
    def forward(context, error, c):
        error, c = error.double(), c.double()
        context.slope = (special.pseudo_huber(c, error + 1e-6) - special.pseudo_huber(c, error - 1e-6)) / 2e-6
        return special.pseudo_huber(c, error).float()

    @staticmethod
    def backward(context, gradient):
        return (gradient * context.slope).float(), None


@pytest.mark.parametrize(
    ("loss", "schedule"), [("l1", "constant"), ("huber", "constant"), ("huber", "snr"), ("smooth_l1", "exponential")]
)
def test_losses(standin, tmp_path, loss, schedule):
    model = standin("sdxl-base" if schedule == "snr" else "flux1-dev")

    def losses(value, target, batch):
        if loss == "l1":
            return torch.nn.functional.l1_loss(value, target, reduction="none")
        c = 0.3 ** batch["time"] if schedule == "exponential" else torch.tensor([0.3])
        if schedule == "snr":
            c = 0.3 + 0.7 / (1 + compute_snr(process_of(model), batch["time"].long()) ** -0.5) ** 2
        return 2 * PseudoHuber.apply(value - target, per_picture(c)) / (1 if loss == "huber" else per_picture(c))

    settings = UPDATE | {"objective.loss": loss, "objective.huber_c": 0.3, "objective.huber_schedule": schedule}
    check_update(model, Project(tmp_path, model).probe("gradients", settings), losses=losses)


@pytest.mark.parametrize("release", ["sdxl-base", "sdxl-v-prediction"])
def test_min_snr_is_diffusers(standin, tmp_path, release):
    def losses(value, target, batch):
        snr = compute_snr(process_of(standin(release)), batch["time"].long())
        return (value - target).square() * per_picture(
            snr.clamp(max=0.2) / (snr if release == "sdxl-base" else snr + 1)
        )

    check_update(
        standin(release),
        Project(tmp_path, standin(release)).probe("gradients", UPDATE | {"objective.min_snr": 0.2}),
        losses=losses,
    )


def test_a_t2i_adapter_has_its_scripts_cubic_timesteps_and_its_readmes_rate(standin, tmp_path):
    project = Project(tmp_path, standin("sdxl-base")).with_one_picture()
    settings = {"adapter.name": "t2i_adapter", "data.0.inputs": "photos"}
    [[batch]] = read_updates(project.probe("batches", MANY | {"objective.timesteps": "cubic"}))
    script = ((1 - torch.rand(100_000, generator=torch.manual_seed(0)) ** 3) * 1000).long().clamp(max=999)
    assert stats.ks_2samp(batch["time"], script).pvalue > 1e-3
    plan = project.plan(settings)
    assert (plan["timesteps"], plan["lr"]["peak"]) == ("cubic", pytest.approx(1e-5))
    assert project.plan(settings | {"optimizer.name": "prodigy"})["lr"]["peak"] == 1


def test_timesteps_in_a_range_and_shifted_by_resolution(standin, tmp_path):
    project = Project(tmp_path, standin("sdxl-base")).with_one_picture()
    [[batch]] = read_updates(project.probe("batches", MANY | {"objective.timestep_range": [0.2, 0.25]}))
    counts = batch["time"].long().bincount()
    assert (len(counts), counts[:200].sum()) == (250, 0)
    assert stats.chisquare(counts[200:]).pvalue > 1e-3

    settings = {
        "model.path": standin("sd3-medium"),
        "objective.shift": "resolution",
        "objective.logit_mean": -1,
        "objective.logit_std": 0.5,
    }
    [[batch]] = read_updates(project.probe("batches", MANY | settings))
    mu = calculate_shift(batch["latents"][0, 0].numel() // 4)
    assert stats.kstest(batch["time"].double().logit(), stats.norm(mu - 1, 0.5).cdf).pvalue > 1e-3


def test_offset_and_pyramid_noise(project):
    def noise(settings):
        return read_updates(project.with_one_picture().probe("batches", MANY | settings))[0][0]["noise"]

    offsets = noise({"objective.noise_offset": 0.3}) - noise({})
    assert offsets.std((2, 3)).max() < 1e-6
    assert stats.kstest(offsets[:, :, 0, 0].flatten(), stats.norm(0, 0.3).cdf).pvalue > 1e-3

    def pyramid(shape):
        total = torch.randn(shape) + torch.randn(shape)
        for level in (1, 2):
            coarseness = (2 + 2 * torch.rand(()).item()) ** level
            sides = [max(1, int(side / coarseness)) for side in shape[2:]]
            total += 0.8**level * torch.nn.functional.interpolate(
                torch.randn(*shape[:2], *sides), shape[2:], mode="bilinear"
            )
        return total / total.std()

    torch.manual_seed(0)
    ours = noise({"objective.pyramid_levels": 3, "objective.pyramid_discount": 0.8})
    theirs = torch.cat([pyramid(one.shape) for one in ours.split(1)])
    for side in (1, 2, 4, 12):
        assert torch.avg_pool1d(ours.flatten(0, 1), side).std().item() == pytest.approx(
            torch.avg_pool1d(theirs.flatten(0, 1), side).std().item(), rel=0.02
        )


def paint_masks(project, source):
    """Each picture becomes its bucket's size, and gets a mask whose left half is grey and whose right half is white."""
    (project.folder / "masks").mkdir()
    for file in [file for file in project.photos.iterdir() if file.suffix != ".txt"]:
        picture = Image.open(file).convert("RGB").resize((96, 96) if file.stem == "astronaut" else (112, 80))
        mask = Image.new("L", picture.size, 255)
        mask.paste(51, (0, 0, picture.width // 2, picture.height))
        if source == "masks":
            mask.save(project.folder / "masks" / f"{file.stem}.png")
        else:
            picture.putalpha(mask)
        picture.save(file, format="PNG")


@pytest.mark.parametrize("source", ["masks", "alpha_mask"])
def test_masks_and_weights(standin, tmp_path, source):
    def losses(value, target, _):
        weights = torch.ones_like(value)
        weights[..., : value.shape[3] // 2] = 0.25 + 0.75 * 0.2
        return 3 * weights * (value - target).square()

    project = Project(tmp_path, standin("flux1-dev"))
    paint_masks(project, source)
    settings = UPDATE | {
        f"data.0.{source}": "masks" if source == "masks" else True,
        "objective.unmasked_weight": 0.25,
        "data.0.weight": 3,
    }
    dump = project.probe("gradients", settings)
    check_update(project.model, dump, losses=losses)
    colours = np.asarray(Image.open(project.photos / "coffee.png").convert("RGB"))
    assert (
        np.abs((load_file(dump)["pictures/coffee.png/pixels"][0].permute(1, 2, 0).numpy() + 1) * 127.5 - colours).max()
        < 0.01
    )


def test_missing_or_misshapen_masks_are_listed_and_an_edited_one_is_noticed(project):
    paint_masks(project, "masks")
    settings = {"data.0.masks": "masks", "train.epochs": 1}
    assert 0 not in column(project.train(settings), "loss")
    Image.new("L", (56, 40)).save(project.folder / "masks/coffee.png")
    assert column(project.train(settings | {"output.dir": "again"}), "loss").count(0) == 1
    (project.folder / "masks/rocket.png").unlink()
    Image.new("L", (64, 64)).save(project.folder / "masks/chelsea.png")
    project.refuses("2 problems", "rocket.jpg: it has no mask", "chelsea.png: it is 64x64", settings=settings)
    project.refuses("data.0.alpha_mask", "data.0.masks", settings=settings | {"data.0.alpha_mask": True})


def test_regularisation_pictures_take_turns_and_have_the_prior_weight(project):
    shutil.copytree(project.photos, project.folder / "class")
    project.with_one_picture()
    settings = {
        "data.0.repeats": 4,
        "data.1.path": "class",
        "data.1.regularize": True,
        "train.epochs": 3,
        "optimizer.name": "sgd",
        "optimizer.lr": 1e-12,
    }
    metrics = project.train(settings)
    assert len(metrics) == 3 * project.plan(settings)["samples"] == 24
    seen = Counter(line["samples"][0] for line in metrics)
    assert sorted(seen.values()) == [2] * 6 + [12]
    for line, full in zip(
        project.train(settings | {"objective.prior_weight": 0.25, "output.dir": "light"}), metrics, strict=True
    ):
        assert line["loss"] == pytest.approx(full["loss"] * (0.25 if "/class/" in line["samples"][0] else 1), rel=1e-5)
    project.refuses("regularize", settings={"data.0.regularize": True})


def test_the_held_out_loss_depends_on_the_weights_alone_and_changes_nothing(project):
    settings = {"data.0.holdout": 2, "train.epochs": 2, "train.holdout_every": 3, "optimizer.lr": 3e-3}
    metrics = project.train(settings)
    assert (
        len({line["samples"][0] for line in metrics})
        == 4
        == project.plan(settings | {"data.0.holdout": 0.25})["samples"]
    )
    measured = {line["step"]: line["holdout_loss"] for line in metrics if "holdout_loss" in line}
    assert list(measured) == [3, 6, 8]
    rarely = project.train(settings | {"train.holdout_every": 100, "output.dir": "rarely"})
    assert (column(rarely, "loss"), rarely[-1]["holdout_loss"]) == (column(metrics, "loss"), measured[8])

    still = settings | {"optimizer.name": "sgd", "optimizer.lr": 1e-20, "objective.noise_offset": 0.5}
    untrained = {
        line["holdout_loss"]
        for seed in (1, 2)
        for line in project.train(still | {"train.seed": seed, "output.dir": f"seed-{seed}"})
        if "holdout_loss" in line
    }
    assert len(untrained) == 1
    assert measured[8] < untrained.pop()
    project.refuses("none to train on", settings={"data.0.holdout": 6})


def test_dropout_is_the_same_when_recomputed_or_cut_otherwise_and_keeps_the_mean(project):
    settings = {"adapter.dropout": 0.5, "train.global_batch": 6, "train.steps": 1}

    def gradients(more):
        return torch.cat(
            [
                tensor.flatten()
                for tensor in under(load_file(project.probe("gradients", settings | more)), "gradients").values()
            ]
        )

    plain = gradients({})
    assert relative_error(gradients({"memory.recompute": "all", "train.batch_size": 3}), plain) < 1e-4
    assert relative_error(gradients({"adapter.dropout": 0}), plain) > 0.01
    # With fresh up matrices the loss is unchanged, and their gradients are linear in the masks.
    first = settings | {"data.0.repeats": 40, "train.global_batch": 240, "train.batch_size": 40}
    norms = [
        project.train(first | {"adapter.dropout": share, "output.dir": f"run-{share}"})[0]["grad_norm"]
        for share in (0, 0.5)
    ]
    assert norms[1] == pytest.approx(norms[0], rel=0.05)


def test_fp16_scales_the_loss_repeats_an_update_that_overflows_and_resumes(project):
    settings = {"train.precision": "fp16", "data.0.weight": 1000, "train.steps": 6}
    exact, half = (
        project.train(settings | {"train.precision": "fp32", "output.dir": "fp32"}),
        project.train(settings | {"output.dir": "fp16"}),
    )
    assert 1 < half[0]["loss_scale"] < 65536
    for key in ("loss", "grad_norm"):
        assert column(half, key) == pytest.approx(column(exact, key), rel=0.02)
    project.train(settings | {"train.steps": 2})
    assert [(line["loss"], line["loss_scale"]) for line in project.train(settings)] == [
        (line["loss"], line["loss_scale"]) for line in half
    ]

    faint = {"data.0.weight": 1e-5, "train.steps": 1}  # without scaling, these gradients would round to zero
    [half] = project.train(settings | faint | {"output.dir": "faint"})
    assert half["grad_norm"] == pytest.approx(exact[0]["grad_norm"] * 1e-8, rel=0.02)


def test_fp16_keeps_the_vae_in_fp32(standin, tmp_path):
    project = Project(tmp_path, standin("sdxl-base"))
    file = project.own_model() / "vae/diffusion_pytorch_model.safetensors"
    save_file({name: tensor * (1e6 if "conv_in" in name else 1) for name, tensor in load_file(file).items()}, file)
    assert load_reference(project.model, torch.float16).posterior(torch.ones(1, 3, 64, 64).half())[0].isnan().any()
    project.train({"train.precision": "fp16", "sample.prompts": ["a cat"], "sample.steps": 2})
    assert project.names("samples") == ["cat-000000-1.png", "cat-000004-1.png"]


def test_one_update_that_is_not_finite_is_skipped_and_weights_that_never_moved_are_a_failure(project):
    shutil.copytree(project.photos, project.folder / "others")
    project.with_one_picture()
    metrics = project.train({"data.0.weight": 1e38, "data.1.path": "others", "train.epochs": 1})
    assert [line.get("skipped", False) for line in metrics] == ["/photos/" in line["samples"][0] for line in metrics]
    assert (
        "No step changed"
        in project.gesso("train", settings={"optimizer.lr": 0, "output.dir": "still"}, status=1).stderr
    )
    assert not (project.folder / "still/exports").exists()
