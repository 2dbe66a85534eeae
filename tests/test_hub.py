"""Hub ids, against a server on loopback that answers as the hub does."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import hf_hub_download, snapshot_download
from mock_hub import serve, tag_of
from safetensors.torch import load_file, save_file
from support import MINIATURE, Project, column

from tools.programs import BUILD, set_flags

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
ID = {"model.path": "acme/tiny"}
RIGHT = (MINIATURE / WEIGHTS).read_bytes()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with serve({"acme/tiny": MINIATURE}) as server:
        for name in ("HF_HUB_OFFLINE", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE", "HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("no_proxy", "127.0.0.1,localhost")
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server
    for blob in tmp_path.glob("**/blobs/*"):
        assert blob.suffix == ".incomplete" or blob.name == tag_of(blob.read_bytes())


def blob_of(project, data=RIGHT):
    folder = project.folder / "hf/hub/models--acme--tiny/blobs"
    folder.mkdir(parents=True, exist_ok=True)
    return folder / tag_of(data)


def starts(hub, wanted=WEIGHTS):
    return [start for name, start in hub.sent if name == wanted]


def flipped(data):
    return data[:-1] + bytes([data[-1] ^ 1])


def test_only_the_needed_files_are_fetched_into_the_standard_cache(project, hub, monkeypatch):
    model = hub.models["acme/tiny"] = shutil.copytree(MINIATURE, project.folder / "published")
    for name in ("flux1-dev.safetensors", WEIGHTS.replace(".safe", ".fp16.safe"), "README.md"):
        (model / name).write_text("not needed")
    project.plan(ID)
    assert all(name.endswith(".json") for name, _ in hub.sent)
    expected = column(project.train({"output.dir": "local"}), "loss")
    assert column(project.train(ID), "loss") == expected
    assert len(hub.sent) == len(set(hub.sent))
    assert all((MINIATURE / name).exists() for name, _ in hub.sent)

    snapshot = Path(snapshot_download("acme/tiny", cache_dir=project.folder / "hf/hub", local_files_only=True))
    assert (snapshot / WEIGHTS).read_bytes() == (MINIATURE / WEIGHTS).read_bytes()
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    hub.models.clear()
    assert column(project.train(ID | {"output.dir": "offline"}), "loss") == expected


@pytest.mark.parametrize("release", ["anima", "krea2-raw"])
def test_a_modular_pipeline_and_one_whose_plan_needs_the_tokenizer(standin, tmp_path, hub, release):
    project = Project(tmp_path, standin(release))
    hub.models["acme/tiny"] = project.model
    assert project.plan(ID)["flops"] == project.plan()["flops"]
    assert not any(name.endswith(".safetensors") for name, _ in hub.sent)
    assert column(project.train(ID), "loss") == column(project.train({"output.dir": "local"}), "loss")


def test_the_mock_is_a_hub_to_huggingface_hub_and_its_blobs_serve(project, hub):
    for name in (WEIGHTS, "model_index.json"):
        file = hf_hub_download("acme/tiny", name, cache_dir=project.folder / "hf/hub", endpoint=hub.url)
        assert Path(file).resolve() == blob_of(project, (MINIATURE / name).read_bytes())
    project.train(ID)
    assert starts(hub) == starts(hub, "model_index.json") == [0]


def test_a_lost_connection_is_continued_where_it_stopped(project, hub):
    hub.plan("GET", WEIGHTS, {"cut": 1000}, {"cut": 2000}, {"ignores_range": True})
    assert "Trying again in 1 s (1 of 5)" in project.gesso("train", settings=ID).stderr
    assert starts(hub) == [0, 1000, 3000]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_pause_can_be_ended_and_the_next_run_takes_over(project, hub, number):
    hub.plan("GET", WEIGHTS, {"cut": 1000}, {"status": 429, "Retry-After": 600})
    with project.start(ID) as process:
        project.wait_for_words(process, "Trying again in 600 s")
        process.send_signal(number)
        assert process.wait(10) in (128 + number, -number)
    project.train(ID)
    assert starts(hub) == [0, 1000]
    assert not list(project.folder.glob("hf/**/*.incomplete"))


@pytest.mark.parametrize("name", [WEIGHTS, "transformer/config.json"])
@pytest.mark.parametrize("damage", [flipped, lambda data: data + b" ", lambda data: data[:-1]])
def test_wrong_bytes_are_fetched_afresh_once_and_never_kept(project, hub, name, damage):
    hub.plan("GET", name, *[{"damage": damage}] * 3)
    project.refuses(name, "does not match its hash", settings=ID)
    assert not list(project.folder.glob(f"hf/**/{tag_of((MINIATURE / name).read_bytes())}*.incomplete"))
    assert "starts afresh" in project.gesso("train", settings=ID).stderr
    assert starts(hub, name) == [0] * 4


@pytest.mark.parametrize(
    ("suffix", "left", "expected"),
    [
        (".incomplete", RIGHT[:500], [500]),
        (".incomplete", RIGHT, []),
        (".incomplete", flipped(RIGHT[:500]), [500, 0]),
        (".incomplete", RIGHT + b"more", [0]),
        (".another-machine.incomplete", RIGHT[:500], [0]),
        ("", flipped(RIGHT), [0]),
    ],
    ids=range(6),
)
def test_what_an_earlier_download_left_is_hashed_too(project, hub, suffix, left, expected):
    blob_of(project).with_suffix(suffix).write_bytes(left)
    project.train(ID)
    assert starts(hub) == expected


def test_a_download_that_was_killed_on_another_machine_is_taken_over_or_cleared_away(project, hub):
    config = (MINIATURE / "vae/config.json").read_bytes()
    blob_of(project, config).write_bytes(config)
    for data in (RIGHT, config):
        left = blob_of(project, data).with_suffix(".another-machine.incomplete")
        left.write_bytes(data[:500])
        os.utime(left, (time.time() - 600,) * 2)
    project.train(ID)
    assert starts(hub) == [500]
    assert not list(project.folder.glob("hf/**/*.incomplete"))


def test_a_writer_that_only_seemed_dead_cannot_reach_the_blob(project, hub):
    with blob_of(project).with_suffix(".incomplete").open("ab", buffering=0) as other:
        other.write(RIGHT[:500])
        project.train(ID)
        other.write(b"late")
    assert (starts(hub), blob_of(project).read_bytes()) == ([500], RIGHT)


def test_taking_over_does_not_need_the_room_twice(project, hub):
    with blob_of(project).with_suffix(".incomplete").open("wb", buffering=0) as left:
        left.write(RIGHT[: 20 * 4096])
        project.train(ID)
        assert os.fstat(left.fileno()).st_blocks == 0
    assert starts(hub) == [20 * 4096]


def test_two_machines_whose_locks_both_succeed(project, hub, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", str(BUILD / "lib/mocks/libmock_disk.so"))
    monkeypatch.setenv("MOCK_DISK_PATH", ".locks")
    monkeypatch.setenv("MOCK_DISK_UNLOCKED", "1")
    hub.plan("GET", WEIGHTS, *[{"halfway": threading.Barrier(2, timeout=60).wait}] * 2)
    commands = ([project.program, "train", *set_flags(ID | {"output.dir": name})] for name in "ab")
    runs = [subprocess.Popen(command, cwd=project.folder) for command in commands]
    assert [run.wait(120) for run in runs] == [0, 0]
    assert (starts(hub), blob_of(project).read_bytes()) == ([0, 0], RIGHT)


def test_each_kind_of_request_is_repeated_as_the_server_asks(project, hub):
    hub.plan("GET", "listing", {"status": 503}, {"status": 408})
    hub.plan("HEAD", WEIGHTS, {"status": 429, "RateLimit": '"api";r=0;t=1'})
    hub.plan("GET", WEIGHTS, {"status": 502, "Retry-After": 2})
    began = time.monotonic()
    printed = project.gesso("train", settings=ID).stderr
    assert [line.split("again in ")[1][0] for line in printed.splitlines() if "again in" in line] == list("1222")
    assert time.monotonic() - began > 7


def test_the_pauses_double_and_end(project, hub):
    hub.plan("GET", "listing", *[{"status": 500}] * 6)
    result = project.gesso("plan", settings=ID, status=2)
    assert [line.split("again in ")[1][0] for line in result.stderr.splitlines()[:5]] == list("12488")
    assert "error: Cannot get acme/tiny" in result.stderr
    hub.plan("GET", "listing", {"status": 429, "Retry-After": 7200})
    project.refuses("asks for a wait", settings=ID)


def test_the_token_and_the_cache_are_found_in_huggingface_hubs_order(project, hub):
    hub.token = "right"
    for word in ("right", "wrong"):
        (project.folder / word).write_text(word + "\n")
    cases = (
        {"HF_TOKEN_PATH": project.folder / "right"},
        {"HF_TOKEN_PATH": project.folder / "wrong", "HUGGING_FACE_HUB_TOKEN": "right"},
        {"HUGGING_FACE_HUB_TOKEN": "wrong", "HF_TOKEN": "right"},
    )
    for index, variables in enumerate(cases):
        project.gesso("plan", settings=ID, env=variables | {"HUGGINGFACE_HUB_CACHE": project.folder / f"old-{index}"})
        assert (project.folder / f"old-{index}/models--acme--tiny").exists()


@pytest.fixture
def variants(project, hub):
    """Each part also has an fp16 variant, whose transformer is another."""
    model = hub.models["acme/tiny"] = shutil.copytree(MINIATURE, project.folder / "published")
    for file in model.glob("*/*.safetensors"):
        factor = 0.5 if file.parent.name == "transformer" else 1
        halves = {name: (factor * tensor).to(torch.float16) for name, tensor in load_file(file).items()}
        save_file(halves, file.with_suffix(".fp16.safetensors"))
    return lambda: {name.split("/")[0] for name, _ in hub.sent if name.endswith(".fp16.safetensors")}


@pytest.mark.parametrize(
    ("settings", "parts"),
    [
        ({}, set()),
        ({"train.precision": "bf16"}, {"transformer", "text_encoder", "text_encoder_2", "vae"}),
        ({"train.precision": "bf16", "adapter.name": "none", "adapter.text_encoders": True}, {"text_encoder_2", "vae"}),
    ],
)
def test_frozen_parts_come_in_16_bits_for_16_bit_compute(project, hub, variants, settings, parts):
    project.train(ID | settings | {"train.steps": 1})
    assert variants() == parts
    assert len([name for name, _ in hub.sent if name.endswith(".safetensors")]) == 4


def test_cached_files_win_but_a_run_keeps_its_variant(project, hub, variants):
    half = ID | {"train.precision": "bf16", "scheduler.name": "constant"}
    unbroken = column(project.train(half | {"output.dir": "unbroken"}), "loss")
    project.train(half | {"train.steps": 2})
    hf_hub_download("acme/tiny", WEIGHTS, cache_dir=project.folder / "hf/hub", endpoint=hub.url)
    assert "Deleted 0 files" in project.gesso("cache", "--prune", settings=half).stdout
    assert column(project.train(half), "loss") == unbroken
    assert column(project.train(half | {"output.dir": "new"}), "loss") != unbroken


def test_a_command_that_reads_no_weights_needs_no_working_gpu(project, hub, monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (project.folder / "libcuda.so.1").symlink_to(BUILD / "lib/mocks/libmock_driver.so")
    env = {"LD_LIBRARY_PATH": project.folder, "MOCK_DRIVER": "803 0"}
    project.gesso("init", "new", "--model", "acme/tiny", "--data", "photos", env=env)
    assert "acme/tiny" in (project.folder / "new/gesso.toml").read_text()


def test_a_gated_model_says_how_to_get_access(project, hub, monkeypatch):
    hub.token = "made-up-token"
    project.refuses("accept its terms", "HF_TOKEN", settings=ID)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    project.train(ID)
    assert not any(hub.token.encode() in file.read_bytes() for file in project.folder.rglob("*") if file.is_file())


def test_an_unknown_or_uncached_model(project, hub, monkeypatch):
    project.refuses("acme/tiyn", "spelling", settings={"model.path": "acme/tiyn"})
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    project.refuses("HF_HUB_OFFLINE", settings=ID)
    assert not hub.sent


def test_a_single_file_takes_its_tokenizers_from_the_hub(standin, tmp_path, hub):
    project = Project(tmp_path, standin("sdxl-base", "SINGLE_FILE"))
    hub.models["stabilityai/stable-diffusion-xl-base-1.0"] = project.model
    settings = {"model.path": project.single_file()[0], "train.steps": 1}
    assert project.train(settings)[0]["loss"] == project.train({"output.dir": "folder", "train.steps": 1})[0]["loss"]
    assert {name.split("/")[0] for name, _ in hub.sent} == {"tokenizer", "tokenizer_2"}


def test_shards_with_only_unread_encoder_layers_are_not_fetched(tmp_path, hub):
    from tools.standin.releases import write_standin

    model = hub.models["acme/tiny"] = write_standin(tmp_path / "model", "flux2-dev", shard_size="10KB")
    Project(tmp_path, model).train(ID | {"train.steps": 1, "model.max_tokens": 64})
    shards = json.loads((model / "text_encoder/model.safetensors.index.json").read_text())["weight_map"]
    unread = ("layers.30.", "vision_tower", "multi_modal", "lm_head", "model.norm")
    needed = {f"text_encoder/{shard}" for name, shard in shards.items() if not any(word in name for word in unread)}
    assert len(needed) < len(set(shards.values()))
    assert {name for name, _ in hub.sent if name.startswith("text_encoder/model-")} == needed
