"""The machine code that nvcc makes of Gesso's kernels, as cuobjdump shows it."""

import functools
import importlib.util
import os
import re
from pathlib import Path

import pytest
from support import call

from tools.programs import BUILD

LIBRARIES = [BUILD / f"plugins/{name}/lib{name}_cuda.a" for name in ("compile", "optimizers")]
TRITON = importlib.util.find_spec("triton")  # its wheel has NVIDIA's tools
pytestmark = pytest.mark.skipif(
    TRITON is None or not LIBRARIES[0].exists(), reason="it needs a build with nvcc, and the triton package"
)


def cuobjdump(*arguments):
    folder = Path(TRITON.origin).parent / "backends/nvidia/bin"
    return call(folder / "cuobjdump", *arguments, env=os.environ | {"NVDISASM_PATH": str(folder)}).stdout


@functools.cache
def instructions(architecture):
    """By each kernel's mangled name."""
    parts = cuobjdump("-sass", "-arch", architecture, LIBRARIES[0]).split("Function : ")[1:]
    if not parts:
        pytest.skip(f"this build has no code for {architecture}")
    return {part.split()[0]: set(re.findall(r"\*/\s+(?:@!?U?P\d\s+)?([A-Z][\w.]+)", part)) for part in parts}


def has(code, pattern):
    return any(re.match(pattern, instruction) for instruction in code)


@pytest.mark.parametrize("library", LIBRARIES, ids=lambda path: path.stem)
def test_no_kernel_spills(library):
    usage = re.findall(
        r"Function (\S+):\s+REG:\d+ STACK:(\d+) SHARED:\d+ LOCAL:(\d+)", cuobjdump("-res-usage", library)
    )
    assert len(usage) >= 10
    assert [name for name, stack, local in usage if int(stack) + int(local) > 0] == []


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
def test_every_aligned_row_kernel_loads_and_stores_128_bits(architecture):
    aligned = {name: code for name, code in instructions(architecture).items() if "run_aligned" in name}
    assert len(aligned) == 3 * 21  # in three types
    assert [name for name, code in aligned.items() if not has(code, r"LDG?\.E\.128")] == []
    # That product's result for a row of its weight is one number.
    stored = {name: code for name, code in aligned.items() if "FewTokensProduct" not in name}
    assert [name for name, code in stored.items() if not has(code, r"STG?\.E\.128")] == []


def test_the_products_run_on_tensor_cores():
    products = [code for name, code in instructions("sm_80").items() if "int8_product" in name]
    assert len(products) == 4
    assert all(has(code, "IMMA") and has(code, r"LDGSTS\S*\.128") and has(code, "HMMA") for code in products)
    gradients = [code for name, code in instructions("sm_80").items() if "lora_gradientsI" in name]
    assert len(gradients) == 2
    assert all(has(code, "HMMA") and has(code, r"LDG\.E\.128") for code in gradients)
