"""DDP and FSDP give the result of one process. The ranks are real processes, and on a CPU the pool is strict."""

import json
import shutil

import pytest
from axes import FAMILIES, OPTIMIZERS
from parity import assert_same
from PIL import Image
from ranks import RUN, assert_same_change, assert_same_metrics, exported, on
from support import MINIATURE, TEST_PLUGINS, Project, column, release_data

from tools.programs import read_metrics

EVERY = RUN | {"output.export_every": 1, "output.keep_exports": "all"}
FULL = {"adapter.name": "none"}


@pytest.fixture(autouse=True)
def strict_pool(monkeypatch):
    monkeypatch.setenv("GESSO_STRICT_POOL", "1")


def train_in(project, name, settings):
    project.train(settings | {"output.dir": name})
    return project.folder / name


@pytest.mark.covering(release=["sdxl-base"])
@pytest.mark.parametrize("adapter", ["lora", "none"])
@pytest.mark.parametrize("release", FAMILIES)
def test_any_number_of_ranks_gives_the_same_run(standin, tmp_path, release, adapter):
    project, settings = Project(tmp_path, standin(release)), EVERY | {"adapter.name": adapter, "model.max_tokens": 16}
    alone = train_in(project, "alone", settings | on(1, "fsdp"))
    assert [len(pictures) for pictures in column(read_metrics(alone), "samples")] == [5, 1, 5]
    for count in (2, 3):
        for strategy in ("ddp", "fsdp"):
            run = train_in(project, f"{strategy}-{count}", settings | on(count, strategy))
            assert json.loads((run / "plan.json").read_text())["strategy"] == strategy
            assert_same_metrics(run, alone)
            assert_same_change(run, alone)


@pytest.mark.parametrize(
    ("count", "strategy", "more"),
    [
        (2, "fsdp", FULL | {"memory.recompute": "all", "memory.offload_inputs": True, "distributed.reshard": False}),
        (2, "fsdp", FULL | {"memory.stream": 3, "memory.offload_optimizer": True, "train.ema.decay": 0.9}),
        (2, "fsdp", FULL | {"compile.name": "eager", "distributed.exclude": ["FluxTransformerBlock"]}),
        (
            2,
            "fsdp",
            {"compile.name": "autotune", "adapter.name": "dora", "distributed.wrap": ["FluxSingleTransformerBlock"]},
        ),
        (
            3,
            "fsdp",
            {"memory.quantize": "nf4", "memory.stream": 2, "adapter.text_encoders": True, "adapter.dropout": 0.2},
        ),
        (4, "fsdp", FULL | {"distributed.shard_ranks": 2, "train.ema.decay": 0.9}),
        (2, "ddp", FULL | {"memory.stream": "all", "memory.offload_optimizer": True, "memory.recompute": 2}),
    ],
)
def test_ranks_combine_with_the_other_settings(project, count, strategy, more):
    settings = (
        EVERY
        | more
        | {
            "data.0.holdout": 1,
            "train.global_batch": 4,
            "sample.steps": 2,
            "sample.every": 3,
            "sample.prompts": ["a red circle", {"prompt": "a square", "size": "48x32", "steps": 3}, "blue"],
        }
    )
    run = train_in(project, "many", settings | on(count, strategy))
    alone = train_in(project, "alone", settings)
    assert_same_metrics(run, alone)
    assert_same_change(run, alone)
    assert column(read_metrics(run), "holdout_loss") == pytest.approx(
        column(read_metrics(alone), "holdout_loss"), rel=1e-4
    )
    for index in (1, 2, 3):
        assert_same(*(Image.open(folder / f"samples/cat-000003-{index}.png") for folder in (run, alone)))


@pytest.mark.covering(model=["miniature"], optimizer=set(OPTIMIZERS) - {"came"})  # which has Adafactor's sums
@pytest.mark.covering(model=["sdxl-base"], optimizer=["adafactor"])  # which factors a convolution's filters
@pytest.mark.parametrize("model", ["miniature", "sdxl-base"])
@pytest.mark.parametrize("optimizer", [name for name in OPTIMIZERS if name != "prodigy_schedule_free"])
def test_every_optimizer_is_right_on_shards_and_its_state_moves_between_them(standin, tmp_path, optimizer, model):
    """An update is one picture, to whose gradients the other ranks add zeros, so those have the same bits."""
    project = Project(tmp_path, MINIATURE if model == "miniature" else standin(model))
    settings = FULL | {
        "optimizer.name": optimizer,
        "train.global_batch": 1,
        "train.max_grad_norm": 0,
        "output.export_every": 1,
        "output.keep_exports": "all",
    }
    settings |= {
        "adafactor": {"optimizer.beta1": 0.5},
        "prodigy": {"optimizer.d0": 1e-3},
        "sgd": {"optimizer.momentum": 0.9},
    }.get(optimizer, {})
    alone = train_in(project, "alone", settings)
    project.train(settings | on(3, "fsdp") | {"train.steps": 2})
    project.train(settings | on(2, "fsdp"))
    assert_same_metrics(project.run, alone)
    assert_same_change(project.run, alone, last=4)


def test_bf16_weights_round_alike_on_shards(project):
    settings = FULL | {"train.weights": "bf16", "train.global_batch": 1, "train.max_grad_norm": 0}
    assert exported(train_in(project, "many", settings | on(3, "fsdp")), 4).equal(
        exported(train_in(project, "alone", settings), 4)
    )


def test_the_schedule_counts_updates_and_knows_nothing_of_ranks(project):
    (project.photos / "coffee.png").unlink()
    (project.photos / "coffee.txt").unlink()
    settings = on(2) | {"train.epochs": 1, "train.accumulation": 2, "scheduler.name": "linear", "optimizer.lr": 1e-3}
    plan = project.plan(settings)
    assert (plan["samples"], plan["updates"], plan["lr"]["final"]) == (5, 2, 0)
    metrics = project.train(settings)
    assert column(metrics, "lr") == pytest.approx([1e-3, 5e-4])
    assert [len(pictures) for pictures in column(metrics, "samples")] == [4, 1]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_a_run_saved_in_mid_epoch_continues_on_other_ranks(project, strategy):
    settings = FULL | {
        "optimizer.name": "sgd",
        "optimizer.momentum": 0.9,
        "train.steps": 5,
        "output.save_every": 2,
        "output.keep_exports": "all",
    }
    whole = train_in(project, "whole", settings | on(2, strategy))
    assert len(list(whole.glob("checkpoints/step-000002/*.safetensors"))) == 4
    for name, ranks in {"one": on(1), "ddp": on(3, "ddp"), "fsdp": on(3, "fsdp"), "same": on(2, strategy)}.items():
        run = shutil.copytree(whole, project.folder / name)
        for step in (4, 5):
            shutil.rmtree(run / f"checkpoints/step-{step:06}")
        train_in(project, name, settings | ranks)
        assert_same_metrics(run, whole)
        assert_same_change(run, whole, first=2, last=5)


def test_a_checkpoint_with_a_damaged_shard_is_passed_over(project):
    settings = FULL | on(2, "fsdp") | {"output.save_every": 2}
    losses = column(project.train(settings), "loss")
    (project.run / "checkpoints/step-000004/optimizer-1.safetensors").write_bytes(b"cut")
    assert "optimizer-1.safetensors does not match" in project.gesso("train", settings=settings).stderr
    assert column(read_metrics(project.run), "loss") == losses
    assert project.gesso("train", settings=settings).stdout.count("Nothing to do") == 1


def test_ranks_share_the_encoding(project):
    result = project.gesso("cache", settings=on(2))
    assert "(18 new files)" in result.stdout
    assert "Encoding images 6/6" not in result.stderr
    assert "(0 new files)" in project.gesso("cache").stdout


@pytest.mark.covering(strategy=["fsdp"])
@pytest.mark.covering(more=[FULL])
@pytest.mark.parametrize(
    "more", [FULL, FULL | {"memory.recompute": "all", "train.accumulation": 2}, {"memory.quantize": "int8"}]
)
@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
def test_the_forecast_counts_shards_and_buffers(project, strategy, more):
    settings = on(2, strategy) | more | {"data.0.repeats": 4}
    project.with_one_picture()
    assert project.plan(settings)["peak_bytes"] == pytest.approx(
        max(column(project.train(settings), "peak_bytes")), rel=0.1
    )


def test_auto_is_ddp_when_that_fits_and_else_fsdp(project):
    settings = FULL | {"distributed.nproc": 4}
    roomy = project.plan(settings)
    tight = settings | {"memory.budget": f"{roomy['peak_bytes'] * 3 // 4}B"}
    assert (roomy["strategy"], project.plan(tight)["strategy"]) == ("ddp", "fsdp")
    held = {"distributed.strategy": "ddp", "optimizer.name": "prodigy"}
    project.refuses('It fits with distributed.strategy = "fsdp"', settings=tight | held, words=["plan"])


def test_sd35_large_fits_eight_gpus_and_its_sharded_part_falls_with_their_number(tmp_path):
    project = Project(tmp_path, release_data("releases/sd3.5-large"))
    settings = FULL | {
        "data.0.resolution": 1024,
        "data.0.repeats": 400,
        "train.batch_size": 24,
        "train.precision": "bf16",
        "memory.budget": "80GiB",
    }
    plans = [
        project.plan(settings | {"memory.pass_size": 24}, "--device", "cuda", "--nproc", count) for count in (8, 16)
    ]
    assert (plans[0]["strategy"], plans[0]["global_batch"], plans[0]["wrap_classes"]) == (
        "fsdp",
        192,
        ["JointTransformerBlock"],
    )
    assert plans[0]["peak_bytes"] < 80 * 2**30
    for plan in plans:
        assert plan["phases"]["update"]["device"]["optimizer"] == pytest.approx(
            8 * plan["trained_parameters"] / plan["ranks"], rel=0.01
        )


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        (
            {"distributed.wrap": ["JointTransformerBlock"]},
            ["distributed.wrap", "FluxSingleTransformerBlock, FluxTransformerBlock"],
        ),
        ({"distributed.exclude": ["PatchEmbed"]}, ["distributed.exclude", "FluxTransformerBlock"]),
        ({"distributed.wrap": ["FluxTransformerBlock"], "distributed.exclude": ["FluxTransformerBlock"]}, ["both"]),
        ({"distributed.nproc": 3, "distributed.shard_ranks": 2}, ["distributed.shard_ranks", "3 ranks"]),
        (FULL | {"optimizer.name": "drifting"}, ["drifting", "distributed.strategy"]),
        (FULL | {"optimizer.name": "prodigy_schedule_free"}, ["prodigy_schedule_free", "distributed.strategy"]),
        ({"compile.name": "flaky", "compile.fault": "capture"}, ["compile.name", "distributed.strategy"]),
        ({"train.device": "cuda:1"}, ["train.device", "CUDA_VISIBLE_DEVICES"]),
        ({"train.device": "cuda", "distributed.nproc": 64}, ["64 ranks", "--nproc"]),
    ],
)
def test_what_cannot_work_is_refused_once(project, settings, words):
    project.refuses(*words, settings=on(2, "fsdp") | settings, words=["train", "--plugin", TEST_PLUGINS / "faulty.so"])
    assert not project.run.exists()
