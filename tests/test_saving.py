"""Saving on a disk that is full, or that stops at the worst moment."""

import itertools
import shutil
import signal

import pytest
from support import disk, files_in, refusal, results

from tools.programs import read_metrics


def test_a_kill_at_each_write_of_a_save_loses_nothing(project):
    settings = {"output.save_every": 1, "output.keep": 1, "train.steps": 2}
    project.train(settings | {"train.steps": 1})
    before = shutil.copytree(project.run, project.folder / "before")
    unbroken = results(project.train(settings)), files_in(project.run / "exports")
    last = files_in(project.run / "checkpoints/step-000002")
    for moment in itertools.count(1):
        shutil.rmtree(project.run)
        shutil.copytree(before, project.run)
        if project.start(settings, disk(project.run, kill=moment)).wait() == 0:
            break
        metrics = project.train(settings)
        assert metrics[0] == read_metrics(before)[0], "it started again"
        assert (results(metrics), files_in(project.run / "exports")) == unbroken, moment
        assert files_in(project.run / "checkpoints/step-000002") == last
        assert not any(project.run.rglob(".gesso-partial-*"))
    assert moment > 12


@pytest.mark.parametrize(("path", "every"), [("checkpoints/", 2), ("checkpoints/", 4), ("exports/", 4), ("metrics", 4)])
def test_a_full_disk_is_waited_out(project, path, every):
    settings = {"output.save_every": every}
    unbroken = project.train(settings | {"output.dir": "unbroken"})
    (flag := project.folder / "full").touch()
    with project.start(settings, disk(path, full=flag)) as process:
        project.wait_for_words(process, "The disk is full")
        flag.unlink()
    assert process.returncode == 0
    assert results(read_metrics(project.run)) == results(unbroken)
    for folder in ("checkpoints", "exports"):
        assert files_in(project.run / folder) == files_in(project.folder / "unbroken" / folder)


def test_a_disk_that_stays_full_fails_the_run_and_older_saves_survive(project):
    settings = {"output.save_every": 2, "output.keep": 1, "output.disk_wait": 1}
    project.train(settings | {"train.steps": 2})
    saved = files_in(project.run / "checkpoints")
    result = project.gesso("train", settings=settings, status=1, env=disk("checkpoints/", full=project.config))
    refusal(result, "No space left", "step 2 is safe")
    assert files_in(project.run / "checkpoints") == saved
    assert len(project.train(settings)) == 4


def test_training_goes_on_while_a_checkpoint_is_written_from_a_copy(project):
    settings = {"output.save_every": 4, "output.export_every": 8, "train.steps": 8}
    project.train(settings | {"output.dir": "waiting", "memory.save_in_background": False})
    assert project.plan(settings)["levers"]["save_in_background"]
    (flag := project.folder / "full").touch()
    with project.start(settings, disk("checkpoints/", full=flag)) as process:
        project.wait_for_step(process, 8)
        flag.unlink()
    assert process.returncode == 0
    for name in ("weights", "optimizer"):
        file = f"checkpoints/step-000004/{name}.safetensors"
        assert (project.run / file).read_bytes() == (project.folder / "waiting" / file).read_bytes()


def test_space_is_checked_before_the_start(project):
    result = project.gesso("train", status=2, env=disk(project.folder, free=100_000))
    refusal(result, "Checkpoints and exports need", "output.dir")
    assert not project.run.exists()
    refusal(project.gesso("cache", status=2, env=disk(project.folder, free=5000)), "The cache needs", "--prune")


def test_a_signal_while_caching_keeps_the_finished_entries(project):
    settings = {"data.0.crop": "random", "cache.variants": 200, "data.0.flip": True, "data.0.resolution": 128}
    with project.start(settings) as process:
        project.wait_until(process, lambda: any(project.folder.glob("cache/**/*.safetensors")))
        process.send_signal(signal.SIGTERM)
    assert process.returncode == 143
    kept = {file: file.stat().st_mtime_ns for file in project.folder.glob("cache/**/*.safetensors")}
    assert "damaged" not in project.gesso("cache", settings=settings).stderr
    assert {file: file.stat().st_mtime_ns for file in kept} == kept


@pytest.mark.parametrize("key", ["output.dir", "cache.dir"])
def test_no_layout_can_overwrite_the_dataset(project, key):
    (project.folder / "link").symlink_to("photos")
    before = files_in(project.photos)
    for folder in ("photos", "photos/inside", "link"):
        project.refuses(key, "photos", settings={key: folder})
    project.gesso("train", settings={key: ".", "output.save_every": 1, "output.keep": 1})
    project.gesso("cache", "--prune", settings={key: "."})
    assert files_in(project.photos) == before
