"""Runs that are killed at random moments. `./dev kills` does it 200 times."""

import os
import random
import shutil
import signal
import time
from collections import Counter

from support import files_in, results

from tools.programs import read_metrics

KILLS = int(os.environ.get("GESSO_KILLS", "6"))
SETTINGS = {
    "train.steps": 24,
    "train.batch_size": 2,
    "train.ema.decay": 0.9,
    "data.0.crop": "random",
    "data.0.flip": True,
    "data.0.captions.shuffle": True,
    "optimizer.name": "adamw8bit",
    "scheduler.name": "cosine",
    "sample.prompts": ["a cat"],
    "sample.steps": 2,
    "output.save_every": 2,
    "output.export_every": 4,
    "output.keep": 2,
}


def products(run):
    found = {folder: files_in(run / folder) for folder in ("exports", "samples")}
    return found, files_in(run / "checkpoints/step-000024"), results(read_metrics(run))


def phase(project):
    if any(project.run.rglob(".gesso-partial-*")):
        return "saving"
    return "training" if "Training" in (project.folder / "printed").read_text() else "caching or loading"


def test_killed_runs_end_bit_for_bit_as_the_unbroken_one(project):
    with project.start(SETTINGS) as process:
        project.wait_until(process, project.run.exists)
        began = time.monotonic()
    assert process.returncode == 0
    seconds, unbroken = time.monotonic() - began, products(project.run)

    generator, kills = random.Random(0), Counter()
    while kills.total() < KILLS:
        shutil.rmtree(project.run)
        shutil.rmtree(project.folder / "cache")
        status = None
        while status != 0:
            with project.start(SETTINGS) as process:
                project.wait_until(process, lambda: (project.folder / "printed").stat().st_size > 0)
                if kills.total() < KILLS:
                    time.sleep(generator.uniform(0, seconds / 2))
                    process.kill()
            status = process.returncode
            assert status in (0, -signal.SIGKILL), (project.folder / "printed").read_text()
            if status != 0:
                kills[phase(project)] += 1
        assert products(project.run) == unbroken
    print(dict(kills))
