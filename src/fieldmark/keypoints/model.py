"""The class-agnostic keypoint network and its losses (Shih et al. 2015, section 3.1).

Each patch token predicts a location and a Laplace scale for each keypoint, and a heatmap weights
those predictions. Locations are in grid coordinates, where a patch has side 1.
`compute_regression_loss` is the paper's equations 1 and 2.

The attribute names of submodules are keys in cached checkpoints and in ONNX files.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fieldmark.config import PROPOSAL_PADDING
from fieldmark.keypoints.dataset import KeypointTarget


@dataclass(frozen=True)
class KeypointNetworkConfig:
    hidden_dim: int = 128
    block_count: int = 3
    head_count: int = 4
    peak_radius: float = 1.5  # patches, within which predictions refine that of the heatmap's peak
    min_scale: float = 0.05
    # Loss weights, relative to the location loss. Chosen on held-out training photos of CUB.
    visibility_weight: int = 3
    box_weight: int = 10
    # Equations 1 and 2 see only the mean of a heatmap, and leave it blurred. This term sharpens it.
    regression_heatmap_weight: float = 0.5
    # This network is more confident than the paper's. With its logits so scaled, the paper's
    # threshold gives the paper's false visibility rate on held-out training photos of CUB.
    regression_logit_scale: float = 0.85


CONFIG = KeypointNetworkConfig()


class HeadOutputs(NamedTuple):
    log_heatmap: Tensor  # (views, keypoints, tokens)
    x: Tensor  # (views, keypoints, tokens)
    y: Tensor  # (views, keypoints, tokens)
    scale: Tensor  # (views, keypoints, tokens)
    visibility_logits: Tensor  # (views, keypoints)
    box: Tensor  # (views, 4)


class TransformerBlock(nn.Module):
    """A transformer block whose only positional information is a depthwise convolution."""

    def __init__(self, dim: int, head_count: int) -> None:
        super().__init__()
        self.head_count, self.head_dim = head_count, dim // head_count
        self.neighbours = nn.Conv2d(dim, dim, 3, padding=1, groups=dim)
        self.norm = nn.LayerNorm(dim)
        self.query = nn.Linear(dim, dim)
        self.key_value = nn.Linear(dim, 2 * dim)
        self.attention_out = nn.Linear(dim, dim)
        self.perceptron = nn.Sequential(
            nn.LayerNorm(dim), nn.Linear(dim, 2 * dim), nn.GELU(), nn.Linear(2 * dim, dim)
        )

    def forward(self, grid: Tensor) -> Tensor:
        """Transform tokens of shape (views, grid_size, grid_size, dim)."""
        grid = grid + self.neighbours(grid.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        grid = grid + self.attention_out(self._apply_attention(self.norm(grid)))
        return grid + self.perceptron(grid)

    def _apply_attention(self, grid: Tensor) -> Tensor:
        """Attend to 2 x 2 pooled tokens. It is written out, as the fused kernel is slow on CPUs."""
        view_count, head_shape = grid.shape[0], (self.head_count, self.head_dim)
        pooled = functional.avg_pool2d(grid.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        query = self.query(grid).reshape(view_count, -1, *head_shape).transpose(1, 2)
        key_value = self.key_value(pooled).reshape(view_count, -1, 2, *head_shape)
        key, value = key_value.permute(2, 0, 3, 1, 4).unbind()
        attention = (query @ (key.transpose(2, 3) * self.head_dim**-0.5)).softmax(dim=-1)
        return (attention @ value).transpose(1, 2).reshape(grid.shape)


class KeypointNetwork(nn.Module):
    """Predicts keypoints with their uncertainty, and the subject's box, from patch tokens."""

    output_names: ClassVar[tuple[str, ...]] = ("points", "errors", "visibility", "box")

    def __init__(self, embed_dim: int, keypoint_count: int) -> None:
        super().__init__()
        self.keypoint_count, dim = keypoint_count, CONFIG.hidden_dim
        self.narrow = nn.Linear(embed_dim, dim)  # the input projection
        self.place = nn.Linear(2, dim)  # the position embedding
        blocks = [TransformerBlock(dim, CONFIG.head_count) for _ in range(CONFIG.block_count)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(dim))
        # Per keypoint: heatmap, two offsets, scale and visibility. Per box edge: heatmap, offset.
        self.per_token = nn.Linear(dim, 5 * keypoint_count + 8)
        self.per_view = nn.Linear(dim, keypoint_count)

    def compute_head_outputs(self, grid: Tensor) -> HeadOutputs:
        """Return the raw outputs for tokens of shape (views, grid_size, grid_size, embed_dim)."""
        coordinates = torch.arange(grid.shape[1], device=grid.device) + 0.5
        centers = torch.stack(torch.meshgrid(coordinates, coordinates, indexing="xy"), dim=-1)
        hidden = self.narrow(grid) + self.place(4 * centers / grid.shape[1] - 2)
        hidden = self.blocks(hidden).flatten(1, 2)
        outputs = self.per_token(hidden).transpose(1, 2).float().contiguous()
        logits, dx, dy, scale, visibility, edge_logits, edge_offsets = outputs.split(
            [self.keypoint_count] * 5 + [4, 4], dim=1
        )
        x, y = centers.flatten(0, 1).unbind(dim=1)
        log_heatmap = logits.log_softmax(dim=-1)
        return HeadOutputs(
            log_heatmap,
            x + dx,
            y + dy,
            functional.softplus(scale) + CONFIG.min_scale,
            (log_heatmap.exp().detach() * visibility).sum(-1) + self.per_view(hidden.mean(dim=1)),
            (edge_logits.softmax(dim=-1) * (torch.stack([x, y, x, y]) + edge_offsets)).sum(-1),
        )

    def forward(self, grid: Tensor) -> tuple[Tensor, ...]:
        """Return each keypoint's location, expected error and visibility, and the subject's box."""
        log_heatmap, x, y, scale, visibility_logits, box = self.compute_head_outputs(grid)
        heatmap = log_heatmap.exp()
        peak_index = heatmap.argmax(dim=-1, keepdim=True)
        point_x, point_y = x.gather(-1, peak_index), y.gather(-1, peak_index)
        for _ in range(2):  # mean shift
            squared_distances = (x - point_x) ** 2 + (y - point_y) ** 2
            weights = (log_heatmap - squared_distances / (2 * CONFIG.peak_radius**2)).softmax(-1)
            point_x = (weights * x).sum(-1, keepdim=True)
            point_y = (weights * y).sum(-1, keepdim=True)
        error = (heatmap * (squared_distances + 4 * scale**2).sqrt()).sum(dim=-1)
        return torch.cat([point_x, point_y], dim=-1), error, visibility_logits.sigmoid(), box

    def compute_loss(self, outputs: HeadOutputs, targets: Sequence[KeypointTarget]) -> Tensor:
        """Return the visibility, location and box losses, as one weighted sum.

        It has the form of equations 1 and 2, with likelihoods in place of squared errors, so that
        the network learns its uncertainty. A keypoint without a location has no location loss,
        and an unlabelled one has no loss.
        """
        points, has_location, visible, labelled, box, has_box = _stack_fields(
            targets, outputs, "points", "has_location", "visible", "labelled", "box", "has_box"
        )
        visibility_loss = functional.binary_cross_entropy_with_logits(
            outputs.visibility_logits, visible, labelled
        )
        location_loss = _compute_heatmap_loss(outputs, points, has_location)
        box_size = (box[:, 2:] - box[:, :2]).clamp(min=1).repeat(1, 2)
        box_loss = ((outputs.box - box).abs() / box_size * has_box[:, None]).mean()
        keypoint_loss = CONFIG.visibility_weight * visibility_loss + location_loss
        return keypoint_loss + CONFIG.box_weight * box_loss


class RegressionNetwork(KeypointNetwork):
    """The network as the paper trains it: by regression, and without uncertainty or a box."""

    output_names = ("points", "visibility")

    def forward(self, grid: Tensor) -> tuple[Tensor, ...]:
        """Return each keypoint's location, and its visibility with a rescaled logit."""
        points, _, visibility, _ = super().forward(grid)
        visible = visibility**CONFIG.regression_logit_scale
        hidden = (1 - visibility) ** CONFIG.regression_logit_scale
        return points, visible / (visible + hidden)

    def compute_loss(self, outputs: HeadOutputs, targets: Sequence[KeypointTarget]) -> Tensor:
        """Return equations 1 and 2 on the heatmap's mean, plus the heatmap's likelihood."""
        points, visible, labelled = _stack_fields(targets, outputs, "points", "visible", "labelled")
        heatmap = outputs.log_heatmap.exp()
        means = torch.stack([(heatmap * axis).sum(-1) for axis in (outputs.x, outputs.y)], dim=-1)
        box_side = heatmap.shape[-1] ** 0.5 / PROPOSAL_PADDING  # in patches
        means, visibility = means / box_side, outputs.visibility_logits.sigmoid() * labelled
        loss = compute_regression_loss(points / box_side, visible, means, visibility).mean()
        heatmap_loss = _compute_heatmap_loss(outputs, points, visible)
        return loss + CONFIG.regression_heatmap_weight * heatmap_loss


NETWORKS = {"likelihood": KeypointNetwork, "regression": RegressionNetwork}


def compute_regression_loss(
    true_points: Tensor, true_visibility: Tensor, points: Tensor, visibility: Tensor
) -> Tensor:
    """Equations 1 and 2: return each view's squared errors of visibility and of visible points.

    Points have shape (views, keypoints, 2), normalized by the box size. Visibilities have shape
    (views, keypoints).
    """
    visibility_loss = ((true_visibility - visibility) ** 2).sum(dim=-1)
    location_loss = (true_visibility * ((true_points - points) ** 2).sum(dim=-1)).sum(dim=-1)
    return visibility_loss + location_loss


def _compute_heatmap_loss(outputs: HeadOutputs, points: Tensor, mask: Tensor) -> Tensor:
    """Return the negative log-likelihood of `points` under the tokens' Laplace mixture."""
    squared_distances = (outputs.x - points[..., :1]) ** 2 + (outputs.y - points[..., 1:]) ** 2
    log_densities = -(squared_distances + 1e-4).sqrt() / outputs.scale - 2 * outputs.scale.log()
    return -((outputs.log_heatmap + log_densities).logsumexp(dim=-1) * mask).mean()


def _stack_fields(
    targets: Sequence[KeypointTarget], outputs: HeadOutputs, *names: str
) -> list[Tensor]:
    arrays = (np.array([getattr(target, name) for target in targets]) for name in names)
    return [torch.tensor(array, dtype=torch.float32, device=outputs.x.device) for array in arrays]
