"""Times the steps of several programs in turn, so that a machine whose speed wanders treats them alike."""

import contextlib
import os
import signal
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Stepper:
    command: Sequence[Any]
    environment: dict[str, str]
    steps: Path  # gains a line for each step; the program's output goes there if `prints_steps`
    prints_steps: bool = False

    def done(self) -> int:
        return self.steps.read_bytes().count(b"\n") if self.steps.exists() else 0


def alternate(sides: dict[str, Stepper], steps: int) -> dict[str, list[float]]:
    """The seconds of each side's steps. While one takes a step the others are suspended, and keep their memory."""
    seconds: dict[str, list[float]] = {name: [] for name in sides}
    processes: dict[str, subprocess.Popen[bytes]] = {}
    with contextlib.ExitStack() as stack:
        log = stack.enter_context(tempfile.TemporaryFile("w+"))
        for step in range(steps):
            for name, side in sides.items():
                start = time.perf_counter()
                if step == 0:
                    output = stack.enter_context(side.steps.open("w")) if side.prints_steps else log
                    command, environment = [*map(str, side.command)], os.environ | side.environment
                    processes[name] = subprocess.Popen(command, stdout=output, stderr=log, env=environment)
                    stack.enter_context(processes[name])
                    stack.callback(processes[name].kill)
                processes[name].send_signal(signal.SIGCONT)
                while side.done() <= step:
                    if processes[name].poll() is not None and side.done() <= step:
                        log.seek(0)
                        raise RuntimeError(f"{name} ended after {step} steps:\n{log.read()}")
                    time.sleep(0.005)
                processes[name].send_signal(signal.SIGSTOP)
                seconds[name].append(time.perf_counter() - start)
    return seconds
