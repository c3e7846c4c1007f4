"""The README and the docs say what is so: their examples run, and what they name exists."""

import re
import shlex
import subprocess
import sys
import sysconfig
import tomllib
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import typer
from huggingface_hub import hf_hub_download

import stolon
from benchmarks.__main__ import find_benchmarks
from stolon.cli.app import app, main
from tests.helpers import doc_examples, operator_page
from tests.helpers.manual import PAGES, ROOT

SCRIPTS = Path(sysconfig.get_path("scripts"))
every_page = pytest.mark.parametrize("page", PAGES, ids=repr)


def shell_lines(block):
    return [words for line in block.code.splitlines() if (words := shlex.split(line, comments=True))]


def is_runnable(words):
    """Whether this runs Stolon, and is neither a synopsis nor in need of a Ray cluster."""
    runs_stolon = words[0] == "stolon" or (words[:2] == ["mpiexec", "-n"] and "stolon" in words)
    return runs_stolon and not any(word.startswith(("MODEL", "[", "--cluster")) for word in words)


def all_code(page):
    return [*page.spans, *(block.code for block in page.blocks)]


@pytest.fixture
def folder(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    doc_examples.write_files(page)


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize("page", [page for page in PAGES if page.blocks_in("python")], ids=repr)
def test_the_python_runs(page, request):
    if any(re.search("'(opencl|cuda)'", doc_examples.without_comments(x)) for x in page.blocks_in("python")):
        request.getfixturevalue("opencl")
    command = [sys.executable, doc_examples.__file__, page.name]
    done = subprocess.run(command, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("page", "index"),
    [
        pytest.param(page, index, id=f"{page}:{block.line}")
        for page in PAGES
        for index, block in enumerate(page.blocks)
        if block.language == "sh" and any(map(is_runnable, shell_lines(block)))
    ],
)
def test_the_commands_run_and_print_what_the_page_shows(page, index, capfd, monkeypatch, tmp_path):
    monkeypatch.setenv("STOLON_CACHE_DIR", str(tmp_path / "cache"))  # an example clears it
    block, *later = page.blocks[index:]
    if "minilm.onnx" in block.code:
        Path("minilm.onnx").symlink_to(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    for program, *arguments in filter(is_runnable, shell_lines(block)):
        if program == "mpiexec":  # this launcher opens no port
            arguments[arguments.index("stolon")] = SCRIPTS / "stolon"
            command = [SCRIPTS / "mpiexec.gforker", *arguments]
            subprocess.run(command, stdin=subprocess.DEVNULL, timeout=300, check=True)
        else:
            with pytest.raises(SystemExit, match=r"^0$"):
                main(arguments)
    if later and later[0].language == "text":
        assert capfd.readouterr().out.split() == later[0].code.split()


@every_page
def test_no_block_escapes_for_want_of_a_language(page):
    """A Dockerfile needs Docker, so only its commands' flags are checked."""
    assert {block.language for block in page.blocks} <= {"python", "sh", "text", "dockerfile"}


@every_page
def test_commands_and_flags_exist(page):
    commands = typer.main.get_command(app).commands
    for code in [*page.spans, *(x.code for x in page.blocks if x.language in ("sh", "dockerfile"))]:
        # A synopsis goes on in indented lines.
        for name, rest in re.findall(r"(?<![\w/.-])stolon +([a-z]+)((?:[^\n#&]|\n )*)", code):
            flags = {flag for each in commands[name].params for flag in (*each.opts, *each.secondary_opts)}
            assert set(re.findall(r"(?<=[ \[])--?[a-z][\w-]*", rest)) <= flags, f"stolon {name}{rest}"


@every_page
def test_names_targets_and_files_exist(page):
    code = "\n".join(all_code(page))
    names = re.findall(r'(?<![\w/."-])stolon\.(?!compat|checkpoint)(\w+)', code)
    assert set(names) <= {*stolon.__all__, "__version__"}
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert set(re.findall(r"^make ([\w-]+)", code, re.MULTILINE)) <= set(targets)
    files = re.findall(r"(?<![\w/.~-])(?:\w+/)+(?:\w+\.(?:py|toml|c)\b|$)", code, re.MULTILINE)
    assert not [
        name for name in files if not any((top / name).exists() for top in (ROOT, ROOT / "src/stolon"))
    ]


def test_every_benchmark_that_a_page_or_the_makefile_names_exists():
    """The changelog may name what is gone."""
    texts = [code for page in PAGES if page.name != "CHANGELOG.md" for code in all_code(page)]
    texts.append((ROOT / "Makefile").read_text())
    names = {name for text in texts for name in re.findall(r"-m benchmarks(?! NAME| +#) ?(\S+)", text)}
    assert names <= set(find_benchmarks())


@every_page
def test_links_lead_somewhere(page):
    anchors = {each.path: each.anchors for each in PAGES}
    for link in map(urlsplit, page.links):
        if not link.scheme:
            target = (page.path.parent / link.path).resolve() if link.path else page.path
            assert target.exists(), link.geturl()
            assert not link.fragment or link.fragment in anchors[target], link.geturl()


def test_the_readme_links_to_every_page():
    (readme,) = (page for page in PAGES if page.name == "README.md")
    assert {page.name for page in PAGES if page is not readme} <= set(readme.links)


def test_the_reference_has_every_public_name():
    assert sorted(re.findall(r"::: stolon\.(\w+)", (ROOT / "docs/api.md").read_text())) == sorted(
        stolon.__all__
    )


def test_every_extra_that_a_page_or_an_error_names_exists():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    for path in [*(page.path for page in PAGES), *ROOT.glob("src/**/*.py")]:
        for names in re.findall(r"""['"](?:stolon|\.)\[([a-z,]+)\]""", path.read_text(encoding="utf-8")):
            assert set(names.split(",")) <= set(extras), path


def test_the_operator_page_is_current():
    assert (ROOT / "docs/operators.md").read_text() == operator_page.page(), "run `make docs`"
