"""`python -m benchmarks` lists the benchmarks, and `python -m benchmarks NAME [ARGS]` runs one.

A benchmark is a module that defines `main`, in a group's folder. Its docstring's first line describes it.
"""

import ast
import sys
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

COMMAND = "python -m benchmarks"


class Benchmark(NamedTuple):
    group: str
    summary: str


def find_benchmarks() -> dict[str, Benchmark]:
    """It only parses the modules, since they import PyTorch and other packages that may be absent."""
    benchmarks = {}
    for path in sorted(Path(__file__).parent.glob("*/*.py")):
        module = ast.parse(path.read_bytes())
        if any(isinstance(node, ast.FunctionDef) and node.name == "main" for node in module.body):
            summary = (ast.get_docstring(module) or "").partition("\n")[0]
            benchmarks[path.stem] = Benchmark(path.parent.name, summary)
    return benchmarks


def listing(benchmarks: dict[str, Benchmark]) -> str:
    lines = [f"usage: {COMMAND} NAME [ARGS]", "With --help, each names its arguments."]
    width = max(map(len, benchmarks))
    for group in dict.fromkeys(each.group for each in benchmarks.values()):
        lines.append(f"\n{group}")
        lines += [f"  {name:{width}}  {x.summary}" for name, x in benchmarks.items() if x.group == group]
    return "\n".join(lines)


def main() -> None:
    benchmarks = find_benchmarks()
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        print(listing(benchmarks))
    elif name not in benchmarks:
        sys.exit(f"no benchmark is named {name!r}\n\n{listing(benchmarks)}")
    else:
        sys.argv = [f"{COMMAND} {name}", *arguments]  # argparse shows the first in its usage line
        sys.exit(import_module(f"benchmarks.{benchmarks[name].group}.{name}").main())


if __name__ == "__main__":
    main()
