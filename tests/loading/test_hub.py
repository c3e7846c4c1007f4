"""`hf://` addresses, against a stand-in for the Hub on loopback."""

import hashlib
import posixpath
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import numpy as np
import pytest
from huggingface_hub import constants, file_download
from huggingface_hub.utils import _http

import stolon
from tests.helpers.cli import assert_refused, invoke
from tests.helpers.models import parse

X = {"x": np.ones((1, 4), np.float32), "c": np.array(True)}
ADDRESS = "hf://owner/repo/onnx/model.onnx"
WARM_START = """
import sys, numpy, stolon
model = stolon.load(sys.argv[1])
print(model.run({"x": numpy.ones((1, 4), "float32"), "c": True})["y"][0, 0], "onnx" in sys.modules)
"""


def files_of(scale, location="weights.bin"):
    """A model that gives `scale` if `c`, and else its negative. Each of its tensors has a file of its own."""
    model = parse(
        """g (float[1,4] x, bool c) => (float[1,4] y) <float[1] w = {0}> {
            k = Constant<value=float[1]{0}>() p = Mul(x, w) q = Mul(p, k)
            y = If(c) <then_branch = a () => (float[1,4] r) { r = Identity(q) },
                       else_branch = b () => (float[1,4] s) <float[1] v = {0}> { s = Mul(q, v) }> }"""
    )
    graph, files = model.graph, {"onnx/model.onnx_other": b"of no use"}
    for tensor, name, value in [
        (graph.initializer[0], location, scale),
        (graph.node[0].attribute[0].t, "./constant é", 1),
        (graph.node[3].attribute[1].g.initializer[0], "branch/v", -1),
    ]:
        tensor.ClearField("float_data")
        tensor.data_location = tensor.EXTERNAL
        tensor.external_data.add(key="location", value=name)
        files[posixpath.normpath(f"onnx/{name}")] = np.float32(value).tobytes()
    return files | {"onnx/model.onnx": model.SerializeToString()}


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.commits, self.refs, self.asked, self.sent = {}, {}, [], []
        self.before_sending = lambda file: None
        self.cut_off = None  # the file whose download breaks

    def push(self, ref, files):
        self.refs[ref] = commit = hashlib.sha1(repr(files).encode()).hexdigest()
        self.commits[commit] = files
        return commit


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        revision, _, file = self.path.removeprefix("/owner/repo/resolve/").partition("/")
        hub, revision, file = self.server, unquote(revision), unquote(file)
        commit = hub.refs.get(revision, revision)
        hub.asked.append(file)
        content = hub.commits.get(commit, {}).get(file)
        self.send_response(404 if content is None else 200)
        if content is None:
            self.send_header("X-Error-Code", "EntryNotFound" if commit in hub.commits else "RevisionNotFound")
        else:
            self.send_header("X-Repo-Commit", commit)
            self.send_header("ETag", hashlib.sha1(content).hexdigest())
        self.send_header("Content-Length", str(len(content or b"")))
        self.end_headers()
        if content and self.command == "GET" and file != hub.cut_off:
            hub.sent.append(file)
            hub.before_sending(file)
            self.wfile.write(content)

    do_GET = do_HEAD

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with Hub() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        endpoint, template = f"http://127.0.0.1:{server.server_port}", constants.HUGGINGFACE_CO_URL_TEMPLATE
        template = template.replace(constants.ENDPOINT, endpoint)
        for module in (constants, file_download):  # which has a copy of its own in old releases
            monkeypatch.setattr(module, "HUGGINGFACE_CO_URL_TEMPLATE", template, raising=False)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        assert file_download.hf_hub_url("owner/repo", "file").startswith(endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        for name, value in {
            "HF_ENDPOINT": endpoint,
            "HF_HUB_CACHE": tmp_path / "hub",
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": 1,
            "STOLON_CACHE_DIR": tmp_path / "cache",
        }.items():
            monkeypatch.setenv(name, str(value))
        server.push("main", files_of(2))
        yield server
        server.shutdown()


def result_of(address):
    with stolon.load(address) as model:
        return model.run(X)["y"][0, 0]


def test_just_the_files_that_the_model_names_are_downloaded_at_load(hub):
    with stolon.load(ADDRESS) as model:
        assert sorted(hub.sent) == sorted(files_of(2).keys() - {"onnx/model.onnx_other"})
        hub.asked.clear()
        assert [model.run(X | {"c": c})["y"][0, 0] for c in (True, False)] == [2, -2]
    assert hub.asked == []


def test_a_warm_start_asks_once_and_never_imports_onnx(hub):
    assert result_of(ADDRESS) == 2
    hub.asked.clear()
    started = subprocess.run([sys.executable, "-c", WARM_START, ADDRESS], check=True, capture_output=True)
    assert (started.stdout.strip(), hub.asked) == (b"2.0 False", ["onnx/model.onnx"])


def test_what_was_downloaded_loads_offline(hub, monkeypatch):
    assert result_of(ADDRESS) == 2
    hub.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    new_session = getattr(_http, "reset_sessions", lambda: None)  # before 1.0, a session reads it only once
    new_session()
    try:
        assert (result_of(ADDRESS), hub.asked) == (2, [])
    finally:
        new_session()


@pytest.mark.parametrize(
    ("ref", "written"),
    [
        ("v1.0", "v1.0"),
        ("refs/pr/1", "refs/pr/1"),
        ("refs/pr/1", "refs%2Fpr%2F1"),
        ("a/b", "a%2Fb"),
        ("x", None),
    ],
)
def test_a_revision(hub, ref, written):
    commit = hub.push(ref, files_of(3))  # only the weights differ
    assert result_of(ADDRESS) == 2
    assert result_of(f"hf://owner/repo@{written or commit}/onnx/model.onnx") == 3


def test_the_data_is_of_the_models_commit_though_the_branch_moves(hub):
    hub.before_sending = lambda file: hub.push("main", files_of(3))
    assert [result_of(ADDRESS), result_of(ADDRESS)] == [2, 3]


@pytest.mark.parametrize("file", ["onnx/model.onnx", "onnx/weights.bin"])
def test_a_dropped_connection_is_a_model_error(hub, file, monkeypatch):
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # between its tries
    hub.cut_off = file
    with pytest.raises(stolon.ModelError, match=f"cannot download {file} from owner/repo: ."):
        stolon.load(ADDRESS)
    hub.cut_off = None
    assert result_of(ADDRESS) == 2


def test_the_demo_reports_a_dropped_connection(hub, monkeypatch, capfd):
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)
    monkeypatch.setattr("stolon.cli.demo.REPOSITORY", "owner/repo")
    hub.push("main", {"tokenizer.json": b"{}"})
    hub.cut_off = "tokenizer.json"
    assert_refused(invoke(capfd, "demo"), "cannot download tokenizer.json from owner/repo")


def test_what_is_not_there_is_named(hub):
    hub.push("bare", {"onnx/model.onnx": files_of(2)["onnx/model.onnx"]})
    hub.push("astray", files_of(2, "../weights.bin"))
    for address, message in {
        "hf://owner/repo/other.onnx": "has no file other.onnx",
        "hf://owner/repo@v9/onnx/model.onnx": "has no revision v9",
        "hf://owner/repo@bare/onnx/model.onnx": "has no file onnx/",
        "hf://owner/repo@astray/onnx/model.onnx": "lies outside its folder",
    }.items():
        with pytest.raises(stolon.ModelError, match=message):
            stolon.load(address)
    assert "weights.bin" not in hub.asked


@pytest.mark.parametrize("rest", ["owner/repo", "owner/repo@/m.onnx", "owner/repo@refs/pr/1", "/repo/m.onnx"])
def test_a_malformed_address_is_refused_unasked(hub, rest):
    with pytest.raises(stolon.InputError, match="should have the form"):
        stolon.load(f"hf://{rest}")
    assert hub.asked == []
