"""Finding, loading and refusing plugins. The witness plugin writes a file as soon as any of its code runs."""

import json
import shutil

import pytest
from support import TEST_PLUGINS, column, refusal

from tools.programs import BUILD

WITNESS = TEST_PLUGINS / "witness.so"
USE = {"scheduler.name": "witness"}


@pytest.fixture
def trace(tmp_path, monkeypatch):
    monkeypatch.setenv("WITNESS_FILE", str(tmp_path / "trace"))
    return tmp_path / "trace"


def place(folder, contents):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "witness.so").write_bytes(contents)
    return folder / "witness.so"


def listing(project, *words):
    return json.loads(project.gesso("plugins", "--json", *words).stdout)["plugins"]


UNFIT = {
    "next major SDK": (lambda: (TEST_PLUGINS / "witness_next_major.so").read_bytes(), "built for SDK 2.0"),
    "next minor SDK": (lambda: (TEST_PLUGINS / "witness_next_minor.so").read_bytes(), "built for SDK 1.99"),
    "other LibTorch": (lambda: (TEST_PLUGINS / "witness_other_torch.so").read_bytes(), "built for LibTorch 2.10.0"),
    "other CUDA": (lambda: (TEST_PLUGINS / "witness_other_cuda.so").read_bytes(), "built for CUDA 11"),
    "other C++ library": (lambda: WITNESS.read_bytes().replace(b"(C++11 ABI)", b"(other ABI)"), "other ABI"),
    "no note": (lambda: WITNESS.read_bytes().replace(b"Gesso\0", b"Other\0"), "not a Gesso plugin"),
    "cut in half": (lambda: WITNESS.read_bytes()[: WITNESS.stat().st_size // 2], "damaged"),
    "cut by a byte": (lambda: WITNESS.read_bytes()[:-1], "damaged"),
    "empty": (lambda: b"", "damaged"),
    "text": (lambda: b"not a library", "damaged"),
}


@pytest.mark.parametrize("fault", UNFIT)
def test_an_unfit_plugin_is_refused_and_none_of_its_code_runs(project, trace, fault):
    contents, words = UNFIT[fault]
    file = place(project.folder / "plugins", contents())
    for command, settings in ((["plan", "--plugin", file], {}), (["train", "--plugin-dir", file.parent], USE)):
        result = project.gesso(*command, settings=settings, status=2)
        [message] = result.stderr.splitlines()
        assert all(str(word) in message for word in (file, words, "None of its code ran"))
    for command in ("plan", "plugins"):  # which do not need it
        assert f"warning: Cannot load {file}" in project.gesso(command, "--plugin-dir", file.parent).stderr
    assert not trace.exists()


def test_a_fit_plugin_runs_only_when_it_is_needed_and_gets_its_options(project, trace):
    folder = place(project.folder / "plugins", WITNESS.read_bytes()).parent
    project.plan({}, "--plugin-dir", folder)
    assert not trace.exists()
    assert column(project.train(USE | {"scheduler.share": 0.25}, "--plugin-dir", folder), "lr") == [2.5e-5] * 4
    assert trace.exists()
    project.refuses(
        "scheduler.share", "from 0 to 1", settings=USE | {"scheduler.share": 2}, words=["plan", "--plugin-dir", folder]
    )
    project.refuses("unknown key scheduler.share", settings={"scheduler.share": 0.25})


def test_the_search_order(project, monkeypatch):
    names = ["given", "folder", "variable", "xdg-data/gesso/plugins"]
    files = [place(project.folder / name, WITNESS.read_bytes()) for name in names]
    shutil.copy(WITNESS, project.folder)  # the working folder is never searched
    monkeypatch.setenv("GESSO_PLUGIN_PATH", f":{files[2].parent}:")
    plugins = listing(project, "--plugin-dir", files[1].parent, "--plugin", files[0])
    assert [plugin["file"] for plugin in plugins if plugin["name"] == "witness"] == [str(file) for file in files]
    cosines = [part for plugin in plugins for part in plugin["components"] if part["name"] == "cosine"]
    assert [part.get("hidden_by") for part in cosines] == [None] + [str(files[0])] * 4


def test_the_listing(project):
    components = {(part["kind"], part["name"]): part for plugin in listing(project) for part in plugin["components"]}
    assert {kind for kind, _ in components} == {"family", "objective", "adapter", "optimizer", "scheduler", "compile"}
    assert [option["name"] for option in components["adapter", "lokr"]["options"]] == ["factor"]
    assert "min_snr" in {option["name"] for option in components["objective", "denoising"]["options"]}
    assert components["family", "flux1"]["wrap_classes"] == ["FluxTransformerBlock", "FluxSingleTransformerBlock"]
    assert {option["name"]: option["default"] for option in components["optimizer", "adamw"]["options"]}["betas"] == [
        0.9,
        0.999,
    ]
    assert "wraps FluxTransformerBlock" in project.gesso("plugins").stdout


def test_an_unfit_family_is_named_when_nothing_recognises_the_model(project):
    flux = (BUILD / "lib/gesso/plugins/flux.so").read_bytes()
    file = place(project.folder / "plugins", flux.replace(b"sdk=1.", b"sdk=7."))
    project.refuses(file, "SDK 7.", words=["plan", "--plugin-dir", file.parent])


def test_a_note_that_lists_other_components_than_the_plugin_has(project):
    file = place(project.folder / "plugins", WITNESS.read_bytes().replace(b"scheduler:cosine", b"optimizer:cosine"))
    project.refuses("optimizer:cosine", words=["plan", "--plugin", file])


def test_the_hosts_names_are_not_for_plugins(project):
    file = place(project.folder / "plugins", WITNESS.read_bytes())
    project.plan({}, "--plugin", file)
    for name in ("final_lr", "gesso.later"):
        result = project.gesso("plan", "--plugin", file, status=2, env={"WITNESS_OPTION": name})
        refusal(result, f"an option {name}, a name that is the host's")


@pytest.mark.falls_back
def test_kernels_that_fail_or_disagree_give_way_to_the_plain_ones(project):
    expected = project.train({"compile.name": "eager", "output.dir": "eager"})
    assert column(project.train({"compile.name": "faulty"}, "--plugin", TEST_PLUGINS / "faulty.so"), "loss") == column(
        expected, "loss"
    )
    lines = [line for line in (project.run / "train.log").read_text().splitlines() if "Not using" in line]
    for line, words in zip(lines, ["its output is off", "a gradient is off", "No execution plans"], strict=True):
        assert words in line
