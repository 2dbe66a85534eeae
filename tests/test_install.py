"""An install that has been moved, and the two example plugins, built against it alone."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from parity import LIMIT, UPDATE, assert_same, check_encoders, check_update, our_picture, their_picture
from ranks import RUN, assert_same_change, assert_same_metrics, on
from safetensors.torch import load_file, save_file
from support import Project, call, column, relative_error

from tools.programs import BUILD, ROOT
from tools.reference.dumps import under
from tools.reference.families import load_reference
from tools.standin.releases import write_pixart


def digests(folder):
    return {file: hashlib.sha256(file.read_bytes()).digest() for file in folder.rglob("*") if file.is_file()}


@pytest.fixture(scope="module")
def top(tmp_path_factory):
    folder = tmp_path_factory.mktemp("install")
    call("cmake", "--install", BUILD, "--prefix", folder / "first")
    moved = (folder / "first").rename(folder / "moved here")
    before = digests(moved)
    yield moved
    assert digests(moved) == before


@pytest.fixture(scope="module")
def plugins(top, tmp_path_factory):
    """The folder of the built examples."""
    folder = tmp_path_factory.mktemp("examples")
    for name in ("family-plugin", "optimizer-plugin"):
        source = shutil.copytree(top / "share/gesso/examples" / name, folder / name)
        call("cmake", "-S", source, "-B", source / "build", "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={top}")
        call("cmake", "--build", source / "build")
        assert str(ROOT) not in (source / "build/build.ninja").read_text()
        shutil.copy(next(source.glob("build/*.so")), folder)
    return folder


@pytest.fixture(scope="module")
def pixart(tmp_path_factory):
    return write_pixart(tmp_path_factory.mktemp("pixart"))


@pytest.fixture
def project(tmp_path, monkeypatch, top, plugins, pixart):
    monkeypatch.setenv("GESSO_PLUGIN_PATH", str(plugins))
    return Project(tmp_path, pixart, top / "bin/gesso")


def test_the_moved_program_uses_its_own_files_also_through_a_link(top, tmp_path):
    (tmp_path / "gesso").symlink_to(top / "bin/gesso")
    result = call(tmp_path / "gesso", "plugins", "--json", env={"PATH": "/usr/bin:/bin", "LD_DEBUG": "libs"})
    assert {Path(plugin["file"]).parent for plugin in json.loads(result.stdout)["plugins"]} == {
        top / "lib/gesso/plugins"
    }
    assert str(BUILD) not in result.stderr


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("gesso ch", ["check-plugin"]),
        ("gesso train --n", ["--nproc", "--new"]),
        ("gesso plan --set memory.q", ["memory.quantize="]),
        ("gesso plan --unset data.0.rep", ["data.0.repeats"]),
    ],
)
def test_completion(top, line, expected):
    script = """. "$1"; read -ra COMP_WORDS <<< "$2"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _gesso gesso "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    file = top / "share/bash-completion/completions/gesso"
    assert call("bash", "-c", script, "bash", file, line).stdout.split() == expected


def test_the_examples_are_short_and_conform(project, plugins):
    for name, lines in (("pixart", 300), ("radam", 100)):
        assert next(plugins.glob(f"*/{name}.cpp")).read_text().count("\n") < lines
        project.gesso("check-plugin", plugins / f"{name}.so")


@pytest.mark.parametrize("adapter", ["lora", "none"])
def test_the_family_computes_what_diffusers_does(project, adapter):
    settings = UPDATE | {"adapter.name": adapter}
    dump = project.probe("gradients", settings)
    check_encoders(project.model, dump)
    check_update(project.model, dump, settings)


def test_both_train_and_diffusers_draws_the_same_from_the_export(project):
    before = their_picture(load_reference(project.model))
    assert_same(our_picture(project.model, project.folder), before)
    project.train({"adapter.name": "none", "optimizer.name": "radam", "optimizer.lr": 0.01, "train.steps": 8})
    export = project.run / "exports/cat-000008"
    after = their_picture(load_reference(export))
    assert after != before
    assert_same(our_picture(export, project.folder), after)


def test_both_under_fsdp_on_two_ranks(project):
    settings = RUN | {"adapter.name": "none", "optimizer.name": "radam", "optimizer.lr": 0.01, "output.export_every": 1}
    project.train(settings | {"output.dir": "alone"})
    printed = project.gesso("train", settings=settings | on(2, "fsdp")).stderr
    assert "2 under FSDP" in printed
    assert "wraps BasicTransformerBlock" in printed
    assert_same_metrics(project.run, project.folder / "alone")
    assert_same_change(project.run, project.folder / "alone")


def test_the_family_under_a_tight_budget(project):
    settings = RUN | {"adapter.name": "none", "optimizer.name": "adamw", "optimizer.lr": 1e-4, "model.max_tokens": 32}
    budget = max(column(project.train(settings | {"output.dir": "roomy"}), "peak_bytes")) * 2 // 5
    metrics = project.train(settings | {"memory.budget": f"{budget >> 10}KiB"})
    assert max(column(metrics, "peak_bytes")) <= budget
    assert_same_metrics(project.run, project.folder / "roomy")


def test_the_optimizer_follows_pytorchs(project):
    torch.manual_seed(0)
    start, gradients = torch.randn(40, 30), torch.randn(50, 40, 30)
    save_file({"values/w": start, "gradients/w": gradients}, project.folder / "dump.safetensors")
    settings = {"optimizer.name": "radam", "optimizer.lr": 0.01, "optimizer.weight_decay": 0.1, "train.steps": 50}
    ours = under(load_file(project.probe("steps", settings)), "values")["w"]
    theirs = start.clone()
    optimizer = torch.optim.RAdam([theirs], lr=0.01, weight_decay=0.1, decoupled_weight_decay=True)
    for theirs.grad in gradients:
        optimizer.step()
    assert relative_error(ours - start, theirs - start) < LIMIT
