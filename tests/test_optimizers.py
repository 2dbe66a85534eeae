"""Optimizers and schedules follow their references."""

import json

import pytest
import torch
from axes import OPTIMIZERS
from diffusers.optimization import get_scheduler
from diffusers.training_utils import EMAModel
from lion_pytorch import Lion
from optimizer_references import Muon, ProdigyInFp32, came
from parity import LIMIT, TOKENS, UPDATE, assert_same, difference, twin
from PIL import Image
from prodigyopt import Prodigy
from safetensors.torch import load_file, save_file
from schedulefree import AdamWScheduleFree
from support import Project, column, relative_error
from transformers import Adafactor, get_wsd_schedule

from demo import pictures
from tools.programs import ROOT
from tools.reference.dumps import read_updates, under
from tools.reference.trained import trained_parameters

SHAPES = {"matrix": (37, 29), "vector": (300,), "filter": (5, 3, 3, 3), "text.matrix": (4, 70), "text.one": (1,)}
SHAPES |= {"stacked": (37, 29), "large_filter": (4, 33, 3, 3), "outer": (6, 40)}
STEPS, WARMUP = 100, 10
BY_THE_SCHEDULE = {"scale_parameter": False, "relative_step": False}
ADAPTIVE = {"scale_parameter": True, "relative_step": True}

# Gesso's name, the reference, the rates of the two groups, and the options of both.
CASES = [
    ("adamw", torch.optim.AdamW, (1e-2, 2e-3), {}),
    ("adamw", torch.optim.AdamW, (1e-2, 2e-3), {"betas": [0.5, 0.9], "eps": 0.1, "weight_decay": 0.3}),
    ("lion", Lion, (1e-3, 2e-3), {}),
    ("lion", Lion, (1e-3, 2e-3), {"betas": [0.5, 0.8], "weight_decay": 2}),
    ("sgd", torch.optim.SGD, (1e-2, 2e-3), {}),
    ("sgd", torch.optim.SGD, (1e-2, 2e-3), {"momentum": 0.9, "weight_decay": 0.1}),
    ("sgd", torch.optim.SGD, (1e-2, 2e-3), {"momentum": 0.8, "nesterov": True}),
    ("adafactor", Adafactor, (1e-2, 2e-3), BY_THE_SCHEDULE),
    (
        "adafactor",
        Adafactor,
        (1e-2, 2e-3),
        BY_THE_SCHEDULE | {"beta1": 0.9, "weight_decay": 0.2, "clip_threshold": 0.5, "decay_rate": -0.5},
    ),
    ("adafactor", Adafactor, (None, None), ADAPTIVE),
    ("schedule_free", AdamWScheduleFree, (1e-2, 2e-3), {}),
    (
        "schedule_free",
        AdamWScheduleFree,
        (1e-2, 2e-3),
        {"betas": [0.95, 0.9], "weight_decay": 0.2, "r": 0.5, "weight_lr_power": 1},
    ),
    ("prodigy", Prodigy, (1, 1), {"d0": 1e-3, "d_coef": 0.05}),
    (
        "prodigy",
        Prodigy,
        (1, 1),
        {"d0": 1e-3, "growth_rate": 1.02, "weight_decay": 0.1, "use_bias_correction": True, "safeguard_warmup": True},
    ),
    (
        "prodigy",
        Prodigy,
        (0.5, 0.5),
        {"d0": 1e-3, "growth_rate": 1.05, "weight_decay": 0.1, "decouple": False, "beta3": 0.9},
    ),
    ("came", came, (1e-3, 2e-3), {}),
    (
        "came",
        came,
        (1e-3, 2e-3),
        {"betas": [0.8, 0.9, 0.99], "eps": [0.1, 0.01], "clip_threshold": 0.5, "weight_decay": 2},
    ),
    ("muon", Muon, (1e-2, 2e-3), {"nesterov": False, "ns_steps": 3}),
    (
        "muon",
        Muon,
        (2e-2, 5e-3),
        {"adjust_lr_fn": "original", "momentum": 0.8, "weight_decay": 0.3}
        | {"adam_lr_ratio": 0.1, "adam_betas": [0.5, 0.9], "adam_eps": 0.1, "adam_weight_decay": 2},
    ),
    *(
        ("prodigy_schedule_free", ProdigyInFp32, (1, 0.5), {"d0": 1e-3} | options)
        for options in (
            {"d0": 1e-6},
            {"betas": [0.95, 0.9], "beta3": 0.9, "weight_decay": 0.1, "d_coef": 0.9, "prodigy_steps": 40}
            | {"split_groups": False, "use_bias_correction": True, "use_cautious": True},
            {"eps": "atan2", "factored": False, "d_limiter": False, "d_coef": 0.05, "schedulefree_c": 30}
            | {"weight_decay": 1e-3, "weight_decay_by_lr": False, "split_groups_mean": True, "use_grams": True},
            {"use_speed": True, "use_adopt": True, "use_orthograd": True, "use_stableadamw": False, "eps": 0.01},
        )
    ),
]


def follow(project, values, gradients, settings):
    """What Gesso's optimizer makes of these gradients, of which each value has a stack."""
    tensors = {f"values/{name}": value for name, value in values.items()} | {
        f"gradients/{name}": stack for name, stack in gradients.items()
    }
    save_file(tensors, project.folder / "dump.safetensors")
    return load_file(project.probe("steps", {"train.steps": STEPS, "adapter.text_encoders": True} | settings))


def random_problem():
    """The gradients are noisy, share a direction, and vary in size from one element to the next."""
    torch.manual_seed(0)
    values = {name: 0.1 * torch.randn(shape) for name, shape in SHAPES.items()}
    return values, {
        name: (torch.randn(STEPS, *shape) + torch.randn(shape)) * torch.randn(shape).exp()
        for name, shape in SHAPES.items()
    }


def both_after_a_hundred_steps(project, name, reference, rates, options):
    """For each tensor: its name and first value, and Gesso's and the reference's weights for use and their EMAs."""
    values, gradients = random_problem()
    if options.get("use_orthograd"):
        del values["text.one"]  # nothing is orthogonal to one number
    settings = {"optimizer.name": name, "scheduler.warmup_steps": WARMUP, "train.ema.decay": 0.9}
    settings |= {"optimizer.lr": rates[0], "optimizer.text_encoder_lr": rates[1]} if rates[0] else {}
    ours = follow(project, values, gradients, settings | {f"optimizer.{key}": value for key, value in options.items()})

    theirs = {key: torch.nn.Parameter(value.clone()) for key, value in values.items()}
    names = [[key for key in theirs if key.startswith("text") == text] for text in (False, True)]
    groups = [{"params": [theirs[key] for key in some], "names": some} for some in names]
    optimizer, average = reference(groups, **options), EMAModel(theirs.values(), decay=0.9)
    for step in range(STEPS):
        getattr(optimizer, "train", lambda: None)()
        for group, rate in zip(optimizer.param_groups, rates, strict=True):
            group["lr"] = rate and rate * min(1, step / WARMUP)
        for key, value in theirs.items():
            value.grad = gradients[key][step].clone()
        optimizer.step()
        getattr(optimizer, "eval", lambda: None)()
        average.step(theirs.values())
    for (key, value), shadow in zip(theirs.items(), average.shadow_params, strict=True):
        yield key, values[key], (ours[f"used/{key}"], value), (ours[f"ema/{key}"], shadow)


@pytest.mark.parametrize(("name", "reference", "rates", "options"), CASES)
def test_a_hundred_steps_follow_the_reference(project, name, reference, rates, options):
    for key, first, used, ema in both_after_a_hundred_steps(project, name, reference, rates, options):
        assert relative_error(used[1], first) > 0.01
        assert relative_error(*used) < 1e-5, key
        assert relative_error(*ema) < 1e-5, key


def test_muon_in_bf16_strays_from_the_exact_steps_no_more_than_its_package(project):
    def ends(**options):
        found = both_after_a_hundred_steps(project, "muon", Muon, (2e-2, 5e-3), {"adjust_lr_fn": "original"} | options)
        changes = [(ours - first, theirs - first) for _, first, (ours, theirs), _ in found]
        return [torch.cat([change.flatten() for change in side]) for side in zip(*changes, strict=True)]

    (ours, theirs), (_, exact) = ends(ns_precision="bf16"), ends()
    assert 1e-4 < relative_error(ours, exact) < relative_error(theirs, exact)


@pytest.mark.covering(cause=["gradient"])
@pytest.mark.covering(cause=["decay"], name=OPTIMIZERS[:8])  # the last three round as Adafactor does
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("cause", ["gradient", "decay"])
def test_changes_far_below_a_step_of_bf16_move_the_mean_by_the_right_amount(project, name, cause):
    rate = {
        "prodigy": {"optimizer.d0": 2e-5, "optimizer.growth_rate": 1, "optimizer.d_coef": 1e-6},
        "prodigy_schedule_free": {"optimizer.d0": 2e-5, "optimizer.prodigy_steps": 1},
        "muon": {"optimizer.lr": 1e-4, "optimizer.ns_steps": 1},
    }.get(name, {"optimizer.lr": 2e-5})
    settings = rate | {"optimizer.name": name, "optimizer.weight_decay": float(cause == "decay")}
    value = torch.full((4, 100000), 0.75)  # bf16 has steps of 1 / 256 here
    # Prodigy stands still without a gradient, so there is one that averages to nothing.
    gradient = (
        torch.ones(1, 4, 100000)
        if cause == "gradient"
        else torch.tensor([1.0, -1.0]).repeat(1, 4, 50000) * (name == "prodigy")
    )
    exact, rounded = (
        follow(project, {"w": value.to(dtype)}, {"w": gradient.to(dtype)}, settings)["values/w"]
        for dtype in (torch.float32, torch.bfloat16)
    )
    assert rounded.dtype == torch.bfloat16
    assert (0.75 - exact.double().mean()).item() > 5e-4
    assert (0.75 - rounded.double().mean()).item() == pytest.approx((0.75 - exact.double().mean()).item(), rel=0.02)


@pytest.mark.parametrize(("name", "rate"), [("adamw", 3e-3), ("lion", 5e-4)])
def test_8_bit_state_is_small_and_trains_the_demo_as_well(project, name, rate):
    pictures.write_dataset(project.folder / "neon", pictures.neon, "a {colour} {shape}", pictures.SUBJECTS)
    project.config.write_text((ROOT / "demo/gesso.toml").read_text())
    losses, sizes = [], []
    for optimizer in (name, name + "8bit"):
        settings = {
            "model.path": project.model,
            "train.steps": 150,
            "optimizer.name": optimizer,
            "optimizer.lr": rate,
            "output.dir": optimizer,
        }
        losses.append(column(project.train(settings | {"sample.prompts": []}), "loss"))
        saved = load_file(project.folder / optimizer / "checkpoints/step-000150/optimizer.safetensors")
        sizes.append(sum(tensor.nbytes for tensor in saved.values()))
        assert sizes[-1] == project.plan(settings)["phases"]["update"]["device"]["optimizer"]
    assert sum(losses[0][-30:]) < 0.7 * sum(losses[0][:30])
    assert sum(losses[1][-30:]) == pytest.approx(sum(losses[0][-30:]), rel=0.02)
    assert sizes[1] <= 0.27 * sizes[0]


@pytest.mark.covering
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "more", [{"train.ema.decay": 0.9, "adapter.dropout": 0.2}, {"adapter.name": "none", "train.weights": "bf16"}]
)
def test_stops_resumes_and_samples_change_no_bit(project, name, more):
    settings = (
        more
        | {"optimizer.name": name, "train.steps": 7, "scheduler.warmup_steps": 1}
        | ({"optimizer.momentum": 0.5} if name == "sgd" else {})
    )
    unbroken = project.train(settings | {"output.dir": "unbroken"})
    for steps in (2, 3, 7):
        resumed = project.train(
            settings | {"train.steps": steps, "sample.prompts": ["a cat"], "sample.every": 2, "sample.steps": 1}
        )
    assert column(resumed, "loss") == column(unbroken, "loss")
    for file in ("weights", "optimizer"):
        path = f"checkpoints/step-000007/{file}.safetensors"
        assert (project.run / path).read_bytes() == (project.folder / "unbroken" / path).read_bytes()


@pytest.mark.parametrize(
    "optimizer",
    [
        {"optimizer.name": "schedule_free", "optimizer.lr": 0.02},
        {"optimizer.name": "prodigy_schedule_free", "optimizer.d0": 0.005},
    ],
)
def test_samples_and_exports_use_the_averaged_weights_and_the_ema_is_exported_beside_them(project, optimizer):
    settings = optimizer | {"train.ema.decay": 0.9, "train.ema.place": "host"}
    project.train(settings | {"sample.prompts": ["a red circle"], "train.steps": 20})
    checkpoint = project.run / "checkpoints/step-000020"
    weights, state = load_file(checkpoint / "weights.safetensors"), load_file(checkpoint / "optimizer.safetensors")
    name, key = (
        "transformer.single_transformer_blocks.0.proj_out.lora_up",
        "lora_unet_single_blocks_0_linear2.lora_up.weight",
    )
    plain, ema = (load_file(project.run / f"exports/cat-000020{kind}.safetensors")[key] for kind in ("", "-ema"))
    assert (
        relative_error(0.9 * plain + 0.1 * state[f"{name}/fast"], weights[name])
        < 1e-6
        < relative_error(plain, weights[name])
    )
    assert ema.equal(state[f"{name}/gesso.ema"])

    def drawn(export):
        project.gesso(
            "sample",
            "--config",
            project.config,
            "--prompt",
            "a red circle",
            "--out",
            "out.png",
            "--adapter",
            f"run/exports/{export}",
        )
        return Image.open(project.folder / "out.png").copy()

    assert_same(drawn("cat-000020.safetensors"), Image.open(project.run / "samples/cat-000020-1.png"))
    assert difference(drawn("cat-000020-ema.diffusers.safetensors"), drawn("cat-000020.safetensors")).any()


@pytest.mark.parametrize(
    ("name", "options", "reference"),
    [
        ("constant", {}, lambda optimizer: get_scheduler("constant_with_warmup", optimizer, None, 3, 23)),
        ("linear", {}, lambda optimizer: get_scheduler("linear", optimizer, None, 3, 23)),
        ("cosine", {}, lambda optimizer: get_scheduler("cosine", optimizer, None, 3, 23)),
        (
            "cosine_with_restarts",
            {"cycles": 4},
            lambda optimizer: get_scheduler("cosine_with_restarts", optimizer, None, 3, 23, num_cycles=4),
        ),
        (
            "polynomial",
            {"power": 2.5, "final_lr": 1e-7},
            lambda optimizer: get_scheduler("polynomial", optimizer, None, 3, 23, power=2.5),
        ),
        *(
            (
                "warmup_stable_decay",
                {"decay_share": 0.3, "decay": shape},
                lambda optimizer, shape=shape: get_wsd_schedule(optimizer, 3, 7, 23, decay_type=shape),
            )
            for shape in ("cosine", "linear", "1-sqrt")
        ),
    ],
)
def test_schedules_have_the_references_values(project, name, options, reference):
    settings = {f"scheduler.{key}": value for key, value in (options | {"name": name, "warmup_steps": 3}).items()} | {
        "train.steps": 23
    }
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1e-4)
    schedule = reference(optimizer)
    for rate in [*column(project.train(settings), "lr"), project.plan(settings)["lr"]["final"]]:
        assert rate == pytest.approx(schedule.get_last_lr()[0], rel=1e-12, abs=1e-20)
        optimizer.step()
        schedule.step()


def test_an_implausible_rate_gets_a_warning_and_each_optimizer_has_its_own_default(project):
    assert (
        "prodigy usually runs from"
        in project.gesso("plan", settings={"optimizer.name": "prodigy", "optimizer.lr": 1e-4}).stderr
    )
    for name in OPTIMIZERS:
        result = project.gesso("plan", "--json", settings={"optimizer.name": name})
        assert (json.loads(result.stdout)["lr"]["peak"] == 1, result.stderr) == (name.startswith("prodigy"), "")


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"optimizer.name": "lion", "optimizer.eps": 1e-8}, ["optimizer.eps", "betas, weight_decay"]),
        ({"optimizer.name": "sgd", "optimizer.momentum": 1}, ["from 0 to 0.999999"]),
        (
            {"optimizer.name": "adafactor", "optimizer.relative_step": True, "optimizer.lr": 1e-4},
            ["optimizer.lr", "its own rate"],
        ),
        (
            {"optimizer.name": "adafactor", "optimizer.warmup_init": True},
            ["optimizer.warmup_init", "optimizer.relative_step"],
        ),
        (
            {"optimizer.name": "adafactor", "optimizer.relative_step": True, "adapter.lr_ratio": 4},
            ["adapter.lr_ratio", "its own rate"],
        ),
        ({"optimizer.name": "came", "optimizer.betas": [0.9, 0.99]}, ["optimizer.betas", "3 numbers"]),
        (
            {"optimizer.name": "prodigy_schedule_free", "memory.offload_optimizer": True},
            ["memory.offload_optimizer", "prodigy_schedule_free"],
        ),
        ({"scheduler.name": "cosine", "scheduler.cycles": 2}, ["scheduler.cycles", "warmup_steps"]),
        ({"scheduler.name": "warmup_stable_decay", "scheduler.decay": "step"}, ['"cosine", "linear", "1-sqrt"']),
        ({"train.weights": "bf16"}, ["train.weights", "adapter.name"]),
        ({"train.ema.dacay": 0.9}, ["train.ema.decay"]),
        ({"train.ema": 0.9}, ["[train.ema]"]),
    ],
)
def test_a_wrong_option_is_refused_with_the_choices(project, settings, words):
    project.refuses(*words, settings=settings)


def test_a_whole_run_follows_pytorch(standin, tmp_path):
    """Accumulation, clipping, AdamW and the schedule together, through `gesso train` to the exported file."""
    model, steps, rate, max_norm = standin("flux1-dev"), 8, 2e-3, 0.02
    project = Project(tmp_path, model)
    settings = UPDATE | {"train.steps": steps, "train.global_batch": 4, "train.max_grad_norm": max_norm}
    settings |= {"optimizer.lr": rate, "optimizer.weight_decay": 0.5, "optimizer.betas": [0.8, 0.9]}
    settings |= {"scheduler.name": "cosine", "scheduler.warmup_steps": 2}
    metrics = project.train(settings)
    dump = project.probe("gradients", settings)

    reference, _ = twin(model, under(load_file(dump), "initial"), settings)
    trained = trained_parameters(reference)
    optimizer = torch.optim.AdamW(trained, lr=rate, weight_decay=0.5, betas=(0.8, 0.9))
    schedule = get_scheduler("cosine", optimizer, None, 2, steps)
    for line, passes in zip(metrics, read_updates(dump), strict=True):
        assert line["lr"] == pytest.approx(schedule.get_last_lr()[0], rel=1e-12)
        assert line["loss"] == pytest.approx(reference.accumulate(passes, TOKENS).item(), rel=LIMIT)
        assert line["grad_norm"] == pytest.approx(torch.nn.utils.clip_grad_norm_(trained, max_norm).item(), rel=LIMIT)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    assert max(column(metrics, "grad_norm")) > max_norm

    exported = load_file(project.run / "exports/cat-000008.diffusers.safetensors")
    ours, theirs = [], []
    for path, layer in reference.denoiser.named_modules():
        if hasattr(layer, "lora_A"):
            up, down = (exported.pop(f"transformer.{path}.lora_{side}.weight") for side in "BA")
            ours.append((up @ down).flatten())
            theirs.append(layer.get_delta_weight("default").flatten())
    assert not exported
    assert relative_error(torch.cat(ours), torch.cat(theirs)) < LIMIT
