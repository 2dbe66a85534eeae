"""Makes the tarball for a machine that has PyTorch: an install, and the system libraries that it needs."""

import platform
import re
import shutil
import tempfile
from collections.abc import Iterable
from pathlib import Path

from tools.dev import libraries
from tools.dev.shell import output, run, say

# A card also runs the code for an earlier one of its generation, so these cover 7.5 to 12.0.
ARCHITECTURES = (75, 80, 90, 100, 120)


def glibc_needed(*binaries: Path) -> int:
    """The minor version."""
    return max(map(int, re.findall(r"GLIBC_2\.(\d+)", output("objdump", "--private-headers", *binaries))), default=0)


def add_notices(files: Iterable[Path], folder: Path) -> None:
    """Each one's licence, and the versions by which its source can be found."""
    owners = output("dpkg-query", "--search", *(f"*/{file.resolve().name}" for file in files))
    packages = sorted({line.split(":")[0] for line in owners.splitlines()})
    folder.mkdir(parents=True)
    (folder / "versions.txt").write_text(output("dpkg-query", "--show", *packages))
    for package in packages:
        if (notice := Path("/usr/share/doc", package, "copyright")).exists():
            shutil.copy(notice, folder / f"{package}.txt")


def add_system_libraries(top: Path, torch: Path) -> None:
    own = [top / "libexec/gesso", *top.glob("lib/**/*.so")]
    # libvips loads these itself, from under VIPSHOME.
    vips = Path(output("pkg-config", "--variable=libdir", "vips").strip())
    modules = [module for name in ("heif", "jxl") for module in vips.glob(f"vips-modules-*/vips-{name}.so")]
    needed = libraries.from_system([*own, *modules])
    # One library would rule out Ubuntu 22.04, which has its own. So the launcher takes those in newer/ only if it can.
    oldest = glibc_needed(*own)
    newer = {file for file in needed if glibc_needed(file) > oldest}
    bundled = top / "lib/gesso/bundled"
    places = {file: bundled / ("newer" if file in newer else "lib") for file in needed}
    for file, folder in (
        places | {module: bundled / module.parent.relative_to(vips.parent) for module in modules}
    ).items():
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(file, folder)
    for folder in set(places.values()):
        (folder / "glibc-version").write_text(f"2.{glibc_needed(*own, *folder.iterdir())}\n")
    libraries.require_self_contained([*own, *modules], [top / "lib", *set(places.values())], torch)
    add_notices([*needed, *modules], top / "share/gesso/third-party")


def pack(build: Path, folder: Path) -> Path:
    """Writes the tarball into `folder`."""
    macros = dict(re.findall(r'#define (\w+) "(.*)"', (build / "sdk/core/include/gesso/version.h").read_text()))
    cuda = "cpu" if macros["GESSO_CUDA_MAJOR"] == "none" else f"cuda{macros['GESSO_CUDA_MAJOR']}"
    name = f"gesso-{macros['GESSO_VERSION']}-torch{macros['GESSO_LIBTORCH_VERSION']}-{cuda}-{platform.machine()}"
    tarball = folder / f"{name}.tar.gz"
    with tempfile.TemporaryDirectory() as work:
        top = Path(work).resolve() / name
        run("cmake", "--install", build, "--strip", "--prefix", top)
        built_with = top / "lib/gesso/torch-folder"
        add_system_libraries(top, Path(built_with.read_text().strip()))
        built_with.unlink()
        run("tar", "-C", work, "--owner=0", "--group=0", "-czf", tarball, name)
    say(f"The package has {tarball.stat().st_size / 2**20:.0f} MiB")
    return tarball
