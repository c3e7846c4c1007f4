"""How near the register tiles come to Arm cores' peak, by `llvm-mca`. It runs on any machine.

For each kind of matmul it takes the loop that holds most multiplications. The peak is that of the same
multiplications alone. `llvm-mca` assumes that every load hits the first cache, and models all of Apple's
cores as the A7.
"""

import re
import subprocess
from argparse import ArgumentParser
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import onnx

from stolon.backends.cpu.target import named_target
from stolon.loading.onnx_compiler import OnnxCompiler
from stolon.storage.source import Source

CORES = {
    "cortex-a72": "armv8-a",
    "neoverse-n1": "armv8.4-a",
    "neoverse-n2": "armv8.6-a",
    "neoverse-v1": "armv8.6-a",
    "neoverse-v2": "armv8.6-a",
    "apple-m1": "armv8.4-a",
    "apple-m4": "armv8.6-a",
}
PRODUCTS = {"fmla": 4, "smlal": 4, "smlal2": 4, "dot": 16, "mmla": 32}  # in an instruction, by its name's end
SIDE, ITERATIONS = 384, 200


class Rate(NamedTuple):
    instruction: str
    products: float  # in a cycle
    of_peak: float
    spills: int


def matmuls() -> dict[str, onnx.ModelProto]:
    random = np.random.default_rng(0)

    def model(left: str, node: str, **constants: np.ndarray) -> onnx.ModelProto:
        header = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
        parsed = onnx.parser.parse_model(f"{header} g ({left}[n,{SIDE}] x) => (y) {{ y = {node} }}")
        parsed.graph.initializer.extend(
            onnx.numpy_helper.from_array(x, name) for name, x in constants.items()
        )
        return parsed

    four_bits = (
        f"com.microsoft.MatMulNBits<K={SIDE}, N={SIDE}, bits=4, block_size=32, accuracy_level=4>(x, w, s)"
    )
    return {
        "float32": model("float", "MatMul(x, w)", w=random.standard_normal((SIDE, SIDE), np.float32)),
        "uint8 by int8": model(
            "uint8", "MatMulInteger(x, w)", w=random.integers(-99, 99, (SIDE, SIDE), np.int8)
        ),
        "four bits": model(
            "float",
            four_bits,
            w=random.integers(0, 256, (SIDE, SIDE // 32, 16), np.uint8),
            s=random.random((SIDE, SIDE // 32), np.float32),
        ),
    }


def products_in(line: str) -> int:
    name = line.split()[0]
    return next((count for end, count in PRODUCTS.items() if name.endswith(end)), 0)


def hottest_loop(assembly: str) -> list[str]:
    """A block that branches to its own label."""
    loops = re.findall(
        r"^(\.LBB\w+):.*\n((?:\t.*\n)*?\t(?:b\.\w+|cbn?z|tbn?z)\s.*\1)$", assembly, re.MULTILINE
    )
    bodies = ([x for x in body.splitlines() if not x.strip().startswith(("//", "."))] for _, body in loops)
    return max(bodies, key=lambda body: sum(map(products_in, body)))[:-1]


def cycles(lines: list[str], core: str, program: str) -> float:
    command = [program, "-mtriple=aarch64", f"-mcpu={core}", "-mattr=+i8mm", f"-iterations={ITERATIONS}"]
    report = subprocess.run(
        command, input="\n".join(lines), capture_output=True, text=True, check=True
    ).stdout
    return int(re.findall(r"Total Cycles:\s*(\d+)", report)[0]) / ITERATIONS


def rate(model: onnx.ModelProto, core: str, program: str) -> Rate:
    target = replace(named_target(CORES[core]), triple="aarch64-unknown-linux-gnu", cpu=core)
    loop = hottest_loop(OnnxCompiler(Source(model.SerializeToString())).assembly(target, "*"))
    products, taken = [line for line in loop if products_in(line)], cycles(loop, core, program)
    return Rate(
        products[0].split()[0],
        sum(map(products_in, products)) / taken,
        cycles(products, core, program) / taken,
        sum(bool(re.search(r"\s[qds]\d+,.*\[(sp|x29)", line)) for line in loop),
    )


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca", help="the program, of LLVM 19 or later")
    program, models = parser.parse_args().mca, matmuls()
    print("| Core | " + " | ".join(models) + " |", "|---" * (len(models) + 1) + "|", sep="\n")
    for core in CORES:
        rates = (rate(model, core, program) for model in models.values())
        cells = (
            f"{x.products:.1f} by `{x.instruction}`, {x.of_peak:.0%}"
            + f", {x.spills} spills" * bool(x.spills)
            for x in rates
        )
        print(f"| {core} | {' | '.join(cells)} |", flush=True)
