"""Converts predictions to the result records that users get."""

from dataclasses import dataclass

import numpy as np

from fieldmark.classification.priors import Checklist
from fieldmark.inference.explanations import Explainer
from fieldmark.inference.identifier import InstancePrediction
from fieldmark.keypoints.consensus import Pose
from fieldmark.results import Candidate, Keypoint, Subject
from fieldmark.storage.manifest import Manifest
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import round_box


@dataclass(frozen=True)
class ResultBuilder:
    """The output options of one call."""

    manifest: Manifest
    top: int | None = 5  # None for every class
    explain: bool = False
    checklist: Checklist | None = None
    with_parts: bool = True

    def build_subject(
        self, prediction: InstancePrediction, explainer: Explainer | None = None
    ) -> Subject:
        """Return a subject's record, with the checklist's prior applied."""
        manifest, class_prediction = self.manifest, prediction.class_prediction
        instance = prediction.instance if self.with_parts else None
        checklist, unweighted = self.checklist, class_prediction.log_probabilities
        weighted = checklist.apply_prior(unweighted) if checklist else unweighted
        ranked = np.argsort(-weighted, kind="stable")[: np.isfinite(weighted).sum()].tolist()
        explanation = None
        if self.explain and explainer and instance and len(ranked) > 1:
            explanation = explainer.explain_prediction(instance, class_prediction, *ranked[:2])
        regions = {entry.name: instance.regions[entry.id] for entry in manifest.regions if instance}
        pose = instance and instance.pose
        unweighted_first = int(unweighted.argmax())
        is_changed = unweighted_first != ranked[0]
        return Subject(
            box=round_box(prediction.box),
            score=round(prediction.candidate.score, 4) if prediction.candidate else None,
            known=class_prediction.is_known and prediction.is_subject,
            novelty=round(class_prediction.novelty, 4) if prediction.is_subject else 1,
            off_list=bool(checklist and not checklist.weights[ranked[0]]),
            without_checklist=(
                self._make_candidate(unweighted, unweighted_first) if is_changed else None
            ),
            candidates=[self._make_candidate(weighted, index) for index in ranked[: self.top]],
            keypoints=build_keypoint_records(pose, manifest.keypoints) if pose else {},
            regions={
                name: round_box(region.box) for name, region in regions.items() if region.is_present
            },
            presence={name: round(region.presence, 4) for name, region in regions.items()},
            explanation=explanation,
        )

    def _make_candidate(self, log_probabilities: Array, class_index: int) -> Candidate:
        label = self.manifest.classes[class_index].name
        return Candidate(label=label, probability=np.exp(log_probabilities[class_index]))


def build_keypoint_records(pose: Pose, names: list[str]) -> dict[str, Keypoint]:
    """Return the rounded record of each keypoint, by name."""
    columns = (
        pose.points.round(1).tolist(),
        pose.confidence.round(4).tolist(),
        pose.visible.tolist(),
    )
    return {
        name: Keypoint(x=x, y=y, confidence=confidence, visible=visible)
        for name, (x, y), confidence, visible in zip(names, *columns, strict=True)
    }
