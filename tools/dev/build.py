"""Sets up what is missing, and builds."""

import fcntl
import os
import shutil
import sys
from pathlib import Path

from tools.dev import conda_forge, nvcc, system, toolchain
from tools.dev.shell import BUILD, CORES, HOME, ROOT, DevError, is_current, output, run, say

USUAL_CARDS = (75, 80, 90)  # for a machine without any

# With these, ccache can keep objects that were compiled against a precompiled header.
CCACHE = {
    "CCACHE_DIR": str(HOME / "ccache"),
    "CCACHE_BASEDIR": str(ROOT),
    "CCACHE_NOHASHDIR": "1",
    "CCACHE_DEPEND": "1",
    "CCACHE_SLOPPINESS": "pch_defines,time_macros,include_file_mtime,include_file_ctime",
}


def base_python() -> Path:
    """The reference packages need 3.11 or later."""
    if sys.version_info >= (3, 11):  # noqa: UP036
        return Path(sys.executable)
    return conda_forge.install("python", "3.11") / "bin/python3"


def toml_headers() -> Path | None:
    """Nothing where the system has them."""
    if system.install_where_offered(["libtomlplusplus-dev"]) or Path("/usr/include/toml++").exists():
        return None
    return conda_forge.install("tomlplusplus", "3.3") / "include"


def python_environment(build: toolchain.TorchBuild) -> Path:
    """Makes the environment that holds LibTorch and the references, and links .venv to it."""
    folder = HOME / f"env-{build.name}"
    python = folder / "bin/python"
    requirements = ROOT / "requirements.txt"
    torch = f"torch=={toolchain.TORCH_VERSION}"
    wanted = f"{torch}\n{build.headers}\n{requirements.read_text()}"
    if not (python.exists() and is_current(folder / "installed.txt", wanted)):
        say(f"Installing PyTorch {toolchain.TORCH_VERSION} ({build.name}) and the references into {folder}")
        if not output(python, "-m", "pip", "--version"):
            run(base_python(), "-m", "venv", "--clear", folder)
        install: list[str | Path] = [python, "-m", "pip", "install", "-q"]
        run(*install, "--upgrade", "pip")  # an old one discards some wheels of PyTorch's index over their spelling
        if build != toolchain.CUDA_13:  # only PyTorch's makers publish the other builds
            run(*install, torch, "--index-url", f"https://download.pytorch.org/whl/{build.name}")
        run(*install, torch, build.headers, "-r", requirements)
        (folder / "installed.txt").write_text(wanted)

    link = ROOT / ".venv"
    if link.exists() and not link.is_symlink():
        raise DevError(f"{link} is a folder, but ./dev keeps a link to its own environment there. Move it away.")
    link.unlink(missing_ok=True)
    link.symlink_to(folder)
    return folder


def configure(torch: Path, toml: Path | None, compiler: nvcc.Compiler | None, architectures: tuple[int, ...]) -> None:
    settings = {
        "GESSO_TORCH": torch,
        "GESSO_TOML_INCLUDE": toml,
        "GESSO_NVCC": compiler.nvcc if compiler else "OFF",
        "CMAKE_CUDA_HOST_COMPILER": compiler and compiler.host and shutil.which(compiler.host),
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


def has_heif_plugins() -> bool:
    """An earlier libheif has its decoders built in, and a plugin from backports would replace it."""
    version = output("pkg-config", "--modversion", "libheif").split(".")[:2]
    return [int(number) for number in version if number] >= [1, 16]


def build(architectures: tuple[int, ...] = ()) -> None:
    """The kernels are for the cards that are present, unless others are named."""
    HOME.mkdir(parents=True, exist_ok=True)
    with (HOME / "setup.lock").open("w") as lock:  # another clone may be setting up too
        fcntl.flock(lock, fcntl.LOCK_EX)
        system.install(system.BUILD_PACKAGES)
        if has_heif_plugins():
            system.install_where_offered(["libheif-plugin-libde265"])  # for phones' HEIC
        chosen = toolchain.choose(architectures)
        environment = python_environment(chosen.torch)
        toml = toml_headers()
        compiler = nvcc.find_working(chosen)
    torch = os.environ.get("GESSO_TORCH") or next(environment.glob("lib/python*/site-packages/torch"))
    configure(Path(torch).resolve(), toml, compiler, chosen.architectures)
    gibibytes = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") >> 30  # a compiler takes up to two
    run("cmake", "--build", BUILD, "--parallel", str(max(1, min(CORES, gibibytes // 2))), env=CCACHE)
