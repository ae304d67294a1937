"""Runs the trained keypoint network on one view, with ONNX Runtime."""

from dataclasses import dataclass, replace

import numpy as np

from fieldmark.backbones.base import Tokens
from fieldmark.backbones.crops import View
from fieldmark.backbones.onnx_backend import open_session
from fieldmark.errors import GuideError
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import Box, Points, get_bounding_box


@dataclass(frozen=True)
class KeypointPrediction:
    """The network's outputs for one view, in pixels of the photo."""

    view: View
    points: Points  # (keypoints, 2)
    uncertainty: Array  # (keypoints,): the expected distance from the ground truth
    visibility: Array  # (keypoints,): the probability of being visible in this view
    box: Box

    @property
    def weights(self) -> Array:
        """Each keypoint's consensus weight, which falls with uncertainty and with patch size."""
        return (self.uncertainty * self.view.patch_size) ** -2

    def restrict_to(self, keypoint_indices: list[int]) -> KeypointPrediction:
        """Give all other keypoints a weight of 0, as for a close-up that is aimed at these."""
        uncertainty = np.full_like(self.uncertainty, np.inf)
        uncertainty[keypoint_indices] = self.uncertainty[keypoint_indices]
        return replace(self, uncertainty=uncertainty)


class KeypointPredictor:
    """A serialized ONNX `model`, and the keypoint permutation under mirroring if it is known."""

    def __init__(self, model: bytes, flip_indices: list[int] | None = None) -> None:
        self._session = open_session(model)
        outputs = self._session.get_outputs()
        self._output_shapes = {output.name: (1, *output.shape[1:]) for output in outputs}
        self.model, self.flip_indices = model, flip_indices

    def __reduce__(self) -> tuple[object, ...]:
        return KeypointPredictor, (self.model, self.flip_indices)

    def predict_view(self, tokens: Tokens) -> KeypointPrediction:
        """Return every output of a `KeypointNetwork`, with any mirroring undone."""
        view = tokens.view
        order = self.flip_indices if view.mirrored else slice(None)
        points, errors, visibility, box = self._run(tokens, "points", "errors", "visibility", "box")
        if errors.min() <= 0:
            raise _make_network_error("with an expected error that is not positive")
        return KeypointPrediction(
            view,
            view.to_photo(points[order]),
            errors[order] * view.patch_size,
            visibility[order],
            get_bounding_box(view.to_photo(box.reshape(2, 2))),
        )

    def predict_points(self, tokens: Tokens) -> tuple[Points, Array]:
        """Return locations and visibilities, the only outputs of a `RegressionNetwork`."""
        points, visibility = self._run(tokens, "points", "visibility")
        return tokens.view.to_photo(points), visibility

    def _run(self, tokens: Tokens, *output_names: str) -> list[Array]:
        """An untrusted network can pass validation at load time, and still fail on these tokens."""
        try:
            outputs = self._session.run(output_names, {"grid": tokens.patch_tokens[None]})
        except Exception as error:  # the runtime's errors share no other base class
            raise _make_network_error("to run") from error
        for name, output in zip(output_names, outputs, strict=True):
            if output.shape != self._output_shapes[name] or not np.isfinite(output).all():
                raise _make_network_error(f"with a wrong shape or a non-finite value in {name!r}")
        return [output[0].astype(float) for output in outputs]


def _make_network_error(cause: str) -> GuideError:
    return GuideError(
        f"The guide is damaged: its keypoint network fails {cause}. Copy it again, or rebuild it."
    )
