"""Builds the IR of a language model for one token, at any position.

That is all there is to know of a decoder: a prompt is the same step over and over. With one token, it does
not matter whether the exporter left the batch free, or which branch of a merged decoder has a causal mask.
"""

from typing import Any

import onnx

from stolon.core.dtypes import I64
from stolon.core.errors import ModelError
from stolon.core.ports import Port
from stolon.frontend.fallback import check_operators
from stolon.frontend.model_file import ModelFile
from stolon.frontend.nodes import opsets_of
from stolon.frontend.subgraph import Frame, LoweringState
from stolon.frontend.walker import Walker
from stolon.ir import ops
from stolon.ir.assumptions import Assumptions, Undecided
from stolon.ir.graph import Builder, Graph, Value
from stolon.program.decoding import LOGITS, POSITION, Decoding, Unbatchable, need, paired_caches


class _WholeCacheWalker(Walker):
    """GroupQueryAttention drops no key that has left its window. The window's mask hides those anyway."""

    def _attribute(self, attribute: onnx.AttributeProto, frame: Frame, scope: str) -> Any:
        return 0 if attribute.name == "sliding_window_cache" else super()._attribute(attribute, frame, scope)


def lower_one_token(model: ModelFile, decoding: Decoding) -> Graph:
    """From the token and the caches before it, to its logits and the caches after it.

    Raises `Unbatchable` if the model is no such thing. Its ordinary lowering tells whether that is a fault.
    """
    signature = model.signature(counted=True)
    caches = paired_caches(signature.inputs, signature.outputs)
    ids = next((port for port in signature.inputs if port.name == "input_ids"), None)
    outputs = [LOGITS, *filter(None, caches.values())]
    if not (ids and caches and len(outputs) > len(caches) and LOGITS in (x.name for x in signature.outputs)):
        raise Unbatchable("it lacks a decoder's inputs or outputs")
    need(not signature.counter, "it draws random numbers")
    need(not check_operators(model.proto), "an operator has no kernel")
    walker = _WholeCacheWalker(model, Assumptions(), LoweringState())
    builder, graph = walker.builder, model.proto.graph
    longest = min(decoding.context_length, 2**31 - 1)  # models count positions in int32
    builder.assume.require_at_most(POSITION + 1, longest, "the text passes the context")
    frame = walker.enter(graph, Frame(opsets_of(model.proto)))
    feeds = _feeds(builder)
    for port in caches:
        sizes = decoding.cache_sizes(port, ids)
        feeds[port.name] = builder.input(port.dtype, tuple(POSITION if x is None else x for x in sizes))
    for port in signature.inputs:
        if (feed := feeds.get(port.name)) and port.shape == () and feed.shape == (1,):
            feed = ops.reshape(feed, ())
        if not (feed and _takes(port, feed)):
            raise Unbatchable(f"{port.name!r}, a {port}, does not suit a single token")
        frame.names[port.name] = ops.cast(feed, port.dtype)
    try:
        results = walker.nodes(graph.node, outputs, frame, "")
    except (Undecided, ModelError) as error:
        raise Unbatchable(str(error) or "a size or a branch depends on values") from error
    tensors = [result for result in results if isinstance(result, Value)]
    need(tensors == results, "an output is no tensor")
    return builder.finish(tensors)


def _feeds(builder: Builder) -> dict[str, Value]:
    return {
        "input_ids": builder.input(I64, (1, 1)),
        "attention_mask": ops.full(builder, (1, POSITION + 1), 1, I64),
        "position_ids": ops.reshape(builder.sizes(POSITION), (1, 1)),
        "cache_position": builder.sizes([POSITION]),
        "use_cache_branch": builder.constant([True]),
        "num_logits_to_keep": builder.constant([1], I64),
    }


def _takes(port: Port, feed: Value) -> bool:
    if port.containers or port.shape is None or len(port.shape) != feed.rank:
        return False
    return all(size == own for size, own in zip(port.shape, feed.shape, strict=True) if isinstance(size, int))
