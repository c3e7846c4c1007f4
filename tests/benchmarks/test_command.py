"""`python -m benchmarks`."""

import re
import subprocess
import sys

from tests.helpers.manual import ROOT


def command(*arguments, flags=()):
    words = [sys.executable, *flags, "-m", "benchmarks", *arguments]
    return subprocess.run(words, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False)


def test_each_benchmark_is_listed_once_with_a_summary_though_nothing_is_installed():
    done = command(flags=["-S", "-E"])  # only the standard library can be imported
    assert done.returncode == 0, done.stderr
    runnable = [path.stem for path in ROOT.glob("benchmarks/*/*.py") if "\ndef main(" in path.read_text()]
    assert sorted(re.findall(r"^  (\w+) +\w.*\.$", done.stdout, re.MULTILINE)) == sorted(runnable)
    assert "inference" in runnable


def test_a_benchmark_gets_its_arguments_and_gives_its_status():
    done = command("zoo", "no-such-model")
    assert done.returncode == 2
    assert "python -m benchmarks zoo: error: unknown models: no-such-model" in done.stderr


def test_an_unknown_name_is_refused_with_the_choices():
    done = command("--json", "results.json")
    assert done.returncode == 1
    assert "no benchmark is named '--json'" in done.stderr
    assert "inference" in done.stderr
