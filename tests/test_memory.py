"""The memory levers, the forecast, the choice and the guard. On a CPU the pool is strict here, as a GPU is."""

import json
import shutil

import pytest
import torch
from axes import FAMILIES
from parity import PICTURE, PROMPT, UPDATE, assert_same, check_update, difference, our_picture
from PIL import Image
from safetensors.torch import load_file, save_file
from support import DEVICE, TEST_PLUGINS, Project, column, relative_error, release_data

from bench.processes import run
from tools.programs import GESSO, read_metrics, set_flags
from tools.reference.dumps import under
from tools.standin import sizes
from tools.standin.releases import write_standin

NO_LEVER = {"recompute": "none", "stream": "none", "offload_inputs": False, "offload_optimizer": False}
LOSSLESS = [
    {"pass_size": 1},
    {"recompute": 2},
    {"recompute": "all", "offload_inputs": True},
    {"offload_optimizer": True},
    {"stream": 2, "pin": True, "offload_optimizer": "auto"},
    {"stream": "all", "pin": False, "offload_optimizer": "auto", "stream_encoders": True},
    {"pass_size": 1, "recompute": "all", "offload_inputs": True, "stream": "all", "offload_optimizer": True},
]
LARGE = {"data.0.resolution": 192, "train.batch_size": 4, "data.0.repeats": 4, "train.steps": 3, "memory.vae_tile": 64}
# A GPU's pages and workspaces dwarf the miniature model. test_gpu_plan.py holds its forecast, at full size.
ON_CPU = {"train.device": "cpu"}


@pytest.fixture(autouse=True)
def strict_pool(monkeypatch):
    monkeypatch.setenv("GESSO_STRICT_POOL", "1")


def levers(values):
    return {f"memory.{key}": value for key, value in (NO_LEVER | values).items()}


def flat(tensors):
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


@pytest.mark.covering(release=["sdxl-base"])
@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize("release", FAMILIES)
def test_lossless_levers_give_the_plain_loss_and_gradients(standin, tmp_path, release, adapter):
    project, settings = Project(tmp_path, standin(release)), UPDATE | {"adapter.name": adapter}
    plain = {
        name: tensor.clone() for name, tensor in load_file(project.probe("gradients", settings | levers({}))).items()
    }
    for index, values in enumerate(LOSSLESS):
        if "stream_encoders" in values:
            shutil.rmtree(tmp_path / "cache")
        dump = load_file(
            project.probe("gradients", settings | levers(values) | {"compile.name": "eager" if index == 4 else "fused"})
        )
        assert relative_error(dump["loss"], plain["loss"]) < 1e-5, values
        assert relative_error(flat(under(dump, "gradients")), flat(under(plain, "gradients"))) < 1e-5, values


@pytest.mark.parametrize(
    "more",
    [
        {"adapter.name": "dora", "optimizer.name": "schedule_free", "train.ema.decay": 0.9},
        {"adapter.name": "none", "optimizer.name": "adafactor", "train.weights": "bf16", "train.ema.decay": 0.9},
        {"adapter.name": "none", "optimizer.name": "adamw8bit"},
    ],
)
def test_stepping_on_the_host_clips_saves_resumes_and_exports_alike(project, more):
    settings = more | {
        "train.max_grad_norm": 0.01,
        "sample.prompts": ["a red circle"],
        "data.0.holdout": 1,
        "compile.name": "fused",
    }
    plain = project.train(settings | levers({}) | {"output.dir": "plain"})
    project.train(settings | levers(LOSSLESS[-1]) | {"train.steps": 2})
    metrics = project.train(settings | levers({"stream": 2, "offload_optimizer": True}))
    for key in ("loss", "grad_norm"):
        assert column(metrics, key) == pytest.approx(column(plain, key), rel=1e-4)
    assert metrics[-1]["holdout_loss"] == pytest.approx(plain[-1]["holdout_loss"], rel=1e-4)
    assert_same(*(Image.open(tmp / "samples/cat-000004-1.png") for tmp in (project.run, project.folder / "plain")))
    for file in (project.folder / "plain").glob("exports/**/*.safetensors"):
        ours = load_file(project.run / file.relative_to(project.folder / "plain"))
        assert relative_error(flat(ours), flat(load_file(file))) < 1e-4


# The levels that bitsandbytes uses.
NF4 = [
    -1,
    -0.6961928,
    -0.5250731,
    -0.3949175,
    -0.2844414,
    -0.1847734,
    -0.0910500,
    0,
    0.0795803,
    0.1609302,
    0.2461123,
    0.3379152,
    0.4407098,
    0.5626170,
    0.7229568,
    1,
]


def rounded(matrix, quantize):
    if quantize == "nf4":
        blocks, levels = matrix.reshape(-1, 64), torch.tensor(NF4)
        scales = blocks.abs().amax(1, keepdim=True)
        return (levels[((blocks / scales)[..., None] - levels).abs().argmin(-1)] * scales).view_as(matrix)
    scales = matrix.abs().amax(1, keepdim=True) / (127 if quantize == "int8" else 448)
    return (
        (matrix / scales).round() if quantize == "int8" else (matrix / scales).to(torch.float8_e4m3fn).float()
    ) * scales


@pytest.mark.parametrize(
    ("release", "quantize", "stream"),
    [
        ("sdxl-base", "nf4", 3),
        ("sd3.5-medium", "fp8", "none"),
        ("flux1-dev", "int8", "all"),
        ("flux2-klein-base-4b", "nf4", "none"),
    ],
)
def test_quantised_weights_train_as_their_widened_values_do_in_diffusers(standin, tmp_path, release, quantize, stream):
    project = Project(tmp_path, standin(release, "SINGLE_FILE"))
    dump = project.probe("gradients", UPDATE | {"memory.quantize": quantize, "memory.stream": stream})
    widened = {name: tensor.clone() for name, tensor in under(load_file(dump), "widened").items()}
    [file] = project.own_model().glob("[ut][nr]*/*.safetensors")
    original = {name: tensor.clone() for name, tensor in load_file(file).items()}
    assert len(widened) > 20
    assert relative_error(flat(widened), flat({name: rounded(original[name], quantize) for name in widened})) < 1e-3
    save_file(original | widened, file)
    check_update(project.model, dump)


def test_quantised_weights_are_cached_repaired_and_kept_on_resume(project):
    settings = {"memory.quantize": "nf4", "train.steps": 2}
    assert "Quantising" in project.gesso("train", settings=settings).stderr
    assert "Quantising" not in project.gesso("train", "--new", settings=settings).stderr
    [file] = project.folder.glob("cache/**/*-nf4.safetensors")
    file.write_bytes(file.read_bytes()[:-9] + bytes(9))
    assert "damaged" in project.gesso("train", "--new", settings=settings).stderr
    assert column(read_metrics(project.folder / "run-3"), "loss") == column(read_metrics(project.run), "loss")
    assert project.plan({"memory.quantize": "auto"})["levers"]["quantize"] == "nf4"
    assert project.plan({"memory.quantize": "auto", "output.dir": "fresh"})["levers"]["quantize"] == "none"


@pytest.mark.covering
@pytest.mark.parametrize(
    "more",
    [{}, {"compile.name": "eager"}, {"adapter.name": "none"}, {"memory.quantize": "nf4", "train.accumulation": 2}],
)
@pytest.mark.parametrize("values", [{}, *LOSSLESS[2:]])
def test_the_forecast_is_close_to_the_measured_peak(project, more, values):
    settings = LARGE | ON_CPU | {"compile.name": "fused"} | more | levers(values)
    project.with_one_picture()
    assert project.plan(settings)["peak_bytes"] == pytest.approx(
        max(column(project.train(settings), "peak_bytes")), rel=0.1
    )


def test_a_tighter_budget_takes_more_levers_and_is_never_exceeded(project):
    settings = LARGE | ON_CPU | {"adapter.name": "none", "compile.name": "fused"}
    plain, chosen = project.with_one_picture().train(settings | {"output.dir": "plain"}), []
    for share in (0.8, 0.5, 0.3, 0.17):
        budget = int(share * plain[-1]["peak_bytes"])
        result = project.gesso(
            "train", settings=settings | {"memory.budget": f"{budget}B", "output.dir": f"run-{share}"}
        )
        metrics = read_metrics(project.folder / f"run-{share}")
        assert "ran out of memory" not in result.stderr
        assert max(column(metrics, "peak_bytes")) <= budget
        assert column(metrics, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)
        chosen.append(json.loads((project.folder / f"run-{share}/plan.json").read_text())["levers"])
    assert not chosen[0]["offload_optimizer"]
    assert chosen[-1]["offload_optimizer"]


def test_a_run_that_cannot_fit_is_told_the_least_it_needs_and_what_would_fit(project):
    settings = LARGE | ON_CPU | {"compile.name": "fused"}
    held = settings | levers({"pass_size": 4})
    needed = project.plan(held)["peak_bytes"]
    project.refuses(
        "at least", 'It fits with memory.recompute = "auto"', settings=held | {"memory.budget": f"{needed // 2}B"}
    )
    project.refuses("1.0 MiB", "No memory setting", settings=settings | {"memory.budget": "1MiB"}, words=["plan"])
    project.refuses("memory.host_budget", settings=settings | {"memory.host_budget": "100KiB"})
    project.refuses(
        "Encoding",
        "memory.vae_tile = 512",
        settings={
            "data.0.resolution": 2048,
            "memory.budget": "1000MiB",
            "train.device": "cuda",
            "train.precision": "fp16",
        },
        words=["plan"],
    )
    assert not project.run.exists()


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"memory.quantize": "int8", "adapter.name": "none"}, ["memory.quantize", "adapter.name"]),
        ({"memory.offload_optimizer": True, "optimizer.name": "prodigy"}, ["memory.offload_optimizer", "prodigy"]),
        (
            {"memory.stream": 1, "memory.offload_optimizer": False, "adapter.name": "none"},
            ["memory.stream", "memory.offload_optimizer"],
        ),
    ],
)
def test_settings_that_clash(project, settings, words):
    project.refuses(*words, settings=settings)


@pytest.mark.parametrize(
    ("during", "after", "words"),
    [("forward", 0, "is repeated"), ("backward", 9, "is repeated"), ("sampling", 3, "drawn again")],
)
def test_running_out_of_memory_ends_in_a_finished_run_with_the_right_losses(project, during, after, words):
    settings = LARGE | {"sample.prompts": ["a red circle"], "sample.every": 2, "sample.steps": 2, "optimizer.lr": 3e-3}
    plain = project.with_one_picture().train(settings | {"compile.name": "eager", "output.dir": "plain"})
    flaky = {"compile.name": "flaky", "compile.fault": "memory", "compile.during": during, "compile.after": after}
    assert words in project.gesso("train", "--plugin", TEST_PLUGINS / "faulty.so", settings=settings | flaky).stderr
    metrics = read_metrics(project.run)
    assert column(metrics, "loss") == pytest.approx(column(plain, "loss"), rel=1e-4)
    assert (metrics[-1]["peak_bytes"] < 0.9 * plain[-1]["peak_bytes"]) == (during != "sampling")
    assert project.names("samples") == [f"cat-00000{step}-1.png" for step in (0, 2, 3)]
    assert not (project.run / "superseded/1/samples").exists()


def test_tiles_stay_close_to_the_whole_picture(project):
    def latents(tile):
        return load_file(project.probe("batches", {"data.0.resolution": 192, "memory.vae_tile": tile}))[
            "pictures/coffee.png/mean"
        ].clone()

    assert 0 < relative_error(latents(128), latents("none")) < 0.3
    whole, tiled = (
        our_picture(project.model, project.folder, settings={"memory.vae_tile": tile}) for tile in ("none", 64)
    )
    assert 0 < difference(whole, tiled).mean() < 8


@pytest.mark.skipif(DEVICE != "cpu", reason="a GPU's workspaces are larger than the miniature model")
def test_sample_streams_a_model_that_is_larger_than_the_budget(project):
    assert_same(
        our_picture(project.model, project.folder, settings={"memory.budget": "7MiB"}),
        our_picture(project.model, project.folder),
    )


@pytest.mark.skipif(DEVICE != "cpu", reason="it reads the resident size of a process that computes on the host")
def test_loading_and_saving_hold_no_second_copy(tmp_path, monkeypatch):
    """Two models of one width, for which the libraries take the same. Gradients would hide a copy made in loading."""
    monkeypatch.delenv("GESSO_STRICT_POOL")
    monkeypatch.delenv("GLIBC_TUNABLES", raising=False)
    shared = PICTURE | {"train.steps": 1, "model.max_tokens": 16, "sample.prompts": [PROMPT]}
    projects = []
    for depth in (2, 6):
        wide = sizes.changed(
            sizes.TINY, flux1=sizes.heads(12, 64) | {"num_layers": depth, "axes_dims_rope": (16, 24, 24)}
        )
        model = write_standin(tmp_path / f"model-{depth}", "flux1-dev", wide)
        projects.append(Project(tmp_path / str(depth), model))

    def unplanned(project, settings):
        update = project.plan(settings)["phases"]["update"]
        resident = run([GESSO, "train", project.config, *set_flags(settings)]).resident_bytes
        shutil.rmtree(project.run)
        return resident - update["device"]["total"] - update["host"]["total"]

    largest = 4 * 768 * 7 * 768
    for more in (
        {"adapter.name": "lora"},
        {"adapter.name": "none", "optimizer.name": "adafactor", "memory.stream": "all"},
    ):
        shallow, deep = (unplanned(project, shared | more) for project in projects)
        assert deep - shallow < 2 * largest


FULL = {"adapter.name": "none", "optimizer.name": "adafactor", "train.weights": "bf16"}


@pytest.mark.parametrize(
    ("release", "budget", "more"),
    [
        ("sdxl-base", 8, {"train.batch_size": 3, "memory.pass_size": 3}),
        ("flux1-dev", 6, {"memory.quantize": "auto"}),
        ("flux2-klein-base-9b", 6, {"memory.quantize": "auto"}),
        ("flux2-dev", 12, {"memory.quantize": "auto"}),
        ("sdxl-base", 10, FULL),
        ("flux2-klein-base-9b", 16, FULL | {"memory.host_budget": "64GiB"}),
    ],
)
def test_real_models_fit_small_cards(tmp_path, release, budget, more):
    settings = {
        "data.0.resolution": 1024,
        "data.0.repeats": 3,
        "train.precision": "bf16",
        "sample.prompts": ["a cat"],
        "memory.host_budget": "32GiB",
    }
    plan = Project(tmp_path, release_data(f"releases/{release}")).plan(
        settings | {"memory.budget": f"{budget}GiB"} | more, "--device", "cuda"
    )
    assert max(phase["device"]["total"] for phase in plan["phases"].values()) <= budget * 2**30
    assert max(phase["host"]["total"] for phase in plan["phases"].values()) <= plan["host_budget_bytes"]
