"""Prints docs/operators.md."""

from itertools import groupby

import onnx

import stolon.frontend.operators  # noqa: F401  (declares the operators)
from stolon.frontend import fallback, halves, registry, schemas
from stolon.frontend.validation import OLDEST_OPSET

INTRODUCTION = """\
# Operators

`make docs` writes this page from the code and from onnx {version}.

| Runs | Means |
|---|---|
| built in | Stolon's own definition: generated kernels, or NumPy for a few operators and types |
| function | the body that the ONNX standard gives it, compiled like any graph |
| fallback | ONNX's reference evaluator: slow, warned of at load, and refused by `fallback=False` |
| no | the model is refused |

DequantizePacked takes the fallback for its rarer formats. `model.summary()` lists what a given model runs
in NumPy and in the evaluator. A model may be older than opset {oldest} if each of its
operators means the same in opset {oldest}.

`make conformance` runs the onnx package's node cases, and prints the shares that pass on generated kernels
alone, with `fallback=False` and with the fallback. [Drop-ins](drop-ins.md#conformance) has the figures."""


def page():
    newest = {domain: last for domain, (_, last) in onnx.defs.C.schema_version_map().items()}
    known = {(schema.domain, schema.name) for schema in onnx.defs.get_all_schemas()}
    known |= {
        key for key in registry.OPERATORS if key[0] != halves.OWN_DOMAIN
    }  # which only Stolon itself writes
    lines = [INTRODUCTION.format(version=onnx.__version__.rpartition(".")[0], oldest=OLDEST_OPSET)]
    for domain, operators in groupby(sorted(known), key=lambda operator: operator[0]):
        opsets = range(1 if domain else OLDEST_OPSET, newest.get(domain, 1) + 1)
        lines += ["", f"## {domain or 'ai.onnx'}", "", "| Operator | Runs (opsets) |", "|---|---|"]
        lines += [f"| {name} | {_spans(domain, name, opsets)} |" for _, name in operators]
    return "\n".join(lines) + "\n"


def _spans(domain, name, opsets):
    spans = []
    for way, group in groupby(opsets, key=lambda opset: _way(domain, name, opset)):
        first, *rest = group
        if way:
            spans.append(f"{way} ({first}-{rest[-1]})" if rest else f"{way} ({first})")
    return ", ".join(spans)


def _way(domain, name, opset):
    schema = schemas.schema_of(domain, name, opset)
    if schema is None and onnx.defs.has(name, domain):
        return None  # the standard adds it later
    if registry.find(domain, name, opset):
        return "built in"
    if schema is None:
        return None
    if schemas.has_body(schema):
        return "function"
    return "fallback" if fallback.can_evaluate(domain, name, opset) else "no"


if __name__ == "__main__":
    print(page(), end="")
