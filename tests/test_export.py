"""Exports at a stop and from a checkpoint, and what their headers say. test_grid.py exports the other kinds of runs."""

import json
import shutil
import signal
from collections import Counter

import torch
from ranks import on
from safetensors import safe_open
from support import MINIATURE, Project, disk, files_in, read_tensors, results

from tools.photographs import CAPTIONS
from tools.programs import ROOT, read_metrics

ENDLESS = {"train.steps": 10**6, "output.save_every": 10**6}


def header(file):
    with safe_open(file, "pt") as opened:
        return opened.metadata()


def forms(*steps):
    return [f"cat-{step:06}{form}.safetensors" for step in steps for form in (".diffusers", "")]


def test_a_stop_exports_and_pruning_counts_that(project):
    settings = ENDLESS | {"output.keep_exports": 1}
    with project.start(settings) as process:
        project.wait_for_step(process, 1)
        project.refuses("still going", "save-now", words=("export", "run"))
        process.send_signal(signal.SIGINT)
    step = len(read_metrics(project.run))
    assert (process.returncode, project.names("exports")) == (128 + signal.SIGINT, forms(step))
    project.train({"train.steps": step, "output.dir": "unbroken"})
    assert files_in(project.run / "exports") == files_in(project.folder / "unbroken/exports")

    with project.start(settings) as process:
        project.wait_for_step(process, step + 1)
        (project.run / "stop-now").touch()
    assert project.names("exports") == forms(len(read_metrics(project.run)))
    assert not (project.run / "superseded").exists()


def test_a_second_signal_does_not_wait_for_the_export(project):
    with project.start(ENDLESS, disk("exports/", full=project.config)) as process:
        project.wait_for_step(process, 1)
        process.send_signal(signal.SIGINT)
        project.wait_for_words(process, "The disk is full")
        process.send_signal(signal.SIGINT)
    assert process.returncode == -signal.SIGINT
    project.gesso("export", "run")
    assert project.names("exports") == forms(len(read_metrics(project.run)))


def test_an_export_that_fails_leaves_the_run_stopped(project):
    project.run.mkdir()
    (project.run / "exports").write_text("in the way")
    with project.start(ENDLESS) as process:
        project.wait_for_step(process, 1)
        process.terminate()
    assert (process.returncode, json.loads((project.run / "status.json").read_text())["state"]) == (143, "stopped")
    assert "`gesso export` can make up for it" in (project.folder / "printed").read_text()
    assert project.names("checkpoints") == [f"step-{len(read_metrics(project.run)):06}"]


def test_sharded_ranks_sample_step_0_without_a_change_and_their_checkpoints_export(project):
    settings = on(2, "fsdp") | {"adapter.name": "none", "optimizer.name": "schedule_free", "train.ema.decay": 0.9}
    settings |= {"train.steps": 3, "output.save_every": 2}
    plain = project.train(settings | {"output.dir": "plain"})
    sampled = {"sample.prompts": ["a", "b", "c"], "sample.steps": 1, "sample.every": 3}
    assert results(project.train(settings | sampled)) == results(plain)
    assert project.names("samples") == [f"cat-00000{step}-{prompt}.png" for step in (0, 3) for prompt in (1, 2, 3)]
    assert files_in(project.run / "exports") == files_in(project.folder / "plain/exports")
    assert_exports_again(project)


def test_an_adapter_that_reads_the_weights_is_exported_from_them_as_they_were_trained(project):
    settings = {"adapter.name": "dora", "memory.quantize": "int8", "train.precision": "bf16", "data.0.resolution": 32}
    project.train(settings | {"train.steps": 3, "output.save_every": 2})
    assert_exports_again(project)


def assert_exports_again(project):
    """Steps 2 and 3, byte for byte, without the dataset."""
    exported = files_in(project.run / "exports")
    for folder in (project.run / "exports", project.photos, project.folder / "cache"):
        shutil.rmtree(folder)
    printed = project.gesso("export", "run").stdout
    assert sorted(printed.splitlines()) == [str(project.run / "exports" / name) for name in project.names("exports")]
    assert all("000003" in name for name in project.names("exports"))
    project.gesso("export", "run", "--step", 2)
    assert files_in(project.run / "exports") == exported


def test_another_type_keeps_what_it_replaces_and_bad_requests_are_refused(project):
    project.refuses("photos", "ledger.jsonl", words=("export", "photos"))
    project.train({"output.save_every": 2})
    before, name = files_in(project.run / "exports"), "cat-000004.safetensors"
    project.gesso("export", "run", "--dtype", "fp16")
    assert (project.run / "superseded/1/exports" / name).read_bytes() == before[name]
    halves = read_tensors(project.run / "exports" / name)
    for key, tensor in read_tensors(project.run / "superseded/1/exports" / name).items():
        assert halves[key].dtype == (torch.float16 if tensor.dim() else torch.float32)
        assert halves[key].equal(tensor.to(halves[key].dtype))

    project.refuses("no checkpoint of step 3", "2, 4", words=("export", "run", "--step", 3))
    (project.run / "checkpoints/step-000004/weights.safetensors").write_bytes(b"cut")
    project.refuses("damaged", words=("export", "run", "--step", 4))
    shutil.rmtree(project.run / "checkpoints")
    project.refuses("no checkpoint", words=("export", "run"))


def test_the_stored_run_of_the_first_release(project):
    stored = ROOT / "tests/stored/v1/run"
    shutil.copytree(stored, project.run)
    name = "exports/cat-000002.safetensors"
    project.refuses("/srv/cats/model", "--set model.path=", words=("export", "run"))
    moved = {"model.path": MINIATURE, "cache.dir": project.folder / "cache"}
    assert "without tags" in project.gesso("export", "run", settings=moved).stderr
    assert len(project.names("exports")) == 4
    ours, theirs = read_tensors(project.run / name), read_tensors(stored / name)
    assert ours.keys() == theirs.keys()
    assert all(ours[key].equal(theirs[key]) for key in theirs)

    project.gesso("export", "run", settings=moved | {"data.0.path": project.photos})
    then, now = header(stored / name), header(project.run / name)
    assert {key for key in then if then[key] != now[key]} == {"software"}
    assert json.loads(now["ss_tag_frequency"])["data.0"]["ohwx"] == 5


def test_the_header_has_what_model_managers_show_and_no_local_path(tmp_path):
    project = Project(tmp_path / "secret-home")
    model = shutil.copytree(MINIATURE, project.folder / "secret-models/base")
    photos = project.photos.rename(project.folder / "secret-photos")
    (photos / "coffee.txt").write_text('猫, "quoted" \\ tag,\ntwice, twice')
    classes = shutil.copytree(photos, project.folder / "secret-classes")
    settings = {"model.path": model, "data.0.path": photos, "data.0.trigger": "ohwx", "data.0.repeats": 3}
    settings |= {"data.1.path": classes, "data.1.regularize": True, "data.1.trigger": "plain", "train.steps": 1}
    settings |= {"data.0.resolution": [32, 64], "adapter.lr_ratio": 16}
    project.train(settings | {"output.dir": "secret-run", "sample.prompts": ["a"], "sample.steps": 1})

    run = project.folder / "secret-run"
    captions = [caption for name, caption in CAPTIONS.items() if name != "coffee.png"]
    tags = Counter(tag for caption in captions for tag in caption.split(", "))
    for file in run.glob("exports/*"):
        found = header(file)
        assert (found["modelspec.trigger_phrase"], found["ss_sd_model_name"]) == ("ohwx", "base")
        assert json.loads(found["ss_tag_frequency"]) == {
            "data.0": tags | Counter(["猫", '"quoted" \\ tag', "twice"] + ["ohwx"] * 6)
        }
        assert json.loads(found["ss_dataset_dirs"]) == {"data.0": {"n_repeats": 3, "img_count": 6}}
        assert json.loads(found["ss_network_args"]) == {"loraplus_lr_ratio": "16"}
        buckets = json.loads(found["ss_bucket_info"])["buckets"].values()
        assert [64, 64] in [bucket["resolution"] for bucket in buckets]
    shared = files_in(run / "exports") | files_in(run / "samples")
    assert len(shared) == 4
    assert [name for name, contents in shared.items() if b"secret" in contents] == []


def test_only_the_commonest_tags_fit(project):
    for number, file in enumerate(sorted(project.photos.glob("*.txt"))):
        file.write_text(", ".join(["x" * 400, "zebra", *(f"tag {number} {index}" for index in range(1500))]))
    project.train({"train.steps": 1})
    text = header(project.run / "exports/cat-000001.safetensors")["ss_tag_frequency"]
    assert 60_000 < len(text) <= 65_536
    assert json.loads(text)["data.0"]["zebra"] == 6
    assert "xxx" not in text

    project.gesso("export", "run", settings={"output.tags": False})
    assert [file.name for file in project.run.glob("exports/*") if b"zebra" in file.read_bytes()] == []
