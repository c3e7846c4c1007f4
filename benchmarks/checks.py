"""What the benchmarks print alike: the machine, and each figure beside its target."""

import os
import platform
import re
from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable, Iterable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path

Checks = Mapping[str, Callable[..., Iterable[bool]]]


def describe_setup(engines: Sequence[str]) -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or [platform.machine()]
    peers = [f"{name} {version(name)}" for name in engines if name != "stolon"]
    cores = len(os.sched_getaffinity(0))
    return ", ".join([f"{models[0]} ({cores} cores)", f"Python {platform.python_version()}", *peers])


def check(passed: bool, finding: str) -> bool:
    print(f"{'ok    ' if passed else 'FAILED'}  {finding}")
    return passed


def exit_status(passed: Sequence[bool]) -> int:
    return 0 if all(passed) else 1


def parser_for(checks: Checks, description: str | None) -> ArgumentParser:
    parser = ArgumentParser(description=description)
    parser.add_argument("--only", action="extend", nargs="+", choices=checks, help="default: all")
    return parser


def positive(text: str) -> int:
    """An argparse type."""
    if (number := int(text)) < 1:
        raise ArgumentTypeError("must be at least 1")
    return number


def source_folder(text: str) -> Path:
    """An argparse type."""
    if not Path(text, "stolon", "__init__.py").is_file():  # or this version would race against itself
        raise ArgumentTypeError(f"{text} does not hold the package stolon")
    return Path(text).resolve()


def add_rounds(parser: ArgumentParser, default: int) -> None:
    parser.add_argument("--rounds", type=positive, default=default, help="default: %(default)s")


def run_checks(checks: Checks, only: Sequence[str] | None, *arguments: object) -> int:
    """Gives the exit status. A miss does not stop the checks after it."""
    return exit_status([passed for name in only or checks for passed in checks[name](*arguments)])
