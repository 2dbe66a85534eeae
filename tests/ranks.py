"""What the tests of several ranks share."""

import pytest
import torch
from safetensors.torch import load_file
from support import DEVICE, column, relative_error

from tools.programs import read_metrics

# Six photographs in three buckets. An epoch is an update of five and one of a single picture.
RUN = {
    "train.steps": 3,
    "train.batch_size": 2,
    "train.global_batch": 5,
    "optimizer.name": "sgd",
    "optimizer.lr": 0.1,
    "scheduler.name": "linear",
}


def on(count, strategy="auto"):
    if DEVICE != "cpu" and torch.cuda.device_count() < count:
        pytest.skip(f"it needs {count} GPUs")
    return {"distributed.nproc": count, "distributed.strategy": strategy}


def exported(run, step):
    """The values of all that the run exported at a step."""
    files = sorted(file for file in run.glob("exports/**/*.safetensors") if f"-{step:06}" in str(file))
    assert files
    return torch.cat([tensor.flatten().float() for file in files for _, tensor in sorted(load_file(file).items())])


def assert_same_metrics(run, expected, limit=1e-4):
    ours, theirs = read_metrics(run), read_metrics(expected)
    for key in ("step", "samples", "lr"):
        assert column(ours, key) == column(theirs, key)
    for key in ("loss", "grad_norm"):
        assert column(ours, key) == pytest.approx(column(theirs, key), rel=limit)


def assert_same_change(run, expected, first=1, last=3, limit=1e-4):
    change, wanted = (exported(folder, last) - exported(folder, first) for folder in (run, expected))
    assert wanted.norm() > 0
    assert relative_error(change, wanted) < limit
