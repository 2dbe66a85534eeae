"""`gesso doctor`, and GPUs that cannot be used."""

import pytest
import torch
from support import DEVICE, TEST_PLUGINS, refusal

from tools.programs import BUILD


def test_versions_are_those_that_pytorch_reports_and_the_kernels_run(project):
    report = project.gesso("doctor", "--device", DEVICE).stdout
    cudnn, nccl = torch.backends.cudnn.version(), ".".join(map(str, torch.cuda.nccl.version()))
    versions = [f"LibTorch {torch.__version__.split('+')[0]}", f"CUDA {torch.version.cuda}", f"NCCL {nccl}"]
    for words in (*versions, f"cuDNN {cudnn // 10000}.{cudnn // 100 % 100}", "flash", "norm_modulate", "sdxl 1."):
        assert words in report
    assert "next version" not in report


def test_bad_kernels_and_plugins_are_named_with_the_fix(project):
    report = project.gesso("doctor", "--device", DEVICE, "--plugin-dir", TEST_PLUGINS, status=1).stdout
    assert "faulty kernel for norm_modulate: its output is off" in report
    assert "No execution plans support the graph" in report
    assert "built for LibTorch 2.10.0" in next(line for line in report.splitlines() if "other_torch" in line)


def test_under_wsl(project):
    report = project.gesso(
        "doctor", "--device", "cpu", env={"WSL_DISTRO_NAME": "Debian", "HF_HOME": "/mnt/d/hub"}
    ).stdout
    assert ".wslconfig" in report
    assert "Windows drive" in next(line for line in report.splitlines() if "/mnt/d/hub" in line)


@pytest.mark.parametrize(("driver", "words"), [("0 11040", "supports CUDA 11.4"), ("803 0", "Restart the machine")])
def test_a_gpu_that_cannot_be_used_is_an_error_and_never_a_run_on_the_cpu(project, monkeypatch, driver, words):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    (project.folder / "libcuda.so.1").symlink_to(BUILD / "lib/mocks/libmock_driver.so")
    env = {"LD_LIBRARY_PATH": project.folder, "MOCK_DRIVER": driver}
    for device in ("auto", "cuda"):
        refusal(
            project.gesso("train", "--device", device, "--set", "memory.budget=1GiB", env=env, status=2),
            words,
            "--device cpu",
        )
    assert words in project.gesso("doctor", env=env, status=1).stdout
    project.gesso("plan", "--device", "auto", env=env | {"CUDA_VISIBLE_DEVICES": ""})
