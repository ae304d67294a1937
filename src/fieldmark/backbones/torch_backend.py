"""Runs the backbone on a GPU in half precision, with the views of many photos batched by stage."""

from collections.abc import Callable, Iterable, Iterator
from functools import cache, cached_property

import numpy as np
import safetensors.torch
import torch
from torch import Tensor
from torch.nn import functional

from fieldmark.backbones.base import Backbone
from fieldmark.backbones.batching import DynamicBatcher
from fieldmark.backbones.registry import LAYER_NORM_EPSILON, Checkpoint, fetch_weights_file
from fieldmark.backbones.remote import BackboneServer, RemoteBackbone
from fieldmark.errors import BackboneError
from fieldmark.utils.arrays import Array
from fieldmark.utils.cache import compute_digest
from fieldmark.utils.parallel import map_in_processes

MAX_BATCH_TOKENS = 16_384  # small enough for a GPU with 4 GB


class TorchBackbone(Backbone):
    """The backbone on a torch `device`, with weights and activations of `dtype`."""

    def __init__(
        self, checkpoint: Checkpoint, device: str, dtype: torch.dtype = torch.float16
    ) -> None:
        self.checkpoint, spec = checkpoint, checkpoint.spec
        self.cache_key = compute_digest(
            checkpoint, "torch", str(dtype), checkpoint.stem_block_count
        )
        self.device, self._dtype = device, dtype
        weights = safetensors.torch.load_file(fetch_weights_file(checkpoint))
        self._weights = {name: weight.to(device, dtype) for name, weight in weights.items()}
        self._mean, self._std = torch.tensor(np.stack(spec.get_pixel_statistics()), device=device)
        self._get_positions = cache(self._resample_positions)
        self._stem_batcher = DynamicBatcher(
            self._run_stem_batch, len, MAX_BATCH_TOKENS * spec.patch_size**2 * 3
        )
        self._trunk_batcher = DynamicBatcher(
            self._run_trunk_batch, lambda _: None, MAX_BATCH_TOKENS * checkpoint.embed_dim
        )
        # A GPU that torch has no kernels for fails only at the first forward pass.
        self.encode_pixels(np.zeros((spec.patch_size, spec.patch_size, 3), np.uint8))

    def __reduce__(self) -> tuple[object, ...]:
        """Unpickle in a worker process as a client of this backbone."""
        server = self._server
        return RemoteBackbone, (self.checkpoint, self.cache_key, server.address, server.authkey)

    def run_stem(self, pixels: Array) -> Array:
        return _call_batcher(self._stem_batcher, pixels).copy()  # a slice would retain its batch

    def run_trunk(self, hidden: Array) -> tuple[Array, Array]:
        tokens, attention = _call_batcher(self._trunk_batcher, hidden)
        return tokens.copy(), attention.copy()

    def map[Item, Output](
        self, function: Callable[[Item], Output], items: Iterable[Item]
    ) -> Iterator[Output]:
        """Decoding and the small models hold the GIL, so they run in worker processes."""
        return map_in_processes(function, items)

    @cached_property
    def _server(self) -> BackboneServer:
        return BackboneServer(self)

    @torch.inference_mode()
    def _run_stem_batch(self, crops: list[Array]) -> list[Array]:
        """The crops have one size."""
        weights, layer = self._weights, "embeddings.patch_embeddings.projection"
        pixels = torch.from_numpy(np.stack(crops)).to(self.device)
        normalized = ((pixels - self._mean) / self._std).permute(0, 3, 1, 2).to(self._dtype)
        kernel, bias = weights[f"{layer}.weight"], weights[f"{layer}.bias"]
        grid = functional.conv2d(normalized, kernel, bias, self.checkpoint.spec.patch_size)
        cls_tokens = weights["embeddings.cls_token"].expand(len(crops), -1, -1)
        hidden = torch.cat([cls_tokens, grid.flatten(2).transpose(1, 2)], dim=1)
        hidden += self._get_positions(grid.shape[-1])
        for index in range(self.checkpoint.stem_block_count):
            hidden, _, _ = self._apply_block(hidden, index, None)
        return list(hidden.float().cpu().numpy())

    @torch.inference_mode()
    def _run_trunk_batch(self, sequences: list[Array]) -> list[tuple[Array, Array]]:
        """The sequences are padded to one length, and the padding is masked."""
        lengths, checkpoint = np.array(list(map(len, sequences))), self.checkpoint
        is_token = torch.from_numpy(np.arange(lengths.max()) < lengths[:, None]).to(self.device)
        rows = torch.from_numpy(np.concatenate(sequences)).to(self.device, self._dtype)
        hidden = rows.new_zeros(*is_token.shape, checkpoint.embed_dim)
        hidden[is_token], mask = rows, is_token[:, None, None]
        for index in range(checkpoint.stem_block_count, checkpoint.block_count):
            hidden, query, key = self._apply_block(hidden, index, mask)
        logits = query[:, :, :1].float() * query.shape[-1] ** -0.5 @ key.transpose(2, 3).float()
        attention = logits.masked_fill(~mask, -torch.inf).softmax(dim=-1).mean(dim=(1, 2))
        token_rows, attention_rows = (
            np.split(output[is_token].float().cpu().numpy(), lengths.cumsum()[:-1])
            for output in (self._apply_layer_norm(hidden, "layernorm"), attention)
        )
        return list(zip(token_rows, attention_rows, strict=True))

    def _apply_block(
        self, hidden: Tensor, index: int, mask: Tensor | None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return a transformer block's output, and its queries and keys."""
        block, weights = f"encoder.layer.{index}", self._weights
        normalized = self._apply_layer_norm(hidden, f"{block}.norm1")
        query, key, value = (
            self._apply_linear(normalized, f"{block}.attention.attention.{projection}")
            .view(*hidden.shape[:2], self.checkpoint.head_count, -1)
            .transpose(1, 2)
            for projection in ("query", "key", "value")
        )
        heads = functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2)
        update = self._apply_linear(heads.flatten(2), f"{block}.attention.output.dense")
        hidden = torch.addcmul(hidden, update, weights[f"{block}.layer_scale1.lambda1"])
        normalized = self._apply_layer_norm(hidden, f"{block}.norm2")
        expanded = functional.gelu(self._apply_linear(normalized, f"{block}.mlp.fc1"))
        update = self._apply_linear(expanded, f"{block}.mlp.fc2")
        return torch.addcmul(hidden, update, weights[f"{block}.layer_scale2.lambda1"]), query, key

    def _apply_linear(self, hidden: Tensor, layer: str) -> Tensor:
        weight, bias = self._weights[f"{layer}.weight"], self._weights[f"{layer}.bias"]
        return functional.linear(hidden, weight, bias)

    def _apply_layer_norm(self, hidden: Tensor, layer: str) -> Tensor:
        scale, bias = self._weights[f"{layer}.weight"], self._weights[f"{layer}.bias"]
        return functional.layer_norm(hidden, scale.shape, scale, bias, LAYER_NORM_EPSILON)

    def _resample_positions(self, grid_size: int) -> Tensor:
        """Return the (1 + grid_size**2, embed_dim) position embeddings."""
        positions = self._weights["embeddings.position_embeddings"][0]
        old_size = round((len(positions) - 1) ** 0.5)
        grid = positions[1:].T.reshape(1, -1, old_size, old_size).float()
        resized = functional.interpolate(grid, grid_size, mode="bicubic")[0].flatten(1).T
        return torch.cat([positions[:1], resized.to(self._dtype)])


def _call_batcher[Output](batcher: DynamicBatcher[Output], array: Array) -> Output:
    try:
        return batcher(array)
    except torch.OutOfMemoryError as error:
        raise BackboneError(
            'The GPU is out of memory. Close other programs that use it, or pass `device="cpu"`.'
        ) from error
