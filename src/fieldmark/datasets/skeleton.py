"""The keypoint schema of a collection: keypoint names, horizontal-flip pairs and regions."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import ClassVar

import yaml

from fieldmark.errors import CollectionError
from fieldmark.utils.text import MAX_YAML_BYTES, read_text, translate_yaml_errors

# Shih et al. 2015, section 3.3. A collection has each region for which it has every keypoint.
CUB_REGIONS = {
    "head": ["beak", "crown", "forehead", "left eye", "right eye", "nape", "throat"],
    "torso": [
        *["back", "belly", "breast", "left leg", "right leg"],
        *["left wing", "right wing", "tail", "throat"],
    ],
}
MAX_REGIONS = 12
MAX_REGION_NAME_LENGTH = 60
# Results and evaluations use these names for the whole photo and the whole subject.
RESERVED_REGION_NAMES = ("scene", "subject", "body")
DISCOVERED_REGION_PATTERN = re.compile(r"region-\d+")

_REGION_EXAMPLE = "`head: [snout, left ear, right ear]`"
_WORD_BOUNDARY = re.compile(
    r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])|(?<=\d)(?=\D)|(?<=\D)(?=\d)"
)
_SIDE_WORD = re.compile(r"left|right")
# Denotes a side only if another name differs in just that token: "lelbow" does, "lip" does not.
_POSSIBLE_SIDE = re.compile(r"left|right|\b[lr]|[lr]\b")
# Denotes a side even without a counterpart. The two-letter codes are limbs, as in "LF paw".
_CERTAIN_SIDE = re.compile(
    r"\b(left|right)|(?<!\bc)left\b|(?<!\bb)(?<!\bup)right\b|\b([lr][fhb]?|[fhb][lr])\b"
)
_OPPOSITE_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


@dataclass(frozen=True)
class Skeleton:
    """Keypoint names, their permutation under a horizontal flip, and their regions."""

    cache_name: ClassVar[str] = "Anatomy"

    keypoint_names: list[str] = field(metadata={"alias": "keypoints"})
    # The index of each keypoint in the flipped image, or None if the pairs are unknown.
    flip_indices: list[int] | None = field(metadata={"alias": "mirror"})
    # Keypoint indices by region name. The first region gets the close-up view.
    regions: dict[str, list[int]] = field(default_factory=dict)


def infer_skeleton(names: list[str]) -> Skeleton:
    """Return the skeleton with the flip pairs and regions that the keypoint names imply."""
    regions = {
        region: [names.index(name) for name in members]
        for region, members in CUB_REGIONS.items()
        if set(members) <= set(names)
    }
    return Skeleton(names, infer_flip_indices(names), regions)


def infer_flip_indices(names: list[str]) -> list[int] | None:
    """Pair the keypoints whose names differ only in "left" and "right", or in "l" and "r".

    Returns:
        The index of each keypoint's counterpart. None if a side lacks its counterpart, or if no
        name has a side, because `eye1` and `eye2` may still be a pair.
    """
    normalized_names = [" ".join(_WORD_BOUNDARY.sub(" ", name).lower().split()) for name in names]
    indices = {name.replace(" ", ""): index for index, name in enumerate(normalized_names)}
    if len(indices) < len(names):
        return None
    flip_indices = []
    for index, name in enumerate(normalized_names):
        counterparts = {indices[other] for other in _iter_flipped_names(name) if other in indices}
        if len(counterparts) > 1 or (not counterparts and _CERTAIN_SIDE.search(name)):
            return None
        flip_indices.append(counterparts.pop() if counterparts else index)
    has_pairs = flip_indices != sorted(flip_indices)
    return flip_indices if has_pairs and is_involution(flip_indices) else None


def is_involution(permutation: list[int]) -> bool:
    """Return whether applying `permutation` twice is the identity."""
    return all(
        0 <= other < len(permutation) and permutation[other] == index
        for index, other in enumerate(permutation)
    )


def _iter_flipped_names(name: str) -> Iterator[str]:
    """Yield the possible names of a keypoint's counterpart, without spaces."""
    if _SIDE_WORD.search(name):
        yield _SIDE_WORD.sub(lambda side: _OPPOSITE_SIDE[side[0]], name).replace(" ", "")
    for side in _POSSIBLE_SIDE.finditer(name):
        yield (name[: side.start()] + _OPPOSITE_SIDE[side[0]] + name[side.end() :]).replace(" ", "")


def read_regions(path: Path, skeleton: Skeleton) -> dict[str, list[int]]:
    """Return the keypoint indices of each region of a YAML file, in file order.

    The file maps region names to keypoint names, as in `head: [snout, leftear, rightear]`.
    """
    with translate_yaml_errors(path):  # unlike `load`, keeps line numbers and duplicate keys
        document = yaml.compose(read_text(path, MAX_YAML_BYTES), yaml.BaseLoader)
    if not isinstance(document, yaml.MappingNode) or not document.value:
        raise CollectionError(
            f"{path} names no regions. Write a line for each, as in {_REGION_EXAMPLE}."
        )
    if len(document.value) > MAX_REGIONS:
        raise CollectionError(
            f"{path} has {len(document.value)} regions. Keep at most {MAX_REGIONS}."
        )
    regions: dict[str, list[int]] = {}
    for key, members in document.value:
        name = _parse_name(key, path)
        if not (name.isprintable() and 0 < len(name) <= MAX_REGION_NAME_LENGTH):
            problem = f"expected a name. Use 1 to {MAX_REGION_NAME_LENGTH} characters"
        elif _is_reserved(name.casefold()):
            problem = f"the name {name!r} is reserved. Choose another"
        elif name in regions:
            problem = f"the region {name!r} is named twice. Rename or remove one"
        elif not isinstance(members, yaml.SequenceNode):
            problem = f"{name!r} has no list of keypoints. Write it as in {_REGION_EXAMPLE}"
        else:
            indices = (_find_keypoint(node, path, skeleton) for node in members.value)
            regions[name] = list(dict.fromkeys(indices))
            if len(regions[name]) >= 2:
                continue
            problem = f"{name!r} needs two keypoints to span a box. Add some"
        raise _create_node_error(path, key, problem)
    return regions


def _is_reserved(name: str) -> bool:
    return name in RESERVED_REGION_NAMES or bool(DISCOVERED_REGION_PATTERN.fullmatch(name))


def _find_keypoint(node: yaml.Node, path: Path, skeleton: Skeleton) -> int:
    name, known_names = _parse_name(node, path), skeleton.keypoint_names
    if name in known_names:
        return known_names.index(name)
    spellings = {known.casefold(): known for known in known_names}
    if matches := get_close_matches(name[:200].casefold(), spellings, 1):
        fix = f"Write {spellings[matches[0]]!r}, if you mean that"
    else:
        fix = f"Choose from {', '.join(map(repr, known_names[:30]))}"
    raise _create_node_error(path, node, f"the collection has no keypoint {name[:80]!r}. {fix}")


def _parse_name(node: yaml.Node, path: Path) -> str:
    if not isinstance(node, yaml.ScalarNode):
        problem = f"expected a name. Write each region as in {_REGION_EXAMPLE}"
        raise _create_node_error(path, node, problem)
    return node.value


def _create_node_error(path: Path, node: yaml.Node, message: str) -> CollectionError:
    return CollectionError(f"{path}, line {node.start_mark.line + 1}: {message}.")
