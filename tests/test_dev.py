"""How ./dev chooses LibTorch and nvcc, with a fake nvidia-smi and fake compilers."""

import contextlib
import hashlib
import io
import json
import tarfile
from types import SimpleNamespace

import pytest

from tools.dev import build, conda_forge, nvcc, tidy, toolchain
from tools.dev.shell import DevError

CODES = {
    "12.4": [52, 61, 70, 75, 80, 86, 89, 90],
    "12.8": [52, 61, 70, 75, 86, 90, 100, 120],
    "13.0": [75, 80, 86, 89, 90, 100, 120],
}


def script(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(f"#!/bin/sh\n{text}\n")
    file.chmod(0o755)
    return file


def fake_nvcc(file, release):
    codes = " ".join(f"sm_{code}" for code in CODES[release])
    return script(
        file, f'[ "$1" = --version ] && echo "Cuda compilation tools, release {release}, V{release}.1" || echo {codes}'
    )


@pytest.fixture
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setattr(toolchain, "HOME", tmp_path / "home")

    def with_cards(*rows):
        script(
            tmp_path / "bin/nvidia-smi",
            "\n".join(f'echo "{row}"' for row in rows) or "echo 'No devices were found'; exit 6",
        )
        return toolchain.choose()

    return with_cards


@pytest.mark.parametrize(
    ("rows", "build", "architectures"),
    [
        ([], "cu130", ()),
        (["580.65.06, 9.0"], "cu130", (90,)),
        (["581.29, 7.5"], "cu130", (75,)),
        (["575.57.08, 8.9"], "cu126", (89,)),
        (["580.65.06, 7.0"], "cu126", (70,)),
        (["580.65.06, 8.6", "580.65.06, 6.1"], "cu126", (61, 86)),
        (["570.133.07, 12.0"], "cu128", (120,)),
        (["590.44.01, 12.0"], "cu130", (120,)),
    ],
)
def test_the_build_suits_the_driver_and_the_cards(machine, rows, build, architectures):
    chosen = machine(*rows)
    assert (chosen.torch.name, chosen.architectures) == (build, architectures)
    assert chosen.nvcc == (toolchain.own_nvcc(chosen.torch) if rows else None)


@pytest.mark.parametrize(
    ("row", "words"), [("470.256.02, 8.6", "needs 525"), ("560.35.03, 12.0", "needs 570"), ("470.256.02, 3.7", "5.0")]
)
def test_a_machine_that_no_build_suits(machine, row, words):
    with pytest.raises(DevError, match=words):
        machine(row)


@pytest.mark.parametrize(
    ("rows", "release", "used"),
    [
        ([], "13.0", True),
        ([], "12.4", False),
        (["580.65.06, 9.0"], "13.0", True),
        (["580.65.06, 9.0"], "12.4", False),
        (["550.54.15, 8.9"], "12.4", True),
        (["550.54.15, 8.9"], "13.0", False),
        (["570.133.07, 12.0"], "12.4", False),
        (["570.133.07, 12.0"], "12.8", True),
    ],
)
@pytest.mark.parametrize("place", ["bin/nvcc", "cuda/bin/nvcc"])
def test_an_installed_nvcc_is_used_if_it_matches(machine, tmp_path, place, rows, release, used):
    file = fake_nvcc(tmp_path / place, release)
    chosen = machine(*rows)
    assert (chosen.nvcc == file) == used
    assert (chosen.nvcc == toolchain.own_nvcc(chosen.torch)) == (bool(rows) and not used)


def test_nvcc_12_is_installed_once_from_checked_archives(machine, tmp_path):
    mirror = tmp_path / "mirror"
    fake_nvcc(mirror / "cuda_nvcc/bin/nvcc", "12.4")
    script(mirror / "cuda_cudart/lib/libcudart_static.a", "")
    script(mirror / "cuda_cccl/include/nv/target", "")
    manifest = {}
    for component in ("cuda_nvcc", "cuda_cudart", "cuda_cccl"):
        data = io.BytesIO()
        with tarfile.open(fileobj=data, mode="w:xz") as archive:
            archive.add(mirror / component, f"{component}-archive")
        (mirror / f"{component}.tar.xz").write_bytes(data.getvalue())
        manifest[component] = {
            "linux-x86_64": {
                "relative_path": f"{component}.tar.xz",
                "sha256": hashlib.sha256(data.getvalue()).hexdigest(),
            }
        }
    (mirror / "redistrib_12.6.3.json").write_text(json.dumps(manifest))

    chosen = machine("550.54.15, 8.9")
    folder = chosen.nvcc.parents[1]
    folder.parent.mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", "/usr/bin:/bin")
        nvcc.install(chosen.torch, folder, mirror.as_uri())
        (mirror / "cuda_cccl.tar.xz").write_bytes(b"cut")
        with pytest.raises(DevError, match="damaged"):
            nvcc.install(chosen.torch, folder, mirror.as_uri())
    assert (folder / "lib64/libcudart_static.a").exists()
    assert machine("550.54.15, 8.9") == toolchain.Toolchain(chosen.torch, (89,), chosen.nvcc)


TOO_NEW = "#error -- unsupported GNU version! gcc versions later than 13 are not supported!"
CLASH = 'error: exception specification is incompatible with that of previous function "cospi"'


@pytest.mark.parametrize(
    ("installed", "own", "expected"),
    [
        ("true", None, ("bin/nvcc", None)),
        (f"[ $2 = g++-12 ] || fail '{TOO_NEW}'", None, ("bin/nvcc", "g++-12")),
        (f"fail '{CLASH}'", "true", ("home/nvcc-cu126/bin/nvcc", None)),
        (f"fail '{TOO_NEW}'", f"[ $2 = g++-12 ] || fail '{TOO_NEW}'", ("home/nvcc-cu126/bin/nvcc", "g++-12")),
        (f"fail '{CLASH}'", f"fail '{CLASH}'", None),
    ],
)
def test_an_nvcc_is_tried_on_a_kernel(machine, tmp_path, monkeypatch, capsys, installed, own, expected):
    """The messages are those of CUDA 12's crt/host_config.h, and of its clash with glibc 2.41."""

    def compiler(file, trial):
        return script(file, f'fail() {{ echo "$1" >&2; exit 1; }}\n{trial}')

    fake_nvcc(tmp_path / "bin/nvcc", "12.4")
    chosen = machine("550.54.15, 8.9")
    compiler(chosen.nvcc, installed)
    script(tmp_path / "bin/g++-12", "")
    monkeypatch.setattr(nvcc, "install", lambda _, folder: compiler(folder / "bin/nvcc", own))
    assert nvcc.find_working(chosen) == (expected and nvcc.Compiler(tmp_path / expected[0], expected[1]))
    assert ("without its kernels" in capsys.readouterr().err) == (expected is None)


def test_pip_is_upgraded_before_it_meets_pytorchs_index(tmp_path, monkeypatch):
    for name in ("HOME", "ROOT"):
        monkeypatch.setattr(build, name, tmp_path)
    (tmp_path / "requirements.txt").touch()
    script(tmp_path / "env-cu126/bin/python", f'echo "$@" >> {tmp_path}/calls; echo pip 23.0.1')
    build.python_environment(toolchain.CUDA_12)
    _, upgrade, torch, rest = (tmp_path / "calls").read_text().splitlines()
    assert upgrade.endswith("--upgrade pip")
    assert torch.endswith("/cu126")
    assert "cuda-toolkit[nvcc,cccl]==12.6.3" in rest


def test_an_old_python_is_replaced_from_conda_forge_with_a_checked_micromamba(tmp_path, monkeypatch):
    published = script(tmp_path / "published", f'echo "$@" >> {tmp_path}/calls; /bin/mkdir -p "$7"')
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setattr(conda_forge, "HOME", tmp_path)
    monkeypatch.setattr(conda_forge, "MICROMAMBA", published.as_uri())
    monkeypatch.setattr(build, "sys", SimpleNamespace(version_info=(3, 10, 12)))
    with pytest.raises(DevError, match="damaged"):
        build.base_python()
    assert not (tmp_path / "micromamba").exists()
    monkeypatch.setattr(conda_forge, "MICROMAMBA_SHA256", hashlib.sha256(published.read_bytes()).hexdigest())
    assert build.base_python() == build.base_python() == tmp_path / "conda-forge/python-3.11/bin/python3"
    [call] = (tmp_path / "calls").read_text().splitlines()
    assert call.endswith("--override-channels --channel conda-forge python=3.11")


def test_clang_tidy_runs_again_only_when_something_that_a_file_includes_changed(tmp_path, monkeypatch):
    monkeypatch.setattr(tidy, "HOME", tmp_path)
    monkeypatch.setattr(tidy, "BUILD", tmp_path)
    header, source, calls = tmp_path / "inner.h", tmp_path / "main.cpp", tmp_path / "calls"
    source.write_text('#include "outer.h"\n')
    (tmp_path / "outer.h").write_text('#include "inner.h"\n')
    program = script(tmp_path / "clang-tidy", f"[ $1 = --version ] && exit; echo >> {calls}; ! grep -q bad {header}")
    (tmp_path / "compile_commands.json").write_text(json.dumps([{"file": str(source), "command": "c++ main.cpp"}]))
    for contents, passes, total in (
        ("good", True, 1),
        ("good", True, 1),
        ("bad", False, 2),
        ("bad", False, 3),
        ("good", True, 3),
    ):
        header.write_text(contents)
        with contextlib.nullcontext() if passes else pytest.raises(DevError, match="faults in 1 of 1"):
            tidy.tidy(str(program), [source])
        assert calls.read_text().count("\n") == total


def test_clang_tidy_reads_a_folder_as_one_file_and_names_the_source_of_a_finding(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(tidy, "HOME", tmp_path)
    monkeypatch.setattr(tidy, "BUILD", tmp_path)
    sources, unit = [tmp_path / "one.cpp", tmp_path / "two.cpp"], tmp_path / "Unity/unity.cxx"
    unit.parent.mkdir()
    unit.write_text("".join(f'#include "{source}"\n' for source in sources))
    for source in sources:
        source.write_text("good\ngood\n")
    program = script(tmp_path / "clang-tidy", "[ $1 = --version ] && exit; ! grep -Hn bad $2")
    (tmp_path / "compile_commands.json").write_text(json.dumps([{"file": str(unit), "command": "c++ unity.cxx"}]))
    tidy.tidy(str(program), sources)
    sources[1].write_text("good\nbad\n")
    with pytest.raises(DevError, match="faults in 1 of 1"):
        tidy.tidy(str(program), sources)
    assert capsys.readouterr().out.strip() == f"{sources[1]}:2:bad"


@pytest.mark.parametrize(("version", "expected"), [("1.15.1\n", False), ("1.17.6\n", True), ("", False)])
def test_only_a_libheif_with_plugins_gets_one(monkeypatch, version, expected):
    monkeypatch.setattr(build, "output", lambda *_: version)
    assert build.has_heif_plugins() == expected
