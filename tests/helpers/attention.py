"""An attention layer, in the spellings that are fused."""

import numpy as np

from tests.helpers.models import parse

STEPS = {
    "plain": "p = Softmax(s)",
    "biased": "r = Div(s, k) f = CastLike(mask, k) h = Sub(r, f) p = Softmax(h)",
    "masked": "r = Where(mask, k, s) u = Mul(k, r) p = Softmax(u)",
    "emptied": "r = Where(mask, lowest, s) u = Softmax(r) n = IsNaN(u) p = Where(n, zero, u)",
}


def layer(steps, dtype, heads, depth, columns):
    outer, rank = "".join(f"{size}," for size in heads), len(heads) + 2
    name, order = {np.float32: "float", np.float64: "double"}[dtype], [*range(rank - 2), rank - 1, rank - 2]
    text = f"""g ({name}[{outer}Q,{depth}] a, {name}[{outer}K,{depth}] b, {name}[{outer}K,{columns}] c,
        bool[Q,K] mask) => (y) {{
        t = Transpose<perm={order}>(b) s = MatMul(a, t) {steps} y = MatMul(p, c) }}"""
    return parse(text, k=dtype(0.6), lowest=dtype(-np.inf), zero=dtype(0))
