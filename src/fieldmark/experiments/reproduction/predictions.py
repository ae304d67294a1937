"""Cached keypoint predictions of each photo's proposals, which each experiment aggregates anew."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from fieldmark.backbones.crops import View, make_whole_view
from fieldmark.backbones.devices import load_backbone
from fieldmark.backbones.feature_cache import CachedPhoto
from fieldmark.config import ConsensusMethod, ConsensusThresholds, ProposalConfig
from fieldmark.datasets.records import Annotation, Entry
from fieldmark.datasets.skeleton import Skeleton
from fieldmark.errors import CollectionError, PhotoError
from fieldmark.evaluation.metrics import AnnotatedPrediction
from fieldmark.guide.guide import Guide
from fieldmark.inference.pipeline import InstanceFeatures
from fieldmark.inference.reporting import build_keypoint_records
from fieldmark.keypoints.consensus import (
    Pose,
    ProposalPredictions,
    aggregate_proposals,
    compute_body_box,
    predict_proposals,
)
from fieldmark.keypoints.proposals import compute_edge_boxes, select_proposals
from fieldmark.media.image import Photo, compute_photo_id, read_photo_bytes
from fieldmark.regions.localization import build_keypoint_region
from fieldmark.results import Subject
from fieldmark.storage import guide_files
from fieldmark.utils.arrays import Array
from fieldmark.utils.boxes import Box, get_image_box, round_box
from fieldmark.utils.cache import Arrays, compute_digest, load_or_compute
from fieldmark.utils.parallel import ordered_map
from fieldmark.utils.progress import log, track_progress

BoxAndPose = tuple[Box, Pose]


@dataclass(frozen=True)
class PhotoPredictions:
    """One annotated photo, and the keypoint predictions of three sets of proposals in it."""

    entry: Entry
    annotation: Annotation
    photo_id: str
    size: tuple[int, int]
    edge_boxes: Array  # all of them, in rank order
    without_box: ProposalPredictions  # of the top Edge Boxes, in rank order
    with_box: ProposalPredictions  # of the Edge Boxes that the ground-truth box selects
    box_only: ProposalPredictions  # of the ground-truth box itself

    def localize_without_box(
        self,
        thresholds: ConsensusThresholds,
        method: ConsensusMethod = "medoid-shift",
        proposal_count: int | None = None,
    ) -> BoxAndPose:
        """Aggregate the top `proposal_count` proposals, and derive the body box from the pose."""
        pose = aggregate_proposals(self.without_box[:proposal_count], thresholds, method, self.size)
        return compute_body_box(pose, self.edge_boxes), pose

    def localize_with_box(
        self,
        thresholds: ConsensusThresholds,
        method: ConsensusMethod = "medoid-shift",
        box_only: bool = False,
    ) -> BoxAndPose:
        """Aggregate the proposals that the ground-truth box selects, or only that box."""
        predictions = self.box_only if box_only else self.with_box
        pose = aggregate_proposals(predictions, thresholds, method, self.size)
        return self.annotation.clip_box(self.size), pose

    def get_ground_truth(self) -> BoxAndPose:
        """Return the annotated box and pose."""
        return self.annotation.clip_box(self.size), Pose.from_annotation(self.annotation)

    def build_pair(self, guide: Guide, box: Box, pose: Pose) -> AnnotatedPrediction:
        """Pair the annotation with an unclassified subject, which needs no backbone pass."""
        view = View(get_image_box(self.size), 1)
        regions = {
            region.name: build_keypoint_region(pose, region.keypoints, view)
            for region in guide.manifest.regions
            if region.keypoints
        }
        return self.annotation, Subject(
            box=round_box(box),
            known=False,
            novelty=1,
            candidates=[],
            keypoints=build_keypoint_records(pose, guide.manifest.keypoints),
            regions={
                name: round_box(region.box) for name, region in regions.items() if region.is_present
            },
        )

    def extract_features(self, guide: Guide, box: Box, pose: Pose) -> InstanceFeatures:
        """Embed the parts at `box` and `pose`, through the feature cache."""
        photo = CachedPhoto(load_backbone(), self.entry.path, self.photo_id)
        return guide.identifier.pipeline.extract_at_pose(self.size, photo.encode, box, pose)


Localize = Callable[[PhotoPredictions], BoxAndPose]


@dataclass(frozen=True)
class SamplePredictions:
    """A guide of the `paper` preset, and its predictions on a sample of photos."""

    guide: Guide
    skeleton: Skeleton
    photos: Sequence[PhotoPredictions]

    @property
    def config(self) -> ProposalConfig:
        """The guide's proposal settings."""
        return _get_proposal_config(self.guide)

    def build_pairs(self, localize: Localize) -> list[AnnotatedPrediction]:
        """Pair each photo's annotation with the prediction of `localize`."""
        return list(
            ordered_map(lambda photo: photo.build_pair(self.guide, *localize(photo)), self.photos)
        )


def predict_photos(guide: Guide, entries: Sequence[Entry]) -> list[PhotoPredictions]:
    """Load or compute the predictions for `entries`. Log and skip unreadable photos."""

    def try_predict(entry: Entry) -> PhotoPredictions | None:
        try:
            return _predict_photo(guide, entry)
        except PhotoError as error:
            log.warning("Skipped %s: %s.", entry.name, error)
            return None

    outcomes = track_progress(ordered_map(try_predict, entries), "Predicting", len(entries))
    if not (photos := list(filter(None, outcomes))):
        raise CollectionError("None of the sampled photos can be read. Check the files.")
    return photos


def _get_proposal_config(guide: Guide) -> ProposalConfig:
    config = guide.manifest.preset.proposals
    assert config, "the guide has the paper preset"
    return config


def _predict_photo(guide: Guide, entry: Entry) -> PhotoPredictions:
    annotation, config = entry.annotation, _get_proposal_config(guide)
    predictor, backbone = guide.identifier.pipeline.keypoint_predictor, load_backbone()
    assert annotation
    assert predictor
    content = read_photo_bytes(entry.path)

    def compute_arrays() -> Arrays:
        photo = Photo(content)
        encode, true_box = partial(backbone.encode, photo), annotation.clip_box(photo.size)
        scene = encode(make_whole_view(photo.size, guide.manifest.preset))
        edge_boxes = compute_edge_boxes(photo, scene.attention)
        groups = [
            select_proposals(edge_boxes, photo.size, None)[: config.count],
            select_proposals(edge_boxes, photo.size, true_box),
            true_box[None],
        ]
        unique_boxes, inverse = np.unique(np.vstack(groups), axis=0, return_inverse=True)
        predictions = predict_proposals(unique_boxes, config.grid_size, encode, predictor)[inverse]
        return {  # the keys of existing cache entries
            "size": np.array(photo.size),
            "ranked": edge_boxes,
            "ends": np.cumsum([len(group) for group in groups]),
            "boxes": predictions.boxes,
            "points": predictions.points,
            "visibility": predictions.visibility,
        }

    network = guide.manifest.files[guide_files.KEYPOINT_NETWORK_FILE]
    key = compute_digest(backbone.cache_key, network, config, content, annotation.box.tolist())
    arrays = load_or_compute("votes", key, compute_arrays)
    predictions = ProposalPredictions(arrays["boxes"], arrays["points"], arrays["visibility"])
    (first_end, second_end, _), (width, height) = arrays["ends"], arrays["size"].tolist()
    return PhotoPredictions(
        entry,
        annotation,
        compute_photo_id(content),
        (width, height),
        edge_boxes=arrays["ranked"],
        without_box=predictions[:first_end],
        with_box=predictions[first_end:second_end],
        box_only=predictions[second_end:],
    )
