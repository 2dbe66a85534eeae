"""Gesso's own device code on emulated warps and blocks, under the address sanitizer, against the plain ops."""

import os
import subprocess

import pytest

from tools.programs import BUILD

SANITIZER = BUILD / "tests/gpu/sanitizer.txt"


def run_kernels(cases, fault=""):
    environment = {
        "LD_PRELOAD": f"{SANITIZER.read_text().strip()} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:alloc_dealloc_mismatch=0",
        "GESSO_PLUGIN_PATH": str(BUILD / "lib/mocks/warps-plugins"),
        "GESSO_TEST_DEVICE": "cpu",
        "WARPS_FAULT": fault,
    }
    command = [BUILD / "bin/gesso-unit-tests", f"--test-case=own kernels: {cases}", "--abort-after=1"]
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True, timeout=900)
    return done.returncode, done.stdout + done.stderr


def test_every_kernel_agrees_with_its_plain_version():
    status, printed = run_kernels("*")
    assert status == 0, printed
    assert "10 passed" in printed


@pytest.mark.parametrize(
    ("fault", "cases"),
    [
        ("wrong-lane", "each for rows*"),
        ("wrong-lane", "each for opt*"),
        ("no-barrier", "each for rows*"),
        ("no-barrier", "the product on tensor*"),
    ],
)
def test_a_planted_fault_shows(fault, cases):
    status, printed = run_kernels(cases, fault)
    assert status == 1
    assert "is NOT correct" in printed
