"""Times Gesso beside diffusers + PEFT, and checks its memory forecasts. docs/performance.md explains each part."""

import argparse
import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

from bench import budgets, data, estimate, job, optimizer, page, sharded, updates
from bench.workload import SIZES

PARTS: dict[str, Callable[[argparse.Namespace], None]] = {
    **{family: functools.partial(updates.compare, family=family) for family in SIZES["cpu"]},
    "job": job.benchmark,
    "start": updates.start_up,
    "equal-memory": updates.compare_in_equal_memory,
    "optimizer": optimizer.benchmark,
    "fsdp": sharded.benchmark,
    "planning": data.planning,
    "decoding": data.decoding,
    "page": page.benchmark,
    "estimate": estimate.benchmark,
    "forecasts": budgets.forecasts,
    "large": budgets.large_models,
}


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; all but the last two by default")
    parser.add_argument("--device", default="cpu", help="cpu, cuda or cuda:N; it decides the sizes")
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--updates", type=int, help="in each turn; the first third is not timed")
    parser.add_argument("--eager-peer", dest="compiled", action="store_false", help="do not try torch.compile")
    parser.add_argument("--alternate", action="store_true", help="a family's sides take turns at each step, on a CPU")
    parser.add_argument("--work", type=Path, help="a folder that keeps the stand-ins for the next run")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part called {unknown.pop()}; the parts are {', '.join(PARTS)}")
    if args.alternate and (args.device != "cpu" or (args.updates or 0) < 7):
        parser.error("--alternate is for a CPU, and needs --updates 7 or more")
    args.updates = args.updates or (3 if args.device == "cpu" else 18)
    with tempfile.TemporaryDirectory() as temporary:
        args.work = (args.work or Path(temporary)).resolve()
        for part in args.parts or list(PARTS)[:-2]:
            PARTS[part](args)


if __name__ == "__main__":
    main()
