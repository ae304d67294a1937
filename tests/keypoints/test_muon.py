import pytest
import torch

from fieldmark.keypoints.muon import Muon


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
def test_updates_match_those_of_torch_optim_muon(shape):
    initial, target = torch.randn(2, *shape, generator=torch.Generator().manual_seed(0))
    actual, expected = (initial.clone().requires_grad_() for _ in range(2))
    optimizers = [
        Muon([actual], 0.1, 0.1, torch.float32),
        torch.optim.Muon([expected], 0.1, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
    ]
    for matrix, optimizer in zip([actual, expected], optimizers, strict=True):
        for _ in range(10):
            optimizer.zero_grad()
            (matrix - target).square().sum().backward()
            optimizer.step()
    assert (actual - expected).norm() < 0.03 * (expected - initial).norm()
