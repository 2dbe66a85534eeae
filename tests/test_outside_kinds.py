"""How the host treats objectives and adapter kinds that it does not know. test_install.py has the sound examples."""

import json

import pytest
from ranks import RUN, assert_same_metrics, on
from support import TEST_PLUGINS
from test_conformance import check, failures

CARELESS = ("--plugin", TEST_PLUGINS / "careless.so")
SOUND = {"objective.name": "careless", "objective.mistake": "none"}


def test_the_conformance_suite_finds_their_mistakes(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    found = failures(check(TEST_PLUGINS / "careless.so", status=1).stdout)
    assert found["shifting"] == [
        "a fresh one changes nothing",
        "each of its tensors gets a gradient",
        "it follows the strength, and its traits",
        "its exports load back",
    ]
    assert found["careless"][:2] == [
        "its draws are finite, and a pure function",
        "its gradients are the same with fast kernels, an image at a time",
    ]


@pytest.mark.parametrize(
    ("mistake", "more", "words"),
    [
        ("mean", {}, "one loss for each image"),
        ("idle", {}, "never calls `predict`"),
        ("twice", {}, "again after `predict`"),
        ("undeclared", {}, "more often than its traits say"),
        ("base", {"objective.evaluations": 1}, "without `needs_base`"),
        ("name", {}, "a number called noise"),
    ],
)
def test_the_plan_refuses_an_objective_that_breaks_a_rule(project, mistake, more, words):
    project.refuses(words, settings=SOUND | {"objective.mistake": mistake} | more, words=("plan", *CARELESS))


def test_copies_of_the_batch_share_their_dropout(project):
    settings = RUN | SOUND | {"adapter.dropout": 0.3, "adapter.module_dropout": 0.3}
    project.train(settings | {"output.dir": "once"}, *CARELESS)
    project.train(settings | {"objective.copies": 2}, *CARELESS)
    assert_same_metrics(project.run, project.folder / "once")


def test_fsdp_runs_through_the_evaluations_that_an_objective_leaves_out(project):
    settings = RUN | SOUND | {"objective.evaluations": 2}
    project.train(settings | {"output.dir": "alone"}, *CARELESS)
    project.train(settings | on(2, "fsdp"), *CARELESS)
    assert_same_metrics(project.run, project.folder / "alone")


def test_a_resume_refuses_another_objective(project):
    project.train({"train.steps": 1})
    project.refuses('objective.name was "denoising"', settings=SOUND, words=("train", *CARELESS))


def test_the_keys_of_another_adapter_kind_are_passed_over(project):
    settings = {"adapter.name": "shifting", "adapter.rank": 4, "adapter.factor": 2, "adapter.dropout": 0.1}
    result = project.gesso("plan", "--json", *CARELESS, settings=settings)
    for key in ("rank", "factor", "dropout"):
        assert f'adapter.{key} is not used, because adapter.name is "shifting"' in result.stderr
    assert json.loads(result.stdout)["adapter"] == {"name": "shifting", "targets": ["default"]}
    assert "the adapter shifting" in project.gesso("plan", *CARELESS, settings=settings).stdout
    project.refuses("adapter.factr", settings={"adapter.factr": 2}, words=("plan",))
    project.refuses('Did you mean "lora"', '"none"', settings={"adapter.name": "lorra"}, words=("plan",))


def test_a_kind_that_takes_no_layer_is_refused(project):
    settings = {"adapter.name": "shifting", "adapter.picky": True}
    project.refuses("shifting takes none of the chosen layers", settings=settings, words=("plan", *CARELESS))


def test_the_form_has_their_options(server):
    tables = server.request("/api/schema")[1]["tables"]
    bundled = {"lora", "dora", "lokr", "locon", "loha", "custom_diffusion", "controlnet", "t2i_adapter"}
    assert bundled | {"shifting", "none", "frozen"} == tables["adapter"]["plugins"].keys()
    assert "mistake" in [option["name"] for option in tables["objective"]["plugins"]["careless"]["options"]]
