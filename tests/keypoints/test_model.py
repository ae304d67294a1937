import numpy as np
import pytest
import torch

from fieldmark.backbones.crops import View
from fieldmark.config import ACCURATE, FAST, PAPER
from fieldmark.datasets.records import Annotation
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.keypoints.dataset import build_target, select_recipe
from fieldmark.keypoints.model import (
    NETWORKS,
    KeypointNetwork,
    RegressionNetwork,
    compute_regression_loss,
)


def test_the_loss_is_equations_1_and_2():
    loss = compute_regression_loss(
        true_points=torch.tensor([[[0.5, 0.5], [0, 0]]]),
        true_visibility=torch.tensor([[1.0, 0]]),
        points=torch.tensor([[[0.8, 0.1], [9, 9]]]),
        visibility=torch.tensor([[0.9, 0.2]]),
    )
    assert loss.item() == pytest.approx(0.1**2 + 0.2**2 + 0.3**2 + 0.4**2)


def test_only_the_paper_preset_trains_by_regression():
    classes = [NETWORKS[select_recipe(preset).network] for preset in (FAST, ACCURATE, PAPER)]
    assert classes == [KeypointNetwork, KeypointNetwork, RegressionNetwork]


@pytest.mark.parametrize("network_class", [KeypointNetwork, RegressionNetwork])
def test_a_hidden_keypoint_has_only_a_visibility_loss_and_an_unlabeled_one_none(network_class):
    box, points = np.array([0.0, 0, 80, 80]), np.array([[20.0, 20], [0, 0], [0, 0]])
    visible, labeled = np.array([True, False, False]), np.array([True, True, False])
    skeleton = Skeleton(["a", "b", "c"], [0, 1, 2])
    target = build_target(View(box, 4), Annotation(box, points, visible, labeled), skeleton)
    network = network_class(16, 3)
    outputs = network.compute_head_outputs(torch.ones(1, 4, 4, 16))

    loss = network.compute_loss(outputs, [target])

    logit_gradient, x_gradient = torch.autograd.grad(loss, [outputs.visibility_logits, outputs.x])
    assert logit_gradient.sign().tolist() == [[-1, 1, 0]]
    assert x_gradient.abs().sum(dim=-1).sign().tolist() == [[1, 0, 0]]


@pytest.mark.parametrize("network_class", [KeypointNetwork, RegressionNetwork])
def test_the_loss_is_computed_on_the_device_of_the_network(network_class):
    """Like a GPU, torch's meta device rejects any operand that was created on the CPU."""
    box, all_true = np.array([0.0, 0, 80, 80]), np.ones(2, bool)
    annotation = Annotation(box, np.full((2, 2), 20.0), all_true, all_true)
    target = build_target(View(box, 4), annotation, Skeleton(["a", "b"], [0, 1]))
    network = network_class(16, 2).to("meta")
    outputs = network.compute_head_outputs(torch.ones(1, 4, 4, 16, device="meta"))
    assert network.compute_loss(outputs, [target]).is_meta
