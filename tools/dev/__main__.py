"""Sets up, builds, tests and benchmarks Gesso. Every command first installs what is missing, and builds."""

import argparse
import os
import shlex
import sys
from pathlib import Path

from tools.dev import bundle, fuzz, gpu, package, system
from tools.dev.build import build
from tools.dev.lint import lint
from tools.dev.shell import BUILD, PYTHON, DevError, run

# Slurm resolves no IPv4 address on a machine that has none but 127.0.0.1.
ON_LOOPBACK = 'ip link set lo up && ip address add 127.0.0.2/8 dev lo && exec "$@"'
# These hand the rest of the command line on.
PROGRAMS: dict[str, tuple[str, list[str | Path]]] = {
    "demo": ("fine-tune the miniature model, and draw it before and after", [PYTHON, "-m", "demo.run"]),
    "tasks": (
        "teach it an edit, a ControlNet, a preference and a slider, and draw those",
        [PYTHON, "-m", "demo.tasks"],
    ),
    "test": (
        "run the tests; -k WORD picks among the Python ones",
        ["ctest", "--test-dir", BUILD, "--verbose", "--no-tests=error"],
    ),
    "matrix": (
        "run the Python tests with the full product of their axes, of which `test` takes a sample",
        [
            *("env", "GESSO_MATRIX=1", "OMP_NUM_THREADS=1", "GLIBC_TUNABLES=glibc.malloc.hugetlb=1"),
            *(PYTHON, "-m", "pytest", "--numprocesses=logical", "--maxprocesses=4", "--dist=loadfile"),
        ],
    ),
    "kills": (
        "kill runs at 200 random moments, and compare each with the unbroken one",
        ["env", "GESSO_KILLS=200", "OMP_NUM_THREADS=1", PYTHON, "-m", "pytest", "-s", "tests/test_kills.py"],
    ),
    "mock": (
        "run every combination of settings, and the full-size hollow models, on the mock GPU",
        [
            *("env", f"GESSO_MOCK_CASES={os.environ.get('GESSO_MOCK_CASES', 'all')}", "GESSO_MOCK_ROWS=1"),
            *("OMP_NUM_THREADS=1", PYTHON, "-m", "pytest", "-rPsf", "--numprocesses=logical"),
            *("tests/test_gpu_plan.py", "tests/test_gpu_matrix.py"),
        ],
    ),
    "slurm": (
        "try srun, srun --pty and sbatch --signal on Slurm's own daemons, in a network of their own",
        [
            *system.AS_ROOT,
            *("unshare", "--net", "sh", "-c", ON_LOOPBACK, "sh"),
            *("env", "GESSO_SLURM=1", "OMP_NUM_THREADS=1", PYTHON, "-m", "pytest", "tests/test_slurm.py"),
        ],
    ),
    "counts": ("count a full-size step's launches, bytes and waits beside the peer's", [PYTHON, "-m", "bench.counts"]),
    "bench": ("time Gesso beside diffusers + PEFT", [PYTHON, "-m", "bench"]),
}


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="./dev", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("build", help="only set up and build")
    for name, (summary, _) in PROGRAMS.items():
        commands.add_parser(name, help=summary, add_help=False)
    commands.add_parser("lint", help="run the linters").add_argument(
        "--fix", action="store_true", help="also reformat, and write docs/settings.md"
    )
    commands.add_parser("package", help="write the tarball for a machine that has PyTorch")
    fuzzing = commands.add_parser("fuzz", help="fuzz the parsers, under the sanitizers")
    fuzzing.add_argument("targets", nargs="*", metavar="TARGET", help=f"{', '.join(fuzz.TARGETS)}; all by default")
    fuzzing.add_argument("--seconds", type=int, default=600, help="for each target")
    checks = commands.add_parser("gpu", help="run the checks that need a GPU, from a bundle")
    checks.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(gpu.PARTS)}; all by default")
    checks.add_argument("--device", default="cuda", help="cpu rehearses the checks")
    source = checks.add_mutually_exclusive_group()
    source.add_argument("--pack", action="store_true", help="only write the bundle")
    source.add_argument("--bundle", type=Path, help="run this bundle, with no set-up, build or network")
    return parser


def gpu_command(args: argparse.Namespace) -> None:
    if unknown := set(args.parts) - set(gpu.PARTS):
        raise DevError(f"There is no part called {unknown.pop()}. The parts are: {', '.join(gpu.PARTS)}.")
    if not args.bundle:
        build()
    file = args.bundle.resolve() if args.bundle else bundle.pack()
    if not args.pack:
        gpu.check(file, args.parts or list(gpu.PARTS), args.device, Path(sys.executable) if args.bundle else PYTHON)


def main() -> None:
    parser = make_parser()
    args, rest = parser.parse_known_args()
    if rest and args.command not in PROGRAMS:
        parser.error(f"unrecognised arguments: {' '.join(rest)}")
    if args.command == "gpu":
        gpu_command(args)
        return
    if args.command == "package":
        build(package.ARCHITECTURES)
        print(package.pack(BUILD, BUILD))
        return
    build()
    if args.command in ("test", "matrix", "bench"):
        # Ubuntu has Chromium only as a snap, and the tests that need it say that they are skipped.
        system.install_where_offered(["chromium", "chromium-driver"])
    if args.command == "bench":
        system.install(["libtcmalloc-minimal4"])  # for the peer
    if args.command == "slurm":
        system.install(["munge", "slurm-client", "slurmctld", "slurmd"])
    if args.command == "lint":
        lint(fix=args.fix)
    elif args.command == "fuzz":
        fuzz.fuzz(args.targets, args.seconds)
    elif args.command == "test":
        run(*PROGRAMS["test"][1], env={"PYTEST_ADDOPTS": shlex.join(rest)})
    elif args.command in PROGRAMS:
        run(*PROGRAMS[args.command][1], *rest)


if __name__ == "__main__":
    try:
        main()
    except DevError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
