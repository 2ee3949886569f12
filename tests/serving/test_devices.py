"""The GPU that training takes, with the targets that torch's wheels really have."""

import pytest
import torch

from pathembed.errors import DeviceError
from pathembed.serving.devices import torch_device
from pathembed.training import processes
from tests.support.fake_gpus import A100, B300, P100, T4, V100

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
CUDA_12_8 = "sm_70 sm_75 sm_80 sm_86 sm_90 sm_100 sm_120"
CUDA_12_6 = "sm_50 sm_60 sm_70 sm_75 sm_80 sm_86 sm_90"


def install(monkeypatch, gpu, targets):
    answers = {
        "is_available": True,
        "device_count": 1,
        "get_device_capability": gpu.capability,
        "get_device_name": gpu.name,
        "get_arch_list": targets.split(),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(torch.cuda, name, lambda *_, answer=answer: answer)


@pytest.mark.parametrize(
    ("gpu", "targets"),
    [
        (T4, CUDA_13),
        (B300, CUDA_13),
        (V100, CUDA_12_8),
        (P100, CUDA_12_6),
        (B300, "sm_80 compute_90"),
        (A100, "gfx90a gfx942"),
    ],
)
def test_a_gpu_with_kernels_is_taken(monkeypatch, gpu, targets):
    install(monkeypatch, gpu, targets)
    assert torch_device("auto") == torch.device("cuda", 0)


@pytest.mark.parametrize(
    ("gpu", "targets", "cure"),
    [
        (V100, CUDA_13, "torch==2.10.0 "),
        (P100, CUDA_13, "torch==2.10.0+cu126"),
        (P100, CUDA_12_8, "torch==2.10.0+cu126"),
        (B300, CUDA_12_6, "--upgrade torch"),
        (B300, "sm_90 sm_100a", "--upgrade torch"),
    ],
)
def test_a_gpu_without_kernels_is_never_trained_on(monkeypatch, caplog, gpu, targets, cure):
    install(monkeypatch, gpu, targets)
    assert torch_device("auto") == torch.device("cpu")
    with pytest.raises(DeviceError, match="no kernels in torch") as refusal:
        torch_device("cuda")
    assert all(cure in text and gpu.name in text for text in (caplog.text, str(refusal.value)))
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(DeviceError, match="no kernels in torch"):
        processes.choose_device("auto")
