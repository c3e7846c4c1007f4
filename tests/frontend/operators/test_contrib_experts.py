"""Mixtures of experts, against ONNX Runtime."""

import numpy as np
import pytest

import stolon
from tests.helpers.contrib_nodes import agree, assert_halves_agree, model_of, normal, octets
from tests.helpers.models import assert_close, run_onnxruntime

EXPERTS, HIDDEN, INNER = 4, 32, 48
SWIGLU = 'activation_type="swiglu", swiglu_fusion=1'


def tokens(count):
    """The scores are whole numbers, so many tie."""
    return {"x": normal(1, count, HIDDEN), "r": np.round(normal(count, EXPERTS))}


def weights(width=INNER):
    return {
        "u": normal(EXPERTS, width, HIDDEN) / 5,
        "ub": normal(EXPERTS, width),
        "d": normal(EXPERTS, HIDDEN, INNER) / 7,
        "db": normal(EXPERTS, HIDDEN, seed=1),
    }


@pytest.mark.parametrize(
    ("options", "count"),
    [
        ("k=2", 2),
        ('activation_type="gelu"', 9),
        ('k=3, activation_type="silu", normalize_routing_weights=1', 9),
        (f"k=2, {SWIGLU}", 1),
        (f"k=2, {SWIGLU}, swiglu_limit=1.0, activation_alpha=1.7, activation_beta=1.0", 9),
    ],
)
def test_float_experts(run, options, count):
    width = 2 * INNER if SWIGLU in options else INNER
    agree(run, f"y = ms.MoE<{options}>(x, r, u, ub, d, db)", tokens(count), **weights(width))


def test_weights_that_are_declared_with_their_axes_exchanged(run):
    old = {"u": normal(EXPERTS, HIDDEN, INNER), "d": normal(EXPERTS, INNER, HIDDEN)}
    agree(run, 'y = ms.MoE<k=2, activation_type="identity">(x, r, u, "", d)', tokens(5), **old)


def test_an_expert_that_is_not_chosen_leaves_no_trace(run):
    feeds, constants = tokens(9), weights()
    feeds["r"][:, 2], constants["u"][2] = -9, np.nan
    agree(run, 'y = ms.MoE<k=2, activation_type="identity">(x, r, u, ub, d, db)', feeds, **constants)


def test_one_model_serves_any_number_of_tokens():
    model = model_of("y = ms.MoE<k=2>(x, r, u, ub, d, db)", tokens(1), **weights())
    with stolon.load(model) as loaded:
        for feeds in map(tokens, (7, 1, 3, 2)):
            assert_close(loaded.run(feeds).values(), run_onnxruntime(model, feeds))


@pytest.mark.parametrize(
    ("bits", "block", "more", "normalise"),
    [
        (8, 0, "", 0),
        (2, 0, ', "", "", "", uz, dz', 0),
        (4, 16, ', "", "", "", uz, dz', 1),
        (4, 16, ', "", "", "", "", "", "", shares', 0),
        (4, 0, ', "", "", "", "", "", "", shares', 1),
    ],
)
def test_quantised_experts(run, bits, block, more, normalise):
    constants = weights(2 * INNER)
    for name in "ud":
        *rows, depth = constants[name].shape
        *outer, count = (*rows, depth // block) if block else rows
        constants[name] = octets(*rows, depth * bits // 8)
        constants[f"{name}s"] = normal(*outer, count) / 2**bits
        constants[f"{name}z"] = octets(*outer, -(-count * bits // 8))
    options = f"k=2, {SWIGLU}, expert_weight_bits={bits}, normalize_routing_weights={normalise}"
    options += f", block_size={block}" if block else ""
    feeds = tokens(6) | {"shares": abs(normal(6, EXPERTS))}
    agree(run, f"y = ms.QMoE<{options}>(x, r, u, us, ub, d, ds, db{more})", feeds, **constants)


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("MoE<k=5>(x, r, u, ub, d)", "more than the experts"),
        ("MoE<k=2, use_sparse_mixer=1>(x, r, u, ub, d)", "use_sparse_mixer"),
        ("MoE(x, r, u, ub, d, db, u)", "fc3"),
        ("MoE(x, r, u, db, d)", "bias does not fit"),
    ],
)
def test_refusals_name_their_cause(run, node, cause):
    with pytest.raises((stolon.ModelError, stolon.InputError), match=cause):
        run(model_of(f"y = ms.{node}", tokens(3), **weights()), tokens(3))


@pytest.mark.parametrize("quantised", [False, True])
def test_half_floats_are_rounded_only_at_the_end(run, quantised):
    nodes, constants = f"y = ms.MoE<k=2, {SWIGLU}>(x, r, u, ub, d, db)", weights(2 * INNER)
    if quantised:
        nodes = f"y = ms.QMoE<k=2, {SWIGLU}, expert_weight_bits=8>(x, r, u, us, ub, d, ds, db)"
        for name in "ud":
            shape = constants[name].shape
            constants |= {name: octets(*shape), f"{name}s": normal(*shape[:2]) / 256}
    assert_halves_agree(run, nodes, tokens(5), **constants)
