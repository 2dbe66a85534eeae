"""Runs the formatters and the linters."""

from pathlib import Path

from tools.dev import conda_forge, system
from tools.dev.shell import BUILD, HOME, PYTHON, ROOT, DevError, output, run, say
from tools.dev.tidy import tidy

CLANG_FORMAT = "clang-format-19"  # versions format differently; Debian 12 and Ubuntu 24.04 both have this one
CLANG_TIDY = ["clang-tidy-22", "clang-tidy-20", "clang-tidy-19"]  # 22 skips system headers, and is four times as fast
BIOME = "2.4.10"  # no distribution has it, and Debian's ESLint is too old for the page's syntax


def files(*patterns: str) -> list[Path]:
    """Without what was stored for a release, which no finding may change."""
    listing = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = output(*listing, *patterns, ":!tests/stored").split("\0")
    if not any(names):
        raise DevError("The linters take their list of files from git, and this is not a git checkout.")
    return [ROOT / name for name in names if (ROOT / name).is_file()]


def lint(*, fix: bool) -> None:
    system.install([CLANG_FORMAT, "shellcheck"])
    say("clang-format")
    run(CLANG_FORMAT, *(["-i"] if fix else ["--dry-run", "--Werror"]), *files("*.cpp", "*.h", "*.cu"))
    say("ruff")
    run(PYTHON, "-m", "ruff", "format", "--no-cache", *([] if fix else ["--check"]), *files("*.py"))
    run(PYTHON, "-m", "ruff", "check", "--no-cache", *(["--fix"] if fix else []), *files("*.py"))
    say("mypy")
    run(PYTHON, "-m", "mypy", "--cache-dir", HOME / "mypy", *files("*.py", ":!tests"))
    say("shellcheck")
    run("shellcheck", *files("dev", ".ci/run", "*.sh", "*.sh.in"))
    say("biome")
    run(conda_forge.install("biome", BIOME) / "bin/biome", "lint", "--error-on-warnings", *files("*.js"))
    if fix:
        run(BUILD / "bin/gesso-describe", "settings", "docs/settings.md")
    say("clang-tidy")
    tidy(system.first_available(CLANG_TIDY), files("*.cpp", "*.cu"))
