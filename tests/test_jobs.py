"""A run folder knows its job, and a run keeps its work when files move or change under it."""

import json
import os
import shutil
import signal
from contextlib import contextmanager

import pytest
from PIL import Image, ImageOps
from safetensors.numpy import load_file, save_file
from support import call, column, files_in, results

from tools.programs import GESSO, ROOT, read_metrics

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
ENDLESS = {"train.steps": 100_000, "output.save_every": 3, "output.export_every": 100_000}


def other_pictures(project, folder):
    """Under the same names and captions."""
    folder = shutil.copytree(project.photos, project.folder / folder) if folder != "photos" else project.photos
    for file in [file for file in folder.iterdir() if file.suffix != ".txt"]:
        ImageOps.invert(Image.open(file).convert("RGB")).save(file)
    return folder


def other_model(project):
    file = shutil.copytree(project.model, project.folder / "other") / WEIGHTS
    save_file({name: tensor * 1.01 for name, tensor in load_file(file).items()}, file)
    return file


def test_another_job_never_takes_a_folders_checkpoint_unasked(project):
    project.train({"data.0.trigger": "qlv"})
    start = shutil.copy(project.run / "exports/cat-000004.safetensors", project.folder / "start.safetensors")
    other_pictures(project, "dogs")
    other_model(project)
    before = files_in(project.run / "checkpoints"), files_in(project.run / "exports")
    for settings, words in [
        ({"data.0.path": "dogs", "output.name": "dog"}, "of which 0 are among"),
        ({"data.0.path": "dogs", "train.steps": 2}, "of which 0 are among"),
        ({"data.0.path": "dogs", "train.steps": 9}, "of which 0 are among"),
        ({"model.path": "other", "train.steps": 9}, "its model was"),
        ({"adapter.init_from": start, "train.steps": 9}, "did not start from"),
        ({"data.0.trigger": "zwx", "train.steps": 9}, "its trigger was qlv"),
        ({"output.name": "cat-v2", "optimizer.lr": 1e-3, "train.steps": 9}, "called cat and not cat-v2"),
        ({"optimizer.lr": 1e-3}, "No step is left"),
    ]:
        project.refuses("output.dir", "--new", words, settings={"data.0.trigger": "qlv"} | settings)
    assert "No step is left" in project.gesso("plan", settings={"data.0.trigger": "qlv", "train.seed": 1}).stderr
    other_pictures(project, "photos")
    longer = {"data.0.trigger": "qlv", "train.steps": 5}
    project.refuses("another job", "--from", settings=longer, words=("plan",))
    assert (files_in(project.run / "checkpoints"), files_in(project.run / "exports")) == before
    assert len(project.train(longer, "--from", "run/checkpoints/step-000004")) == 5
    assert len(project.train(longer | {"train.steps": 6})) == 6


def test_the_same_job_goes_on_with_a_few_pictures_more_or_fewer_in_other_places_and_under_another_name(project):
    project.train()
    for shade in range(3):
        project.add_picture(f"more/{shade}.png", Image.new("RGB", (64, 64), (shade, 90, 0)))
    (project.photos / "rocket.jpg").unlink()
    (project.photos / "coffee.txt").write_text("a better caption")
    assert len(project.train({"train.steps": 5})) == 5
    project.photos.rename(project.folder / "renamed")
    project.own_model()
    assert len(project.train({"train.steps": 6, "data.0.path": "renamed", "output.name": "final"})) == 6


def test_a_folder_of_the_first_release_knows_its_job_by_its_datasets_folder(project):
    shutil.copytree(ROOT / "tests/stored/v1", project.folder, dirs_exist_ok=True)
    project.own_model()
    other_pictures(project, "dogs")
    project.refuses("another job", "dogs", settings={"data.0.path": "dogs"})
    project.add_picture("new.png", Image.new("RGB", (64, 64), "red"))
    printed = project.gesso("train").stderr
    assert "Continuing from" in printed
    assert "was not set" not in printed


def test_a_folder_with_the_config_the_model_the_pictures_and_the_run_moves(project, tmp_path_factory):
    project.own_model()
    unbroken = column(project.train({"train.steps": 6, "output.dir": "unbroken"}), "loss")
    project.train()
    moved = tmp_path_factory.mktemp("rented") / "job"
    shutil.move(project.folder, moved)
    call(GESSO, "train", moved / "run/config.toml", "--set", "train.steps=5")
    assert str(project.folder) not in (moved / "run/config.toml").read_text()
    call(GESSO, "train", moved / "gesso.toml", "--set", "train.steps=6")
    assert column(read_metrics(moved / "run"), "loss") == unbroken
    assert not project.folder.exists()


@contextmanager
def paused(process):
    process.send_signal(signal.SIGSTOP)
    os.waitpid(process.pid, os.WUNTRACED)
    yield
    process.send_signal(signal.SIGCONT)


def interrupted(project, settings, event):
    """Returns what was printed."""
    with project.start(ENDLESS | settings) as process:
        try:
            project.wait_for_step(process, 4)
            with paused(process):
                event()
            assert process.wait(timeout=120) == 1
        finally:
            process.kill()
    return (project.folder / "printed").read_text()


def check_goes_on(project, settings, folder):
    """The last update was saved, and the weights are those of a run that was left in peace."""
    last = int(max(folder.glob("checkpoints/step-*")).name.removeprefix("step-"))
    assert last >= 4
    assert not (folder / "metrics.jsonl").exists() or read_metrics(folder)[-1]["step"] == last
    assert json.loads((folder / "status.json").read_text())["state"] == "failed"
    assert f"step {last} is safe" in (project.folder / "printed").read_text()
    call(GESSO, "train", folder / "config.toml", "--set", f"train.steps={last + 1}")
    calm = project.train(ENDLESS | settings | {"train.steps": last + 1, "output.dir": "calm"})
    assert results(read_metrics(folder))[-1] == results(calm)[-1]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_saves_in_its_folder_when_that_is_renamed(project, ranks):
    renamed, settings = project.folder / "renamed", {"distributed.nproc": ranks}
    assert str(renamed / "config.toml") in interrupted(project, settings, lambda: project.run.rename(renamed))
    check_goes_on(project, settings, renamed)


def test_a_run_saves_in_a_new_folder_when_its_own_is_deleted(project):
    assert "was deleted" in interrupted(project, {}, lambda: shutil.rmtree(project.run))
    check_goes_on(project, {}, project.run)


def test_metrics_that_cannot_be_written_do_not_stop_the_run(project):
    with project.start({"train.steps": 40}) as process:
        project.wait_for_step(process, 1)
        with paused(process):
            (project.run / "metrics.jsonl").unlink()
            (project.run / "metrics.jsonl").mkdir()
    assert process.returncode == 0
    assert (project.folder / "printed").read_text().count("goes on without those lines") == 1
    assert (project.run / "exports/cat-000040.safetensors").exists()


def write_over(file):
    """With its size and time as they were."""
    status = file.stat()
    with file.open("r+b") as stream:
        stream.seek(status.st_size // 2 // 8 * 8)
        stream.write(bytes(status.st_size // 4))
    os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut_short(file):
    os.truncate(file, 4096)


@pytest.mark.parametrize(("quantize", "damage"), [("none", write_over), ("none", cut_short), ("int8", cut_short)])
def test_weights_that_change_under_a_run_are_never_learned_from(project, quantize, damage):
    model, found = project.own_model(), {}
    settings = {"memory.stream": "all", "memory.pin": False, "memory.quantize": quantize}

    def event():
        [file] = [model / WEIGHTS] if quantize == "none" else project.folder.glob("cache/**/*-int8.safetensors")
        found[file] = file.read_bytes()
        damage(file)

    printed = interrupted(project, settings, event)
    [(file, contents)] = found.items()
    assert f"error: {file} has changed" in printed
    file.write_bytes(contents)
    check_goes_on(project, settings, project.run)


def test_a_model_that_is_replaced_or_gets_other_permissions_does_not_disturb_a_run(project):
    file, other = project.own_model() / WEIGHTS, other_model(project)
    settings = {"memory.stream": "all", "memory.pin": False, "train.steps": 40}
    calm = project.train(settings | {"output.dir": "calm"})
    with project.start(settings) as process:
        project.wait_for_step(process, 1)
        file.chmod(0o600)
        project.wait_for_step(process, 5)
        other.rename(file)
    assert process.returncode == 0
    assert results(read_metrics(project.run)) == results(calm)


def test_a_whole_model_is_not_exported_with_a_part_that_was_replaced(project):
    file = project.own_model() / "vae/diffusion_pytorch_model.safetensors"
    changed = project.folder / "changed"
    save_file({name: tensor * 1.01 for name, tensor in load_file(file).items()}, changed)
    with project.start({"adapter.name": "none", "train.steps": 30}) as process:
        project.wait_for_step(process, 1)
        changed.rename(file)
    assert process.returncode == 1
    assert f"error: {file} has changed" in (project.folder / "printed").read_text()
    assert project.names("checkpoints") == ["step-000030"]
    assert not any(project.run.glob("exports/*"))
