"""Times the web page on a long run and on a large dataset, in Chromium."""

import argparse
import contextlib
import functools
import json
import random
import shutil
import time

from bench.data import write_many_pictures
from bench.processes import run, spread
from tools.programs import GESSO, ROOT, read_metrics

UPDATES, PICTURES = 100_000, 10_000
IS_DRAWN = "const found = document.querySelector(arguments[0]); return found && found.naturalWidth !== 0"


def benchmark(args: argparse.Namespace) -> None:
    from tools.page import Server, open_browser  # the GPU bundle has no Selenium

    root = args.work / "page"
    shutil.rmtree(root, ignore_errors=True)
    config = write_many_pictures(root, PICTURES)
    shutil.copytree(ROOT / "demo/model", root / "model")
    time.sleep(3)  # files that have only just changed are never taken on trust
    run([GESSO, "train", config, "--set", "train.steps=1", "--set", "output.dir=run", "--set", "cache.fill=on_demand"])
    [line] = read_metrics(root / "run")
    lines = (
        json.dumps(line | {"step": step + 1, "loss": random.random()}, separators=(",", ":")) for step in range(UPDATES)
    )
    (root / "run/metrics.jsonl").write_text("\n".join(lines) + "\n")

    print("\nFrom following a link until the view is drawn, in seconds; the images have been planned once")
    views = {
        f"A run of {UPDATES:,} steps": (f"#run?path={root / 'run'}", "polyline"),
        f"A dataset of {PICTURES:,} images": ("#dataset", ".frame img"),
    }
    with contextlib.closing(Server(root)) as server, open_browser(root) as page:
        page.driver.get(server.address)
        page.fill({"model.path": "model", "data.0.path": "pictures", "cache.dir": "cache"})
        page.find("#updates")
        for name, (link, drawn) in views.items():
            seconds = []
            for _ in range(args.turns):
                page.driver.get("about:blank")
                start = time.perf_counter()
                page.driver.get(server.address + link)
                page.until(functools.partial(page.driver.execute_script, IS_DRAWN, drawn))
                seconds.append(time.perf_counter() - start)
            print(f"  {name:32}{spread(seconds)}")
