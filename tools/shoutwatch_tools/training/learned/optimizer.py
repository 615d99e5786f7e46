"""Muon (Jordan et al., 2024) for matrices, and AdamW for all other parameters.

`torch.optim.Muon` always computes in bfloat16, which is 46 times slower on a CPU without it.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from shoutwatch_tools.models.learned.network import get_compute_dtype

MOMENTUM = 0.95
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.775, 2.0315)
NEWTON_SCHULZ_STEPS = 5
UPDATE_RMS = 0.2  # about that of AdamW, so that one learning rate serves both


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], lr: float, weight_decay: float) -> None:
        super().__init__(matrices, {"lr": lr, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:
        (group,) = self.param_groups
        for matrix in group["params"]:
            state = self.state[matrix]
            if not state:
                state["momentum"] = torch.zeros_like(matrix)
            momentum = state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
            update = _orthogonalize_matrix(matrix.grad.lerp(momentum, MOMENTUM))
            matrix.mul_(1 - group["lr"] * group["weight_decay"])
            matrix.add_(update, alpha=-group["lr"] * UPDATE_RMS * max(matrix.shape) ** 0.5)


def create_optimizers(
    network: nn.Module, learning_rate: float, weight_decay: float
) -> list[torch.optim.Optimizer]:
    """Return Muon for the parameters of `network` named `matrix`, and AdamW for the rest."""
    trainable = [(name, p) for name, p in network.named_parameters() if p.requires_grad]
    matrices = [p for name, p in trainable if name.endswith("matrix")]
    others = [p for name, p in trainable if not name.endswith("matrix")]
    return [
        Muon(matrices, learning_rate, weight_decay),
        torch.optim.AdamW(others, learning_rate, fused=True),
    ]


def _orthogonalize_matrix(matrix: Tensor) -> Tensor:
    """Move every singular value of `matrix` near to 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize_matrix(matrix.T).T
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    x = (matrix / matrix.norm().clamp(1e-7)).to(get_compute_dtype(matrix.device))
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
