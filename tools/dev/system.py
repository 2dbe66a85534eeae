"""Installs the Debian packages that are missing."""

import os
import shutil
import subprocess
from collections.abc import Sequence

from tools.dev.shell import DevError, output, run, say

AS_ROOT = [] if os.geteuid() == 0 else ["sudo"]
BUILD_PACKAGES = [
    *(
        "abigail-tools",
        "ca-certificates",
        "ccache",
        "cmake",
        "g++",
        "git",
        "iproute2",
        "ninja-build",
        "pkg-config",
        "python3-venv",
        "xz-utils",
    ),
    *(
        "doctest-dev",
        "libboost-context-dev",
        "libboost-dev",
        "libboost-filesystem-dev",
        "libcli11-dev",
        "libpcre2-dev",
        "libspdlog-dev",
    ),
    *(
        "libcurl4-openssl-dev",
        "libexif-dev",
        "libfontconfig-dev",
        "libgloo-dev",
        "libprotozero-dev",
        "libssl-dev",
        "libstb-dev",
        "libutf8proc-dev",
        "libvips-dev",
        "libxxhash-dev",
        "libyaml-cpp-dev",
        "nlohmann-json3-dev",
        "zlib1g-dev",
    ),
]


# While apt offers this one it has its lists, and a package that it lacks costs no update, and no sudo, at each build.
IN_EVERY_DISTRIBUTION = "hello"


def not_installed(packages: Sequence[str]) -> list[str]:
    listing = subprocess.run(
        ["dpkg-query", "-W", "-f", "${Package} ${db:Status-Status}\n", *packages],
        capture_output=True,
        text=True,
        check=False,
    )
    return [package for package in packages if f"{package} installed" not in listing.stdout.splitlines()]


def apt(*arguments: str) -> None:
    # A machine that has just started is often still upgrading itself.
    options = ["-qq", "-o", "Dpkg::Use-Pty=0", "-o", "DPkg::Lock::Timeout=600"]
    run(*AS_ROOT, "env", "DEBIAN_FRONTEND=noninteractive", "apt-get", *options, *arguments)


def install(packages: Sequence[str]) -> None:
    if not shutil.which("dpkg-query"):
        say(f"This system has no apt, so install its versions of these yourself: {' '.join(packages)}")
    elif missing := not_installed(packages):
        say(f"Installing {' '.join(missing)}")
        apt("update")
        apt("install", "-y", "--no-install-recommends", *missing)


def is_offered(package: str) -> bool:
    return "Version:" in output("apt-cache", "show", package)


def install_where_offered(packages: Sequence[str]) -> bool:
    """Returns whether they are now installed."""
    if not shutil.which("dpkg-query"):
        return False
    if not_installed(packages) and not is_offered(IN_EVERY_DISTRIBUTION):
        apt("update")
    if all(map(is_offered, packages)):
        install(packages)
    return not not_installed(packages)


def first_available(programs: Sequence[str]) -> str:
    """The first of these that is installed, or else the first that apt has. Each is a package's name too."""
    if installed := next(filter(shutil.which, programs), None):
        return installed
    if shutil.which("apt-get"):
        apt("update")
    for program in programs:
        if is_offered(program):
            install([program])
            return program
    raise DevError(f"None of {', '.join(programs)} is installed or offered by apt. Install one.")
