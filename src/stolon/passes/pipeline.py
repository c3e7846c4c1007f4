"""The passes, in order."""

from collections.abc import Collection

from stolon.ir.graph import Graph
from stolon.passes import quantization, requantization, simplify, slow_paths
from stolon.passes.attention import fuse_attention
from stolon.passes.rewrite import Pass, rewrite

PASSES: tuple[Pass, ...] = (
    {
        "transpose": [quantization.dequantize_after_views],
        "reshape": [quantization.dequantize_after_views],
        "gather": [quantization.dequantize_after_gather],
        "dot": [quantization.multiply_bytes, quantization.keep_blocks_packed],
        "conv": [quantization.multiply_bytes],
    },
    {
        "dequantize": [quantization.decompose_dequantize],
        "reshape": [simplify.gather_shuffled_channels, simplify.merge_reshapes],
        "transpose": [simplify.merge_transposes],
        "mul": [simplify.drop_factors_of_one],
        "div": [
            simplify.drop_factors_of_one,
            simplify.multiply_by_inverse_root,
            simplify.multiply_hard_gates,
        ],
        "pow": [simplify.expand_roots_and_inverses],
        "erf": [simplify.multiply_inside_erf],
        "conv": [simplify.fold_padding_into_conv],
        "dot": [simplify.gather_one_hot_rows],
        "add": [slow_paths.zero_negligible_biases],
    },
    {
        "dot": [fuse_attention, slow_paths.sum_single_columns],
        "conv": [slow_paths.sum_single_filters, slow_paths.lift_negligible_taps],
        "cast": [requantization.multiply_out_scales],
    },
)
# This cannot be left out: softmax has no kernel of its own.
LAST_PASS: Pass = {
    "softmax": [simplify.decompose_softmax],
    "reshape": [simplify.rename_axes_singly, simplify.merge_reshapes],
}


def simplified(graph: Graph, without: Collection[str] = ()) -> Graph:
    """With softmax still whole."""
    for rules in PASSES:
        graph = rewrite(graph, rules, without)
    return graph


def optimise(graph: Graph, without: Collection[str] = ()) -> Graph:
    return rewrite(simplified(graph, without), LAST_PASS)
