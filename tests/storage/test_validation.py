"""Validation of a guide's keypoint network."""

from contextlib import suppress

import numpy as np
import onnx
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from onnx import helper, numpy_helper

from fieldmark import GuideError
from fieldmark.backbones.base import Tokens
from fieldmark.backbones.crops import View
from fieldmark.config import PRESETS
from fieldmark.keypoints.model import KeypointNetwork, RegressionNetwork
from fieldmark.keypoints.predictor import KeypointPredictor
from fieldmark.keypoints.training import _export_onnx
from fieldmark.storage import guide_files, validation

KEYPOINT_NAMES = ["beak", "crown", "tail"]


def export_network(network_class):
    torch.manual_seed(0)
    return _export_onnx(network_class(384, len(KEYPOINT_NAMES)).eval(), torch.zeros(1, 6, 6, 384))


@pytest.fixture(scope="module")
def network():
    return export_network(KeypointNetwork)


@pytest.fixture(scope="module")
def round_trip(finch_guide, tmp_path_factory):
    """Return a function that stores a network under a valid checksum, and reads it back."""

    def write_and_read(model, **changes):
        directory = tmp_path_factory.mktemp("network")
        files = guide_files.write_data_files(directory, {guide_files.KEYPOINT_NETWORK_FILE: model})
        update = {"files": files, "keypoints": KEYPOINT_NAMES, **changes}
        manifest = finch_guide.manifest.model_copy(update=update)
        return guide_files.read_verified_file(
            directory, manifest, guide_files.KEYPOINT_NETWORK_FILE
        )

    return write_and_read


def find_node(model, operator):
    return next(node for node in model.graph.node if node.op_type == operator)


def make_data_external(tensor):
    tensor.ClearField("raw_data")
    tensor.data_location = onnx.TensorProto.EXTERNAL
    tensor.external_data.add(key="location", value="outside")


def add_subgraph(model):
    body = helper.make_graph([], "body", [], [])
    find_node(model, "Add").attribute.append(helper.make_attribute("body", body))


def fill_weights_with_nan(model):
    weights = model.graph.initializer[0]
    weights.raw_data = (numpy_helper.to_array(weights) * np.nan).tobytes()


def test_both_exported_networks_pass_for_their_own_preset(round_trip, network):
    assert round_trip(network) == network
    regressor = export_network(RegressionNetwork)
    assert round_trip(regressor, preset=PRESETS["paper"]) == regressor
    with pytest.raises(GuideError, match="does not run"):
        round_trip(regressor)


def test_a_pass_is_cached_per_keypoint_count(round_trip, network, monkeypatch):
    round_trip(network)
    with pytest.raises(GuideError, match="does not fit"):
        round_trip(network, keypoints=KEYPOINT_NAMES[1:])
    monkeypatch.delattr(validation, "_check_graph")
    assert round_trip(network) == network


def test_validation_runs_without_a_usable_cache(round_trip, network, monkeypatch):
    monkeypatch.setenv("FIELDMARK_CACHE_LIMIT", "lots")
    assert round_trip(network) == network
    with pytest.raises(GuideError, match="not ONNX"):
        round_trip(b"junk")


@pytest.mark.parametrize(
    ("modify", "cause"),
    [
        (lambda model: make_data_external(model.graph.initializer[0]), "external_data"),
        (
            lambda model: make_data_external(find_node(model, "Constant").attribute[0].t),
            "external_data",
        ),
        (lambda model: model.graph.sparse_initializer.add(), "sparse_initializer"),
        (lambda model: model.functions.add(name="Add"), "functions"),
        (lambda model: setattr(find_node(model, "Gelu"), "domain", "com.microsoft"), "domain"),
        (lambda model: setattr(find_node(model, "Add"), "op_type", "Loop"), "'Loop'"),
        (add_subgraph, r"AttributeProto\.g "),
        (lambda model: model.graph.output.pop(), "does not run"),
        (lambda model: setattr(model.graph.input[0], "name", "other"), "does not run"),
        (fill_weights_with_nan, "not finite"),
    ],
)
def test_anything_but_arithmetic_on_tokens_is_rejected(round_trip, network, modify, cause):
    modify(model := onnx.load_from_string(network))
    with pytest.raises(GuideError, match=f"is damaged: keypoints.*{cause}"):
        round_trip(model.SerializeToString())


@settings(max_examples=15)  # each starts an ONNX Runtime session
@given(st.data())
def test_corrupt_bytes_raise_only_a_guide_error(round_trip, network, data):
    content = bytearray(network)
    content[data.draw(st.integers(0, 30_000))] = data.draw(st.integers(0, 255))  # in the node list
    with suppress(GuideError):
        round_trip(bytes(content))


@pytest.mark.parametrize("grid", [np.full((6, 6, 384), np.nan), np.zeros((6, 6, 5))])
def test_a_network_that_fails_on_a_photo_is_a_guide_error(network, grid):
    tokens = Tokens(View(np.array([0.0, 0, 84, 84]), 6), None, grid.astype(np.float32), None)
    with pytest.raises(GuideError, match="keypoint network fails"):
        KeypointPredictor(network).predict_view(tokens)
