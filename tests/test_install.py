"""An install that has been moved, and the example plugins, built against it alone."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from parity import (
    IN_ORDER,
    LIMIT,
    PICTURE,
    PROMPT,
    TOKENS,
    UPDATE,
    assert_same,
    check_encoders,
    check_gradients,
    check_update,
    difference,
    our_picture,
    their_picture,
)
from peft import IA3Config, inject_adapter_in_model
from PIL import Image
from ranks import RUN, assert_same_change, assert_same_metrics, on
from safetensors.torch import load_file, save_file
from support import MINIATURE, Project, call, column, relative_error

from tools.programs import BUILD, ROOT
from tools.reference import trained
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
    for name in ("family-plugin", "optimizer-plugin", "objective-plugin", "adapter-plugin"):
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
        ("gesso plan --set objective.min", ["objective.min_snr="]),
        ("gesso plan --unset data.0.rep", ["data.0.repeats"]),
    ],
)
def test_completion(top, line, expected):
    script = """. "$1"; read -ra COMP_WORDS <<< "$2"; COMP_CWORD=$((${#COMP_WORDS[@]} - 1))
        _gesso gesso "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}"; echo "${COMPREPLY[@]}" """
    file = top / "share/bash-completion/completions/gesso"
    assert call("bash", "-c", script, "bash", file, line).stdout.split() == expected


def test_the_examples_are_short_and_conform(project, plugins):
    for name, lines in (("pixart", 300), ("radam", 100), ("preserve", 100), ("ia3", 100)):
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


def test_the_objective_computes_what_peft_and_the_base_model_give(project, standin):
    model = standin("flux1-dev")
    base = load_reference(model)

    def losses(value, target, batch):
        with torch.no_grad():
            before = base.predict(batch, TOKENS, IN_ORDER)[0]
        return (value - target).square() + 5 * (value - before).square()

    settings = UPDATE | {"objective.name": "preserve", "objective.inside": 5, "adapter.text_encoders": True}
    check_update(model, project.probe("gradients", settings | {"model.path": model}), settings, losses=losses)
    project.refuses("preserve", "adapter.name", settings={"objective.name": "preserve", "adapter.name": "none"})


def test_the_adapter_trains_and_draws_as_pefts(project, standin):
    model = standin("flux1-dev")
    settings = UPDATE | {"adapter.name": "ia3", "model.path": model}
    reference = load_reference(model)
    trained.freeze(reference)
    linears = [path for path, layer in reference.denoiser.named_modules() if isinstance(layer, torch.nn.Linear)]
    targets = list(filter(reference.is_default_target, linears))
    inject_adapter_in_model(IA3Config(target_modules=targets, feedforward_modules=[]), reference.denoiser)
    dump = project.probe("gradients", settings)
    for layer in map(reference.denoiser.get_submodule, targets):
        layer.ia3_l["default"].data = layer.ia3_l["default"].data.flatten()
    check_gradients(reference, trained.twins_of(reference, under(load_file(dump), "weights")), dump)

    project.train(settings | PICTURE | {"optimizer.lr": 0.1, "sample.prompts": [PROMPT]})
    weights = load_file(project.run / "checkpoints/step-000001/weights.safetensors")
    trained.twins_of(reference, weights)
    ours = our_picture(model, project.folder, "--adapter", project.run / "exports/cat-000001.safetensors")
    assert_same(ours, their_picture(reference))
    assert_same(ours, Image.open(project.run / "samples/cat-000001-1.png"))
    assert difference(ours, our_picture(model, project.folder)).mean() > 1


@pytest.mark.parametrize(
    "outside",
    [{"objective.name": "preserve", "objective.inside": 50}, {"adapter.name": "ia3"}],
    ids=["objective", "adapter"],
)
def test_each_trains_under_checkpointing_block_swap_and_fsdp_as_a_plain_run(project, monkeypatch, outside):
    """SGD's change of the weights is the gradients, and from the second step on the adapter differs from the base."""
    monkeypatch.setenv("GESSO_STRICT_POOL", "1")
    settings = (
        RUN
        | outside
        | {"model.path": MINIATURE, "output.export_every": 1, "data.0.holdout": 1, "train.global_batch": 4}
    )
    plain = project.train(settings | {"compile.name": "eager", "output.dir": "plain"})
    saving = {"memory.recompute": "all", "memory.stream": "all"}
    for name, more in {
        "saving": saving,
        "fsdp": saving | on(2, "fsdp"),
        "kept": on(2, "fsdp") | {"distributed.reshard": False},
    }.items():
        metrics = project.train(settings | more | {"output.dir": name})
        assert_same_metrics(project.folder / name, project.folder / "plain")
        assert_same_change(project.folder / name, project.folder / "plain")
        assert column(metrics, "holdout_loss") == pytest.approx(column(plain, "holdout_loss"), rel=LIMIT)
