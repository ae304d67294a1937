"""The Muon optimizer (Jordan et al. 2024), with a configurable dtype.

`torch.optim.Muon` always multiplies in bfloat16, which most laptop CPUs emulate slowly.
"""

import math

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
UPDATE_RMS = 0.2  # about that of AdamW, so that their learning rates are comparable


class Muon(torch.optim.Optimizer):
    """Nesterov momentum whose updates are orthogonalized in `dtype`."""

    def __init__(
        self, matrices: list[Tensor], learning_rate: float, weight_decay: float, dtype: torch.dtype
    ) -> None:
        super().__init__(matrices, {"lr": learning_rate})
        self._weight_decay, self._dtype = weight_decay, dtype
        for matrix in matrices:
            self.state[matrix]["mean"] = torch.zeros_like(matrix)  # a key in cached checkpoints

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]  # it takes no closure
        """Update every matrix from its gradient."""
        (group,) = self.param_groups
        for matrix in group["params"]:
            momentum_buffer = self.state[matrix]["mean"]
            momentum_buffer.lerp_(matrix.grad, 1 - MOMENTUM)
            update = _orthogonalize(matrix.grad.lerp(momentum_buffer, MOMENTUM).to(self._dtype))
            matrix.mul_(1 - group["lr"] * self._weight_decay)
            matrix.sub_(update, alpha=group["lr"] * UPDATE_RMS * math.sqrt(max(matrix.shape)))


def _orthogonalize(matrix: Tensor) -> Tensor:
    """Bring all singular values near 1 by Newton-Schulz iteration."""
    if len(matrix) > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    linear, cubic, quintic = NEWTON_SCHULZ_COEFFICIENTS
    matrix = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = matrix @ matrix.T
        matrix = linear * matrix + (cubic * gram + quintic * gram @ gram) @ matrix
    return matrix
