"""Runs clang-tidy, and remembers each file that passed by the contents of all that it includes from the project."""

import functools
import hashlib
import json
import re
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tools.dev.shell import BUILD, CORES, HOME, ROOT, DevError, output, run, say

# Each with a source that has its flags.
SHARED_HEADERS = {
    "CMakeFiles/gesso_precompiled.dir/cmake_pch.hxx": BUILD / "precompiled.cpp",
    "host/CMakeFiles/gesso_host_basics.dir/cmake_pch.hxx": BUILD
    / "host/CMakeFiles/gesso_host_basics.dir/Unity/unity_util_cxx.cxx",
}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def clang_flags(command: str) -> list[str]:
    """The flags that decide how a file parses. GCC's precompiled header is of no use to clang."""
    words = shlex.split(command)
    flags = [word for word in words if word.startswith(("-I", "-D", "-std=", "-Wall", "-Wextra", "-Wno-"))]
    return flags + [f"-isystem{words[i + 1]}" for i, word in enumerate(words) if word == "-isystem"]


def cuda_flags(command: str) -> list[str]:
    nvcc = next(Path(word) for word in shlex.split(command) if word.endswith("nvcc"))
    toolkit = nvcc.resolve().parents[1]
    flags = ["-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-Wno-unknown-cuda-version", "-std=c++17"]
    return flags + [word for word in shlex.split(command) if word.startswith("-I")]


@functools.cache
def included_by(file: Path) -> list[str]:
    return INCLUDE.findall(file.read_text())


def project_files(source: Path, folders: Sequence[Path]) -> list[Path]:
    found = [source]
    for file in found:
        for name in included_by(file):
            header = next((path for folder in (file.parent, *folders) if (path := folder / name).is_file()), None)
            if header and header.resolve() not in found:
                found.append(header.resolve())
    return found


def parts_of(unit: Path) -> list[Path]:
    """The sources that the build compiles as this one file."""
    return [Path(name) for name in included_by(unit)] if unit.parent.name == "Unity" else [unit]


def joined(unit: Path) -> Path:
    """Its sources' text in one file, since the checks for what is unused pass over included files."""
    parts = parts_of(unit)
    if len(parts) == 1:
        return parts[0]
    file = BUILD / "tidy" / f"{unit.parents[1].stem}-{unit.stem}.cpp"
    file.parent.mkdir(exist_ok=True)
    file.write_text("".join(part.read_text() for part in parts))
    return file


def receipt(setup: str, unit: Path, flags: list[str]) -> Path:
    """The file that exists if this unit has passed."""
    folders = [Path(flag[2:]) for flag in flags if flag.startswith(f"-I{ROOT}")]
    contents = [setup, *flags, *(f"{file}\n{file.read_text()}" for file in project_files(unit, folders))]
    return HOME / "tidy" / hashlib.sha256("\0".join(contents).replace(str(ROOT), "").encode()).hexdigest()


def check(program: str, unit: Path, flags: list[str], passed: Path) -> bool:
    parts, file = parts_of(unit), joined(unit)
    command: list[str | Path] = [program, "--quiet", file, "--", *flags, f"-iquote{parts[0].parent}"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode != 0:
        places = [f"{part}:{line + 1}" for part in parts for line in range(part.read_text().count("\n"))]
        place = re.compile(rf"{re.escape(str(file))}:(\d+)")
        print(place.sub(lambda found: places[int(found[1]) - 1], result.stdout or result.stderr), flush=True)
        return False
    passed.parent.mkdir(exist_ok=True)
    passed.touch()
    return True


def precompile(program: str, header: str, flags: list[str]) -> list[str]:
    """Has the clang of the same version precompile a header that the build shares, which halves the time for a file."""
    compiler, result = program.replace("clang-tidy", "clang++"), BUILD / "tidy" / f"{Path(header).parent.stem}.pch"
    if not shutil.which(compiler):
        return []
    result.parent.mkdir(exist_ok=True)
    run(compiler, "-xc++-header", BUILD / header, "-fpch-instantiate-templates", "-w", "-o", result, *flags)
    return ["-include-pch", str(result)]


def tidy(program: str, sources: Sequence[Path]) -> None:
    commands = {
        Path(entry["file"]): entry["command"] for entry in json.loads((BUILD / "compile_commands.json").read_text())
    }
    units = {part: unit for unit in sorted(commands, key=lambda unit: len(parts_of(unit))) for part in parts_of(unit)}
    jobs = {}
    for source in sources:
        if unit := units.get(source):
            jobs[unit] = (cuda_flags if source.suffix == ".cu" else clang_flags)(commands[unit])
        elif source.suffix == ".cu" or source.parent == ROOT / "tests/gpu/mock":
            say(f"Skipping {source.relative_to(ROOT)}: this build lacks the CUDA that it needs")
        else:
            raise DevError(f"No target builds {source.relative_to(ROOT)}. Add it to one, or delete it.")
    setup = output(program, "--version").split("Host CPU")[0] + (ROOT / ".clang-tidy").read_text()
    receipts = {unit: receipt(setup, unit, flags) for unit, flags in jobs.items()}
    waiting = [unit for unit in jobs if not receipts[unit].exists()]
    for header, example in SHARED_HEADERS.items():
        sharing = [unit for unit in waiting if header in commands[unit]]
        precompiled = precompile(program, header, clang_flags(commands[example])) if len(sharing) > CORES else []
        for unit in sharing:
            jobs[unit] += precompiled
    with ThreadPoolExecutor(CORES) as pool:
        results = list(pool.map(lambda unit: check(program, unit, jobs[unit], receipts[unit]), waiting))
    if not all(results):
        raise DevError(f"clang-tidy found faults in {results.count(False)} of {len(jobs)} files.")
