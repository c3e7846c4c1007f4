"""Runs a program with Stolon in place of onnxruntime."""

import os
import runpy
import sys
from pathlib import Path

from stolon.compat.ort import install
from stolon.compat.ort.installing import SITE

USAGE = "usage: python -m stolon.compat.ort (SCRIPT | -m MODULE) [ARGUMENT ...]"


def main() -> None:
    # For the Pythons that the program starts.
    os.environ["PYTHONPATH"] = os.path.pathsep.join(filter(None, [SITE, os.environ.get("PYTHONPATH")]))
    install()
    match sys.argv[1:]:
        case ["-m", module, *arguments]:
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
        case [script, *arguments] if not script.startswith("-"):
            if not Path(script).exists():
                sys.exit(f"there is no script {script}")
            sys.argv = [script, *arguments]
            if not sys.flags.safe_path:  # as `python SCRIPT` has it, in place of the working directory
                sys.path[0] = str(Path(script).resolve().parent)
            runpy.run_path(str(Path(script).absolute()), run_name="__main__")
        case _:
            sys.exit(USAGE)


if __name__ == "__main__":
    main()
