"""Builds DINOv2 (Oquab et al. 2024) as two ONNX graphs, directly from its weights.

The stem is the patch embedding and the first blocks:
    patches: (1, patch_count, patch_size * patch_size * 3), the uint8 RGB values of each patch.
    positions: (patch_count, embed_dim), the position embeddings of the patches.
    hidden, its output: (1, 1 + patch_count, embed_dim), the class token and the patch tokens.

The trunk is the other blocks. It takes `hidden`, with any subset of the patch tokens, and outputs:
    tokens: (1, token_count, embed_dim).
    attention: (token_count,), from the class token to each token in the last block.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper
from onnx.helper import make_tensor_value_info

from fieldmark.backbones.registry import LAYER_NORM_EPSILON, Checkpoint
from fieldmark.utils.arrays import Array
from fieldmark.utils.cache import Arrays

CONTRIB_DOMAIN = "com.microsoft"  # of onnxruntime's fused operators


class _GraphBuilder:
    """Accumulates ONNX nodes. Each `add_` method returns the name of its output."""

    def __init__(
        self, weights: Arrays, weight_bits: int | None, float_layers: Sequence[str] = ()
    ) -> None:
        self.weights, self.weight_bits, self.float_layers = weights, weight_bits, float_layers
        self.nodes: list[NodeProto] = []
        self.constants: list[TensorProto] = []

    def add_node(self, operator: str, *inputs: str | Array, **attributes: Any) -> str:
        names = [value if isinstance(value, str) else self.add_constant(value) for value in inputs]
        output = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def add_constant(self, value: Array) -> str:
        self.constants.append(numpy_helper.from_array(value, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def add_layer_norm(self, tokens: str, layer: str) -> str:
        scale, bias = self.weights[f"{layer}.weight"], self.weights[f"{layer}.bias"]
        return self.add_node("LayerNormalization", tokens, scale, bias, epsilon=LAYER_NORM_EPSILON)

    def add_linear(self, tokens: str, layer: str, layer_scale: Array | float = 1.0) -> str:
        """Fold in `layer_scale`, and quantize symmetrically per output channel."""
        weight = self.weights[f"{layer}.weight"].T * layer_scale
        bias = self.weights[f"{layer}.bias"] * layer_scale
        if self.weight_bits is None or layer in self.float_layers:
            return self.add_node("Add", self.add_node("MatMul", tokens, weight), bias)
        scales = np.abs(weight).max(axis=0).clip(min=1e-20) / (2 ** (self.weight_bits - 1) - 1)
        quantized = np.rint(weight / scales).astype(np.int8)
        return self.add_node(
            "DynamicQuantizeMatMul", tokens, quantized, scales, "", bias, domain=CONTRIB_DOMAIN
        )

    def add_patch_embedding(self, pixel_mean: Array, pixel_std: Array) -> str:
        """Embed the patches in float, with normalization folded in, and prepend the class token."""
        layer = "embeddings.patch_embeddings.projection"
        kernel = self.weights[f"{layer}.weight"].transpose(0, 2, 3, 1) / pixel_std
        bias = self.weights[f"{layer}.bias"] - (kernel * pixel_mean).sum(axis=(1, 2, 3))
        pixels = self.add_node("Cast", "patches", to=TensorProto.FLOAT)
        tokens = self.add_node("MatMul", pixels, kernel.reshape(len(kernel), -1).T)
        tokens = self.add_node("Add", self.add_node("Add", tokens, bias), "positions")
        cls_position = self.weights["embeddings.position_embeddings"][:, :1]
        cls_token = self.weights["embeddings.cls_token"] + cls_position
        return self.add_node("Concat", cls_token, tokens, axis=1)

    def add_block(self, tokens: str, block: str, head_count: int) -> tuple[str, list[str]]:
        """Return a transformer block's output, and its queries, keys and values."""
        normalized = self.add_layer_norm(tokens, f"{block}.norm1")
        qkv = [
            self.add_linear(normalized, f"{block}.attention.attention.{projection}")
            for projection in ("query", "key", "value")
        ]
        hidden = self.add_node("Attention", *qkv, q_num_heads=head_count, kv_num_heads=head_count)
        layer_scale = self.weights[f"{block}.layer_scale1.lambda1"]
        hidden = self.add_linear(hidden, f"{block}.attention.output.dense", layer_scale)
        tokens = self.add_node("Add", tokens, hidden)
        hidden = self.add_linear(self.add_layer_norm(tokens, f"{block}.norm2"), f"{block}.mlp.fc1")
        layer_scale = self.weights[f"{block}.layer_scale2.lambda1"]
        hidden = self.add_linear(self.add_node("Gelu", hidden), f"{block}.mlp.fc2", layer_scale)
        return self.add_node("Add", tokens, hidden), qkv

    def add_cls_attention(self, queries: str, keys: str, head_count: int, embed_dim: int) -> str:
        """Compute the first row of the attention matrix, averaged over heads."""
        head_dim = embed_dim // head_count
        query = self.add_node("Gather", queries, np.array([0]), axis=1)
        query = self.add_node("Mul", query, np.array(head_dim**-0.5, np.float32))
        products = self.add_node("Mul", keys, query)
        products = self.add_node("Reshape", products, np.array([-1, head_count, head_dim]))
        logits = self.add_node("ReduceSum", products, np.array([2]))
        attention = self.add_node("Softmax", logits, axis=0)
        return self.add_node("ReduceMean", attention, np.array([1, 2]), keepdims=0)

    def name_output(self, value: str, name: str) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name]))

    def serialize(self, inputs: list[ValueInfoProto], outputs: list[ValueInfoProto]) -> bytes:
        model = helper.make_model(
            helper.make_graph(self.nodes, "dinov2", inputs, outputs, self.constants),
            opset_imports=[helper.make_opsetid("", 23), helper.make_opsetid(CONTRIB_DOMAIN, 1)],
            ir_version=11,
        )
        return bytes(model.SerializeToString())


def build_dinov2_graphs(
    checkpoint: Checkpoint, weights: Arrays, weight_bits: int | None
) -> tuple[bytes, bytes]:
    """Return the serialized stem and trunk, quantized to `weight_bits` unless it is None."""
    spec, head_count, embed_dim = checkpoint.spec, checkpoint.head_count, checkpoint.embed_dim
    float_layers = [f"encoder.layer.{index}.mlp.fc2" for index in spec.outlier_blocks]
    stem, trunk = (_GraphBuilder(weights, weight_bits, float_layers) for _ in range(2))
    blocks = [f"encoder.layer.{index}" for index in range(checkpoint.block_count)]

    def declare_tokens(name: str) -> ValueInfoProto:
        return make_tensor_value_info(name, TensorProto.FLOAT, [1, None, embed_dim])

    tokens = stem.add_patch_embedding(*spec.get_pixel_statistics())
    for block in blocks[: checkpoint.stem_block_count]:
        tokens, _ = stem.add_block(tokens, block, head_count)
    stem.name_output(tokens, "hidden")
    stem_inputs = [
        make_tensor_value_info("patches", TensorProto.UINT8, [1, "n", spec.patch_size**2 * 3]),
        make_tensor_value_info("positions", TensorProto.FLOAT, ["n", embed_dim]),
    ]
    tokens = "hidden"
    for block in blocks[checkpoint.stem_block_count :]:
        tokens, (queries, keys, _) = trunk.add_block(tokens, block, head_count)
    trunk.name_output(trunk.add_layer_norm(tokens, "layernorm"), "tokens")
    trunk.name_output(trunk.add_cls_attention(queries, keys, head_count, embed_dim), "attention")
    attention = make_tensor_value_info("attention", TensorProto.FLOAT, [None])
    return (
        stem.serialize(stem_inputs, [declare_tokens("hidden")]),
        trunk.serialize([declare_tokens("hidden")], [declare_tokens("tokens"), attention]),
    )


def build_overflow_graph() -> bytes:
    """Return a model that averages the largest int8 products: 1, unless the CPU overflows."""
    size = 64
    weights = {"mean.weight": np.full((size, size), 1 / size, np.float32)}
    graph = _GraphBuilder(weights | {"mean.bias": np.zeros(size, np.float32)}, weight_bits=8)
    ones = graph.add_node("Mul", "one", np.ones((size, size), np.float32))
    means = graph.add_linear(ones, "mean")
    return graph.serialize(
        [make_tensor_value_info("one", TensorProto.FLOAT, [1])],
        [make_tensor_value_info(means, TensorProto.FLOAT, [size, size])],
    )
