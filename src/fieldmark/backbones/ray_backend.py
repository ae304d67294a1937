"""Distributes batches of photos over a Ray cluster."""

from collections.abc import Callable, Iterable, Iterator

from fieldmark.backbones.base import Backbone
from fieldmark.utils.arrays import Array
from fieldmark.utils.parallel import connect_to_ray, map_on_cluster


class RayBackbone(Backbone):
    """Runs `map` on the cluster at `address`, and encodes single views with `local_backbone`."""

    def __init__(self, local_backbone: Backbone, address: str) -> None:
        connect_to_ray(address)  # so that a wrong address fails before any work
        self.checkpoint, self.cache_key = local_backbone.checkpoint, local_backbone.cache_key
        self._local_backbone, self._address = local_backbone, address

    def run_stem(self, pixels: Array) -> Array:
        return self._local_backbone.run_stem(pixels)

    def run_trunk(self, hidden: Array) -> tuple[Array, Array]:
        return self._local_backbone.run_trunk(hidden)

    def map[Item, Output](
        self, function: Callable[[Item], Output], items: Iterable[Item]
    ) -> Iterator[Output]:
        return map_on_cluster(function, items, self._address)
