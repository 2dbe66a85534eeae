"""Sets up what is missing, and builds."""

import fcntl
import os
import shutil
import sys
from pathlib import Path

from tools.dev import nvcc, system, toolchain
from tools.dev.shell import BUILD, CORES, HOME, ROOT, DevError, is_current, output, run, say

USUAL_CARDS = (75, 80, 90)  # for a machine without any

# With these, ccache can keep objects that were compiled against a precompiled header, and share them between clones.
CCACHE = {
    "CCACHE_DIR": str(HOME / "ccache"),
    "CCACHE_BASEDIR": str(ROOT),
    "CCACHE_NOHASHDIR": "1",
    "CCACHE_DEPEND": "1",
    "CCACHE_SLOPPINESS": "pch_defines,time_macros,include_file_mtime,include_file_ctime",
}


def python_environment(build: toolchain.TorchBuild) -> Path:
    """Makes the environment that holds LibTorch and the references, and links .venv to it."""
    folder = HOME / f"env-{build.name}"
    python = folder / "bin/python"
    requirements = ROOT / "requirements.txt"
    wanted = f"torch=={toolchain.TORCH_VERSION}\n{requirements.read_text()}"
    if not (python.exists() and is_current(folder / "installed.txt", wanted)):
        if sys.version_info < (3, 11):  # noqa: UP036
            raise DevError("The reference packages need Python 3.11 or later, as in Debian 12 and Ubuntu 24.04.")
        say(f"Installing PyTorch {toolchain.TORCH_VERSION} ({build.name}) and the references into {folder}")
        if not output(python, "-m", "pip", "--version"):
            run(sys.executable, "-m", "venv", "--clear", folder)
        install: list[str | Path] = [python, "-m", "pip", "install", "-q", f"torch=={toolchain.TORCH_VERSION}"]
        if build != toolchain.CUDA_13:  # only PyTorch's makers publish the other builds
            run(*install, "--index-url", f"https://download.pytorch.org/whl/{build.name}")
        run(*install, "-r", requirements)
        (folder / "installed.txt").write_text(wanted)

    link = ROOT / ".venv"
    if link.exists() and not link.is_symlink():
        raise DevError(f"{link} is a folder, but ./dev keeps a link to its own environment there. Move it away.")
    link.unlink(missing_ok=True)
    link.symlink_to(folder)
    return folder


def cuda_compiler(chosen: toolchain.Toolchain) -> Path | None:
    if chosen.nvcc and chosen.install_nvcc:
        say(f"Installing nvcc {chosen.torch.toolkit[0]}.{chosen.torch.toolkit[1]}")
        try:
            nvcc.install(chosen.torch, chosen.nvcc.parents[1])
        except (DevError, OSError) as error:
            say(f"That failed ({error}), so the GPU will run plain ATen in place of Gesso's kernels.")
            return None
    return chosen.nvcc


def configure(torch: Path, compiler: Path | None, architectures: tuple[int, ...]) -> None:
    settings = {
        "GESSO_TORCH": torch,
        "GESSO_NVCC": compiler or "OFF",
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CMAKE_CUDA_COMPILER_LAUNCHER": "ccache",
    }
    options = [f"-D{name}={value}" for name, value in settings.items() if value]
    stamp = BUILD / "configured.txt"
    tools = "\n".join([str(ROOT), *options, ""])
    cards = "-DCMAKE_CUDA_ARCHITECTURES=" + ";".join(map(str, architectures or USUAL_CARDS))
    if is_current(stamp, tools + cards):
        return
    if not (stamp.exists() and stamp.read_text().startswith(tools)):
        shutil.rmtree(BUILD / "CMakeFiles", ignore_errors=True)
        (BUILD / "CMakeCache.txt").unlink(missing_ok=True)
    quietly = ["--log-level=WARNING", "--no-warn-unused-cli"]
    run("cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *quietly, *options, cards, env=CCACHE)
    stamp.write_text(tools + cards)


def build(architectures: tuple[int, ...] = ()) -> None:
    """The kernels are for the cards that are present, unless others are named."""
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "setup.lock").open("w") as lock:  # another clone may be setting up too
        fcntl.flock(lock, fcntl.LOCK_EX)
        system.install(system.BUILD_PACKAGES)
        chosen = toolchain.choose(architectures)
        environment = python_environment(chosen.torch)
        compiler = cuda_compiler(chosen)
    torch = os.environ.get("GESSO_TORCH") or next(environment.glob("lib/python*/site-packages/torch"))
    configure(Path(torch).resolve(), compiler, chosen.architectures)
    gibibytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") >> 30  # a compiler takes up to two
    run("cmake", "--build", BUILD, "--parallel", str(max(1, min(CORES, gibibytes // 2))), env=CCACHE)
