"""The passes, in order."""

from collections.abc import Collection, Iterator
from itertools import islice

from stolon.ir.graph import Graph
from stolon.passes import quantization, simplify
from stolon.passes.attention import fuse_attention
from stolon.passes.rewrite import Rule, rewrite
from stolon.passes.slow_paths import sum_single_columns, sum_single_filters, zero_subnormal_biases

PASSES: tuple[tuple[Rule, ...], ...] = (
    (quantization.dequantize_after_views, quantization.dequantize_after_gather, quantization.multiply_bytes),
    (
        quantization.decompose_dequantize,
        simplify.gather_shuffled_channels,
        simplify.merge_reshapes,
        simplify.merge_transposes,
        simplify.drop_factors_of_one,
        simplify.expand_roots_and_inverses,
        simplify.multiply_by_inverse_root,
        simplify.multiply_inside_erf,
        simplify.fold_padding_into_conv,
        zero_subnormal_biases,
    ),
    (fuse_attention, sum_single_columns, sum_single_filters),
)


def stages(graph: Graph, without: Collection[str] = ()) -> Iterator[Graph]:
    """The graph after each pass. Rules can be left out by name, to find the one behind a wrong answer."""
    for rules in PASSES:
        graph = rewrite(graph, [rule for rule in rules if rule.__name__ not in without])
        yield graph
    # This cannot be left out: softmax has no kernel of its own.
    yield rewrite(graph, [simplify.decompose_softmax, simplify.merge_reshapes])


def simplified(graph: Graph, without: Collection[str] = ()) -> Graph:
    """With softmax still whole."""
    *_, last = islice(stages(graph, without), len(PASSES))
    return last


def optimise(graph: Graph, without: Collection[str] = ()) -> Graph:
    *_, last = stages(graph, without)
    return last
