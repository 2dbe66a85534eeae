"""Finds the shared libraries that must travel with Gesso's binaries."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tools.dev.shell import DevError, output

# Every machine has its own of these, and LibTorch brings OpenMP.
EVERYWHERE = re.compile(r"(ld-linux.*|lib(c|m|mvec|dl|rt|pthread|resolv|util|stdc\+\+|gcc_s|gomp))\.so.*")


def linked(listing: str) -> list[Path]:
    """From what ldd printed."""
    return [Path(path) for path in re.findall(r"=> (/.*) \(0x", listing)]


def from_system(binaries: Iterable[Path]) -> set[Path]:
    found = {library for binary in binaries for library in linked(output("ldd", binary))}
    return {path for path in found if path.is_relative_to("/lib") and not EVERYWHERE.fullmatch(path.name)}


def require_self_contained(binaries: Iterable[Path], folders: Sequence[Path], torch: Path) -> None:
    """On the machine that built them, a library that those folders lack would be found anyway."""
    search = "LD_LIBRARY_PATH=" + ":".join(map(str, [torch / "lib", *folders]))
    own = {library.name for library in linked(output("ldd", torch / "lib/libtorch.so"))}
    for binary in binaries:
        listing = output("env", search, "ldd", binary)
        outside = [
            library
            for library in linked(listing)
            if not (library.parent.resolve() in folders or library.name in own or EVERYWHERE.fullmatch(library.name))
        ]
        if outside or not listing or "not found" in listing:
            raise DevError(f"{binary.name} needs libraries that were not packed:\n{outside or listing}")
