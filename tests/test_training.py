"""The clock, the run folder, and stopping and resuming."""

import json
import os
import pty
import shutil
import signal
import subprocess
import time
import tomllib
from collections import Counter
from contextlib import suppress

import pytest
from PIL import Image
from safetensors.numpy import load_file, save_file
from support import call, column, results

from tools.photographs import CAPTIONS
from tools.programs import GESSO, read_metrics

LONG = {
    "train.steps": 60,
    "train.batch_size": 2,
    "train.accumulation": 2,
    "scheduler.name": "cosine",
    "scheduler.warmup_steps": 5,
    "optimizer.lr": 1e-3,
}


def test_the_run_folder(project):
    settings = {"train.steps": 7, "output.save_every": 2, "output.keep": 2, "output.export_every": "1 epoch"}
    result = project.gesso(
        "train", settings=settings | {"sample.prompts": ["a cat", {"prompt": "a dog", "size": "32x48"}]}
    )
    assert project.names("checkpoints") == ["step-000006", "step-000007"]
    assert project.names("exports") == [
        f"cat-00000{step}{form}.safetensors" for step in (6, 7) for form in (".diffusers", "")
    ]
    assert project.names("samples") == [f"cat-00000{step}-{prompt}.png" for step in (0, 6, 7) for prompt in (1, 2)]
    assert result.stdout.splitlines()[0] == str(project.run / "exports/cat-000007.safetensors")
    assert "Training 7/7" in (project.run / "train.log").read_text()
    assert "\r" not in result.stderr

    metrics = read_metrics(project.run)
    assert list(metrics[0]) == ["step", "epoch", "loss", "lr", "grad_norm", "seconds", "peak_bytes", "samples"]
    assert column(metrics, "step") == [1, 2, 3, 4, 5, 6, 7]
    assert column(metrics, "epoch") == [1, 1, 1, 1, 1, 1, 2]
    plan = json.loads((project.run / "plan.json").read_text())
    assert (plan["compile"], plan["updates"]) == ("fused", 7)
    assert "flux" in plan["versions"]["plugins"]
    config = tomllib.loads((project.run / "config.toml").read_text())
    assert (config["compile"]["name"], config["optimizer"]["weight_decay"]) == ("auto", 0.01)


def test_a_terminal_gets_a_bar(project):
    reader, writer = pty.openpty()
    command = [GESSO, "train", "--set", "train.steps=60"]
    with subprocess.Popen(command, cwd=project.folder, stderr=writer, env=os.environ | {"TERM": "xterm"}) as process:
        os.close(writer)
        shown = b""
        with suppress(OSError):  # raised once the program has closed its end
            while chunk := os.read(reader, 65536):
                shown += chunk
    assert process.returncode == 0
    bar = next(line for line in shown.decode().split("\r") if "█" in line and "loss" in line)
    assert "MiB" in bar
    assert "left" in bar


def test_an_epoch_sees_every_picture_and_the_rate_ends_with_it(project):
    settings = {"train.epochs": 2, "train.batch_size": 2, "train.accumulation": 2, "scheduler.name": "linear"}
    assert project.plan(settings)["lr"]["final"] == 0
    metrics = project.train(settings)
    assert [len(line["samples"]) for line in metrics] == [4, 2, 4, 2]
    assert column(metrics, "lr") == pytest.approx([1e-4, 0.75e-4, 0.5e-4, 0.25e-4])
    assert Counter(path for line in metrics for path in line["samples"]) == {
        str(project.photos / name): 2 for name in CAPTIONS
    }


def test_warmup_as_a_share_and_a_final_rate(project):
    metrics = project.train({"scheduler.name": "linear", "scheduler.warmup_share": 0.5, "scheduler.final_lr": 2e-5})
    assert column(metrics, "lr") == pytest.approx([0, 5e-5, 1e-4, 6e-5])


def test_how_an_update_is_cut_changes_only_rounding(project):
    runs = [
        project.train({"train.global_batch": 4, "train.batch_size": size, "output.dir": f"run-{size}"})
        for size in (1, 3, 4)
    ]
    for other in runs[1:]:
        assert column(other, "samples") == column(runs[0], "samples")
        assert column(other, "loss") == pytest.approx(column(runs[0], "loss"), rel=1e-5)
        assert column(other, "grad_norm") == pytest.approx(column(runs[0], "grad_norm"), rel=1e-4)


def test_sampling_does_not_change_training(project):
    plain = project.train({"output.dir": "plain"})
    assert results(project.train({"sample.prompts": ["a cat"], "sample.every": 1})) == results(plain)


@pytest.mark.parametrize(
    "more",
    [
        {},
        {"memory.recompute": "all", "compile.name": "eager"},
        {"adapter.name": "none"},
        {"train.precision": "bf16", "data.0.resolution": 32},  # most CPUs are slow in bf16
    ],
)
def test_a_stopped_and_resumed_run_is_the_unbroken_one_bit_for_bit(project, more):
    settings = LONG | more | {"output.save_every": 7}
    unbroken = project.train(settings | {"output.dir": "unbroken"})
    for step, stop in ((3, signal.SIGINT), (17, signal.SIGKILL), (31, signal.SIGTERM), (40, signal.SIGHUP)):
        with project.start(settings) as process:
            project.wait_for_step(process, step)
            process.send_signal(stop)
        assert process.returncode == (-stop if stop == signal.SIGKILL else 128 + stop)
        if stop != signal.SIGKILL:
            assert project.names("checkpoints")[-1] == f"step-{len(read_metrics(project.run)):06}"
    assert results(project.train(settings)) == results(unbroken)
    weights = "checkpoints/step-000060/weights.safetensors"
    assert (project.run / weights).read_bytes() == (project.folder / "unbroken" / weights).read_bytes()


def test_a_stop_does_not_wait_for_the_held_out_loss(project):
    for index in range(100):
        project.add_picture(f"{index}.png", Image.new("RGB", (64, 64), (index, 0, 0)))
    with project.start({"data.0.holdout": 100, "train.holdout_every": 2, "train.steps": 1000}) as process:
        project.wait_for_step(process, 3)
        time.sleep(0.2)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 143
    metrics = read_metrics(project.run)
    assert "holdout_loss" in metrics[1]
    assert "holdout_loss" not in metrics[-1]
    assert project.names("checkpoints") == [f"step-{len(metrics):06}"]


def test_signals_in_the_middle_of_matrix_products_change_nothing(project):
    settings = {"adapter.name": "none", "data.0.repeats": 8, "train.batch_size": 8, "train.accumulation": 6}
    with project.start(settings | {"train.steps": 1000}) as process:
        project.wait_for_step(process, 1)
        while process.poll() is None:
            process.send_signal(signal.SIGTERM)
            time.sleep(0.0002)
    assert process.returncode == 143, (project.folder / "printed").read_text()
    stopped = read_metrics(project.run)
    assert results(stopped) == results(project.train(settings | {"train.steps": len(stopped), "output.dir": "calm"}))


def test_a_finished_run_has_nothing_to_do_until_it_is_made_longer(project):
    unbroken = project.train({"train.steps": 6, "output.dir": "unbroken"})
    project.train()
    assert "Nothing to do" in project.gesso("train").stdout
    export = project.run / "exports/cat-000004.safetensors"
    contents = export.read_bytes()
    export.unlink()
    assert len(project.train()) == 4
    assert export.read_bytes() == contents

    result = project.gesso("train", settings={"train.steps": 6, "train.batch_size": 3})
    assert "train.steps was 4 and is now 6" in result.stderr
    assert "keeps its 1 image a step" in result.stderr
    assert results(read_metrics(project.run)) == results(unbroken)


def test_a_changed_schedule_is_shown_and_a_falling_rate_never_climbs_unasked(project):
    settings = {"train.epochs": 2, "scheduler.name": "cosine", "output.save_every": 6}
    unbroken = column(project.train(settings), "lr")
    resume = ("train", "--from", "run/checkpoints/step-000006")
    assert (
        "rate changes from 5e-05 to 0.0001" in project.gesso(*resume, settings=settings | {"optimizer.lr": 2e-4}).stderr
    )
    assert column(read_metrics(project.run), "lr")[6:] == pytest.approx([2 * rate for rate in unbroken[6:]])

    shutil.copytree(project.photos, project.folder / "more").rename(project.photos / "more")
    project.refuses("would climb", "train.steps=12", "train.steps=24", settings=settings, words=resume)
    shutil.rmtree(project.photos / "more")
    for name in ("coffee.png", "rocket.jpg"):
        (project.photos / name).unlink()
    assert "had 12 steps, and now has 8" in project.gesso(*resume, settings=settings).stderr
    rates = column(read_metrics(project.run), "lr")
    assert (len(rates), rates) == (8, sorted(rates, reverse=True))


def test_a_changed_base_model_is_noticed(project):
    file = project.own_model() / "transformer/diffusion_pytorch_model.safetensors"
    project.train()
    save_file({name: tensor * 1.01 for name, tensor in load_file(file).items()}, file)
    assert "model's files have changed" in project.gesso("train", settings={"train.steps": 5}).stderr


def test_a_moved_run_continues_from_its_own_config(project):
    unbroken = project.train({"train.steps": 6, "output.dir": "unbroken"})
    project.train({"sample.prompts": ['a "quoted" \\ café']})
    moved = shutil.move(project.run, project.folder / "moved")
    assert "Nothing to do" in call(GESSO, "train", moved / "config.toml").stdout
    assert call(GESSO, "train", moved / "config.toml", "--set", "train.steps=6").stderr.count("Changed since") == 1
    assert results(read_metrics(moved)) == results(unbroken)
    assert not project.run.exists()


def test_going_back_supersedes_what_came_later(project):
    settings = {"output.save_every": 2, "train.steps": 6}
    first = project.train(settings)
    later = (project.run / "exports/cat-000006.safetensors").read_bytes()
    again = project.train(settings | {"optimizer.lr": 1e-2}, "--from", "run/checkpoints/step-000002")
    assert column(again, "step") == [1, 2, 3, 4, 5, 6]
    assert again[:2] == first[:2]
    assert again[3]["loss"] != first[3]["loss"]
    assert (project.run / "superseded/1/exports/cat-000006.safetensors").read_bytes() == later
    assert read_metrics(project.run / "superseded/1") == first[2:]
    assert project.names("superseded/1/checkpoints") == ["step-000004", "step-000006"]


def test_new_starts_again_in_a_numbered_folder_and_from_branches_off(project):
    first = project.train({"output.save_every": 2})
    project.gesso("train", "--new")
    assert results(read_metrics(project.folder / "run-2")) == results(first)
    project.gesso("train", "--new", "--from", "run/checkpoints/step-000002")
    assert results(read_metrics(project.folder / "run-3")) == results(first[2:])
    assert read_metrics(project.run) == first


def test_with_no_checkpoint_left_training_starts_afresh(project):
    first = project.train()
    shutil.rmtree(project.run / "checkpoints")
    assert results(project.train()) == results(first)
    assert (project.run / "superseded/1/exports/cat-000004.safetensors").exists()


def test_a_damaged_checkpoint_gives_way_to_an_older_one(project):
    first = project.train({"output.save_every": 2})
    newest = project.run / "checkpoints/step-000004/optimizer.safetensors"
    newest.write_bytes(newest.read_bytes()[:-1] + b"\x7f")
    assert "step 2 instead" in project.gesso("train").stderr
    assert results(read_metrics(project.run)) == results(first)

    for weights in project.run.glob("checkpoints/*/weights.safetensors"):
        weights.write_bytes(b"")
    project.refuses("damaged", "--new")


def test_a_checkpoint_of_a_newer_format_is_refused(project):
    project.train({"output.save_every": 2})
    state = project.run / "checkpoints/step-000004/state.json"
    state.write_text(json.dumps(json.loads(state.read_text()) | {"version": 2}))
    project.refuses("version 2", "Upgrade")


@pytest.mark.parametrize("change", [{"adapter.rank": 8}, {"adapter.alpha": 4}, {"adapter.name": "none"}])
def test_a_change_that_the_saved_tensors_cannot_follow_is_refused(project, change):
    project.train()
    project.refuses(*change, "--new", settings=change | {"train.steps": 6})


def test_only_gessos_own_files_are_deleted(project):
    settings = {"output.save_every": 1, "output.keep": 1, "output.keep_exports": 1}
    project.train(settings | {"train.steps": 2})
    mine = [project.run / "exports/cat-000001.safetensors", project.run / "checkpoints/step-000002/notes.txt"]
    for file in (*mine, project.run / "exports/cat-000004.safetensors"):
        file.write_text("mine")
    project.train(settings)
    assert [file.read_text() for file in mine] == ["mine", "mine"]
    assert [file.read_text() for file in project.run.glob("superseded/*/exports/*")] == ["mine"]
    assert project.names("checkpoints/step-000002") == ["notes.txt"]
    assert project.names("exports") == [
        "cat-000001.safetensors",
        "cat-000004.diffusers.safetensors",
        "cat-000004.safetensors",
    ]


def test_two_runs_cannot_share_a_folder(project):
    with project.start({"train.steps": 10**6}) as process:
        try:
            project.wait_for_step(process, 1)
            project.refuses("Another run")
        finally:
            process.kill()


@pytest.mark.parametrize("name", ["config.toml", "status.json"])
def test_a_folder_with_someone_elses_files_is_refused(project, name):
    project.run.mkdir()
    (project.run / name).write_text("mine")
    project.refuses(name, "output.dir")
    assert (project.run / name).read_text() == "mine"


def test_a_loss_that_is_not_finite_fails_the_run_and_exports_nothing(project):
    file = project.own_model() / "transformer/diffusion_pytorch_model.safetensors"
    weights = {name: tensor.copy() for name, tensor in load_file(file).items()}
    weights["proj_out.bias"][0] = float("nan")
    save_file(weights, file)
    assert "3 in a row" in project.gesso("train", status=1).stderr
    assert not (project.run / "exports").exists()


def test_a_failure_saves_the_steps_so_far_and_a_resume_makes_the_missed_export(project):
    settings = {"output.export_every": 3}
    project.run.mkdir()
    (project.run / "exports").write_text("in the way")
    assert "step 3 is safe" in project.gesso("train", settings=settings, status=1).stderr
    (project.run / "exports").unlink()
    assert column(project.train(settings), "step") == [1, 2, 3, 4]
    assert "cat-000003.safetensors" in project.names("exports")


def test_from_another_runs_last_checkpoint_replaces_this_runs_export(project):
    project.train()
    project.train({"output.dir": "other", "train.seed": 1})
    project.gesso("train", "--from", "other/checkpoints/step-000004", settings={"train.seed": 1})
    export = "exports/cat-000004.safetensors"
    assert (project.run / export).read_bytes() == (project.folder / "other" / export).read_bytes()
    assert (project.run / "superseded/1" / export).read_bytes() != (project.run / export).read_bytes()
