"""Sizes just past each limit, far past it, and large below it, under the mutants' cap on memory and time."""

import json
from typing import NamedTuple

import numpy as np
import pytest

import stolon
from stolon.cli.training.json_lines import text_batches
from stolon.core.ports import Port
from stolon.distributed.transport import wire
from stolon.generate.batch import MOST_RUNNING
from stolon.generate.folder import ModelFolder
from stolon.generate.tokenizer import Tokenizer
from stolon.program.stages import Edge
from stolon.train.data.texts import TextEncoder
from tests.helpers.language_models import CONTEXT, SPECIAL, byte_tokenizer, greedy_tokens, tiny_folder
from tests.helpers.ml_nodes import model_of, tensor
from tests.helpers.models import run_compiled
from tests.helpers.originals import original
from tests.helpers.servers import served
from tests.stress.mutants import Outcome, Worker

CHAT = [{"role": "user", "content": "Hi"}]
USUAL_BODY_BYTES = 1 << 20


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Trial(NamedTuple):
    feeds: tuple  # a function of a language model's folder, and its other arguments

    def write(self, folder):
        return tiny_folder(folder)


def attempt(folder, call):
    function, *arguments = call
    try:
        return Outcome("ran", results=function(folder, *arguments))
    except stolon.StolonError as error:
        return Outcome("refused", str(error))


@pytest.fixture(scope="module")
def worker():
    with Worker(attempt) as worker:
        yield worker


@pytest.fixture
def result_of(worker):
    def result_of(*call):
        outcome = worker(Trial(call))
        assert outcome.kind == "ran", outcome
        return outcome.results

    return result_of


@pytest.fixture
def refusal_of(worker):
    def refusal_of(*call):
        outcome = worker(Trial(call))
        assert outcome.kind == "refused", outcome
        assert len(outcome.detail) < 2000
        return outcome.detail

    return refusal_of


# Generation


def reply(folder, prompt, **settings):
    with stolon.LanguageModel(folder, threads=1) as lm:
        return lm.generate(prompt, **{"max_new_tokens": 1} | settings)


def long_prompt(folder, kind, length):
    prompts = {
        "text": lambda: "a " * (length // 2) + "a" * (length % 2),
        "word": lambda: "a" * length,
        "ids": lambda: [97] * length,
        "message": lambda: [{"role": "user", "content": "a " * (length // 2)}],
        "turns": lambda: CHAT * (length // 10),
    }
    return reply(folder, prompts[kind]()).prompt_tokens


@pytest.mark.parametrize("kind", ["text", "ids"])
def test_a_prompt_may_fill_the_context_and_no_more(result_of, refusal_of, kind):
    assert result_of(long_prompt, kind, CONTEXT - 1) == CONTEXT - 1
    assert f"context of {CONTEXT}" in refusal_of(long_prompt, kind, CONTEXT)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "length"),
    [("ids", 10**7), ("turns", 10**6), ("text", 10**8), ("word", 10**8), ("message", 10**8)],
)
def test_a_prompt_far_past_the_context_is_refused(refusal_of, kind, length):
    assert f"context of {CONTEXT}" in refusal_of(long_prompt, kind, length)


def with_stops(folder, count, length):
    """The last is the reply from its tenth character on."""
    text = bytes(greedy_tokens("Hi", 30)).decode()
    stops = [text[:20] + f"\n{i}".ljust(length, "\n") for i in range(count)]
    return (
        reply(folder, "Hi", stop=[*stops, text[10:]], max_new_tokens=40).text == text[: text.find(text[10:])]
    )


@pytest.mark.parametrize(("count", "length"), [(40, 100), slow(10**4, 10), slow(10**5, 10), slow(1, 10**7)])
def test_many_or_long_stop_strings(result_of, count, length):
    assert result_of(with_stops, count, length)


def schema_of(kind, size):
    leaf = {"const": 7}
    match kind:
        case "choices":
            return {"enum": [f"choice {i}" for i in range(size)]}
        case "properties":
            return {"type": "object", "properties": {f"p{i}": leaf for i in range(size)}}
        case "items":
            return {"type": "array", "items": leaf, "minItems": size}
        case "characters":
            return {"type": "string", "minLength": size, "maxLength": size}
        case "pattern":
            return {"type": "string", "pattern": "(" * size + "a" + ")" * size}
        case "nesting":
            for _ in range(size):
                leaf = {"type": "array", "items": leaf, "minItems": 1}
            return leaf
    links = [{"$ref": f"#/$defs/{i + 1}"} for i in range(size)]
    if kind == "references":
        links = [{"type": "array", "items": link, "minItems": 1} for link in links]
    elif kind == "intersections":
        links = [{"allOf": [link, link]} for link in links]
    return {"$ref": "#/$defs/0", "$defs": {str(i): x for i, x in enumerate([*links, leaf])}}


def with_schema(folder, kind, size):
    return reply(folder, "Hi", json_schema=schema_of(kind, size), max_new_tokens=5).text


@pytest.mark.parametrize(
    ("kind", "size", "start"),
    [
        ("choices", 1000, '"choi'),
        slow("choices", 10_000, '"choi'),
        slow("properties", 100, "{"),
        slow("properties", 400, "{"),
        slow("items", 1000, "[7, 7"),
        slow("characters", 10_000, '"'),
        ("nesting", 50, "[[[[["),
        slow("references", 50, "[[[[["),
        slow("references", 499, "[[[[["),
        slow("aliases", 999, "7"),
    ],
)
def test_a_large_schema_is_followed(result_of, kind, size, start):
    assert result_of(with_schema, kind, size).startswith(start)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "size"),
    [
        ("choices", 300_000),
        ("properties", 1000),
        ("properties", 10**5),
        ("items", 10**9),
        ("characters", 10**9),
        ("pattern", 10**5),
        ("nesting", 200),
        ("nesting", 10**4),
        ("references", 10**4),
        ("aliases", 10**4),
        ("intersections", 60),
    ],
)
def test_a_huge_schema_is_followed_or_refused(worker, kind, size):
    outcome = worker(Trial((with_schema, kind, size)))
    assert outcome.results or (outcome.kind == "refused" and "json_schema" in outcome.detail), outcome


def test_a_schema_with_too_many_references_is_refused(refusal_of):
    assert "the limit is 1,000" in refusal_of(with_schema, "aliases", 1000)


def with_template(folder, template):
    (folder / "chat_template.jinja").write_text(template)
    return reply(folder, CHAT).prompt_tokens


@pytest.mark.slow
def test_a_long_template(result_of):
    template = "{% if messages[0].role == 'user' %}a{% else %}b{% endif %}" * 500
    assert result_of(with_template, template) == 500


@pytest.mark.parametrize(
    "template",
    [
        "{{ range(100001) | length }}",
        "{{ " + "(" * 500 + "1" + ")" * 500 + " }}",
        "{% for x in [1] %}" * 30 + "{% endfor %}" * 30,
        slow("{% for x in range(99999) %}{% for y in range(99999) %}{% endfor %}{% endfor %}"),
        slow("{% macro f(n) %}{% if n %}{{ f(n - 1) }}{{ f(n - 1) }}{% endif %}{% endmacro %}{{ f(99) }}"),
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' * 10 ** 11 }}",
        "{{ 'a' | center(10 ** 11 + messages | length) }}",
    ],
    ids=["range", "brackets", "nested loops", "long loops", "recursion", "power", "repetition", "padding"],
)
def test_a_template_that_asks_for_too_much_is_refused(refusal_of, template):
    refusal = refusal_of(with_template, template)
    assert "chat template" in refusal
    assert refusal.partition(": ")[2]


def at_once(folder, count):
    with stolon.LanguageModel(folder, threads=1) as lm:
        futures = [lm.submit([i % 100 + 1], max_new_tokens=3) for i in range(count)]
        return [future.result().tokens for future in futures]


@pytest.mark.parametrize("count", [MOST_RUNNING + 1, slow(10 * MOST_RUNNING), slow(100 * MOST_RUNNING)])
def test_more_requests_than_can_run_wait_their_turn(result_of, count):
    assert result_of(at_once, count) == [greedy_tokens([i % 100 + 1], 3) for i in range(count)]


def with_tokenizer(folder, model):
    (folder / "tokenizer.json").write_text(
        json.dumps(byte_tokenizer() | {"model": model, "added_tokens": []})
    )
    return Tokenizer(ModelFolder(folder, None)).tokens_of("a")


@pytest.mark.slow
def test_the_highest_id_in_a_tokenizer(result_of, refusal_of):
    def with_id(token):
        return with_tokenizer, {"type": "BPE", "vocab": {"a": token, SPECIAL[0]: 0}, "merges": []}

    assert result_of(*with_id(10**7 - 1)) == [10**7 - 1]
    for token in (2**31, 10**7):
        assert "below 10,000,000" in refusal_of(*with_id(token))


# Serving


def post(folder, kind, size):
    """The status, the number of choices, and then the status of a plain request."""
    plain = {"prompt": "Hi", "max_tokens": 2}
    bodies = {
        "replies": lambda: json.dumps(plain | {"n": size}),
        "prompts": lambda: json.dumps(plain | {"prompt": ["a"] * size}),
        "text": lambda: json.dumps(plain | {"prompt": "a" * size}),
        "stops": lambda: json.dumps(plain | {"stop": ["\n"] * size}),
        "references": lambda: json.dumps(
            plain
            | {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": schema_of("aliases", size)},
                }
            }
        ),
        "tokens": lambda: json.dumps(plain | {"max_tokens": size}),
        "nesting": lambda: '{"prompt": ' + "[" * size + "]" * size + "}",
        "digits": lambda: '{"prompt": "Hi", "max_tokens": ' + "9" * size + "}",
        "padding": lambda: json.dumps(plain).ljust(size),
    }
    with stolon.LanguageModel(folder, threads=1) as lm, served(lm, None, 64, USUAL_BODY_BYTES) as server:
        response = server.http.post("/v1/completions", content=bodies[kind]())
        after = server.http.post("/v1/completions", json=plain)
    return response.status_code, len(response.json().get("choices", ())), after.status_code


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "size", "status", "choices"),
    [
        ("replies", 64, 200, 64),
        ("replies", 65, 400, 0),
        ("replies", 10**30, 400, 0),
        ("prompts", 64, 200, 64),
        ("prompts", 200_000, 400, 0),
        ("text", 10**6, 400, 0),
        ("stops", 150_000, 200, 1),
        ("references", 10_000, 400, 0),
        ("tokens", CONTEXT - 1, 400, 0),
        ("tokens", 10**400, 400, 0),
        ("nesting", 500_000, 400, 0),
        ("digits", 10**6, 400, 0),
        ("padding", USUAL_BODY_BYTES, 200, 1),
        ("padding", USUAL_BODY_BYTES + 1, 413, 0),
        ("padding", 100 * USUAL_BODY_BYTES, 413, 0),
    ],
    ids=lambda x: str(x)[:12],
)
def test_the_server_answers_a_large_request_and_the_next(result_of, kind, size, status, choices):
    assert result_of(post, kind, size) == (status, choices, 200)


# JSON Lines


def read_lines(folder, kind, size, max_length=None):
    """The tokens in a first batch, of one example."""
    turns = [*CHAT, {"role": "assistant", "content": "Yes"}]
    texts = {
        "lines": lambda: f"{json.dumps(turns)}\n" * size,
        "text": lambda: json.dumps("a" * size),
        "turns": lambda: json.dumps(turns * size),
        "nesting": lambda: "[" * size,
    }
    (path := folder / "examples.jsonl").write_text(texts[kind]())
    batches = text_batches(path, TextEncoder(ModelFolder(folder, None)), [], max_length, 1, 0)
    return next(iter(batches))["input_ids"].size


@pytest.mark.parametrize(
    ("kind", "size", "max_length", "tokens"),
    [
        ("text", CONTEXT - 1, None, CONTEXT),
        slow("text", 10**6, 100, 100),
        slow("lines", 1000, None, 26),
        slow("lines", 10_000, None, 26),
        slow("turns", 100, 100, 100),
        slow("turns", 10_000, 100, 100),
    ],
)
def test_large_examples_are_read(result_of, kind, size, max_length, tokens):
    assert result_of(read_lines, kind, size, max_length) == tokens


@pytest.mark.parametrize(
    ("kind", "size", "cause"),
    [
        ("text", CONTEXT, "set a maximum length"),
        slow("text", 10**6, "set a maximum length"),
        slow("turns", 10_000, "set a maximum length"),
        ("nesting", 10**6, "one JSON value"),
    ],
)
def test_an_example_that_is_too_large_is_refused(refusal_of, kind, size, cause):
    refusal = refusal_of(read_lines, kind, size)
    assert "line 1" in refusal
    assert cause in refusal


# Trees and loops


def chain_of_branches(_, depth, order=1, targets=1, feature=0):
    """Branch i leads to leaf i if x is at most i, or else to the next. `order` -1 lists them backwards."""
    steps, x = np.arange(depth), np.float32([[0], [depth // 2], [depth + 5]])
    places = steps[::order]
    columns = {
        "nodes_featureids": np.full(depth, feature),
        "nodes_truenodeids": steps,
        "nodes_trueleafs": np.ones(depth, int),
        "nodes_falsenodeids": np.append(places[1:], depth),
        "nodes_falseleafs": (steps == depth - 1).astype(int),
    }
    model = model_of(
        "TreeEnsemble",
        x,
        5,
        n_targets=targets,
        tree_roots=places[:1],
        nodes_modes=tensor(np.zeros(depth), np.uint8),
        nodes_splits=tensor(places, np.float32),
        leaf_targetids=np.zeros(depth + 1, int),
        leaf_weights=tensor(np.arange(depth + 1), np.float32),
        **{name: column[::order] for name, column in columns.items()},
    )
    return run_compiled(model, {"x": x}, threads=1)[0][:, 0].tolist()


@pytest.mark.parametrize(
    ("depth", "order"), [(1000, -1), slow(10**4, -1), slow(10**5, -1), slow(10**5, 1), slow(10**6, 1)]
)
def test_a_very_deep_tree(result_of, depth, order):
    assert result_of(chain_of_branches, depth, order) == [0, depth // 2, depth]


@pytest.mark.parametrize(
    ("targets", "feature", "cause"),
    [
        (2**31 - 1, 0, "cannot have 2147483647"),
        (2**62, 0, "cannot have"),
        slow(2**31 - 2, 0, "memory"),
        slow(1, 2**31 - 2, "features"),
        (1, 2**31 - 1, "cannot exist"),
    ],
)
def test_a_tree_with_too_many_targets_or_features_is_refused(refusal_of, targets, feature, cause):
    assert cause in refusal_of(chain_of_branches, 4, 1, targets, feature)


def counting_loop(_, trips, additions=1, rows="", timeout=None):
    steps = " ".join(f"v{i + 1} = Add(v{i}, one)" for i in range(additions))
    model, feeds = original(
        f"""y {rows and ", y1"} = Loop (trips, go, x) <body = b (int64 i, bool c, int64[] v0)
            => (bool d, int64[] v{additions} {rows and ", r"}) {{ d = Identity(c) {steps} {rows} }}>""",
        {"x": np.int64([0])},
        trips=trips,
        go=True,
        one=1,
    )
    with stolon.load(model, threads=1) as loaded:
        return int(loaded.run(feeds, timeout=timeout)["y"][0])


@pytest.mark.parametrize(
    ("trips", "additions"),
    [(17, 1), slow(16, 1), slow(16, 63), slow(16, 64), slow(17, 640), slow(10**6, 1), slow(10**7, 1)],
)
def test_a_loop_on_either_side_of_the_limits_on_unrolling(result_of, trips, additions):
    assert result_of(counting_loop, trips, additions) == trips * additions


@pytest.mark.slow
@pytest.mark.parametrize("rows", ["", "r = Identity(v0)"])
def test_an_endless_loop_ends_with_its_timeout(refusal_of, rows):
    assert "timeout" in refusal_of(counting_loop, 2**63 - 1, 1, rows, 1)


def branches_on_inputs(_, count):
    """How many were taken, in each of 40 runs."""
    nodes = " ".join(
        f"""{"y" if i == count - 1 else f"x{i + 1}"} = If (c{i}) <
            then_branch = a () => (int64[] t{i}) {{ t{i} = Add(x{i}, one) }},
            else_branch = b () => (int64[] e{i}) {{ e{i} = Identity(x{i}) }}>"""
        for i in range(count)
    )
    choices = np.random.default_rng(0).random((40, count)) < 0.5
    feeds = [{"x0": np.int64([0])} | {f"c{i}": np.array(x) for i, x in enumerate(row)} for row in choices]
    with stolon.load(original(nodes, feeds[0], one=1).model, threads=1) as model:
        return [int(model.run(each)["y"][0]) for each in feeds], choices.sum(1).tolist()


@pytest.mark.slow
@pytest.mark.parametrize("count", [5, 50])
def test_more_conditions_on_inputs_than_make_variants(result_of, count):
    found, expected = result_of(branches_on_inputs, count)
    assert found == expected


def with_threads(_, threads):
    model, feeds = original("y = Neg(x)", {"x": np.float32([1])})
    return run_compiled(model, feeds, threads=threads)


@pytest.mark.parametrize("threads", [1025, 10**30])
def test_too_many_threads_are_refused(refusal_of, threads):
    assert "from 1 to 1024" in refusal_of(with_threads, threads)


# The wire


def headers(_, count, shape):
    formats = {i: wire.Format(Edge(i, "x", 0, 1, Port("x", np.dtype(np.uint8), None))) for i in range(count)}
    sizes, nbytes = (*shape, *[0] * 32)[:32], int(np.prod(shape, dtype=object)) % 2**64
    start = wire.MAGIC, wire.VERSION, wire.MessageKind.TENSOR, 2, len(shape)
    frame = b"".join(wire.HEADER.pack(*start, i, 0, nbytes, *sizes) for i in range(count))
    return [part.shape for part in wire.parse([memoryview(frame)], formats)]


@pytest.mark.parametrize(("count", "shape"), [(1, (8 << 30,)), (1, (1,) * 32), (10_000, (2, 3))])
def test_the_largest_headers_are_read(result_of, count, shape):
    assert result_of(headers, count, shape) == [shape] * count


@pytest.mark.parametrize(
    ("shape", "cause"),
    [
        (((8 << 30) + 1,), "over 8 GiB"),
        ((2**64 - 1,) * 32, "over 8 GiB"),
        ((1,) * 33, "33 axes"),
        ((1,) * 255, "255 axes"),
    ],
)
def test_a_header_past_the_limits_is_refused(refusal_of, shape, cause):
    assert cause in refusal_of(headers, 1, shape)
