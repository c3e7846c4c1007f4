import sys

import numpy as np
import pytest

from stolon.core.errors import ModelError
from tests.helpers.sketches import assert_agrees, assert_gives, outputs, words

TOKENIZER = 'com.microsoft.Tokenizer<pad_value="#"'


@pytest.mark.parametrize(
    ("a", "b"), [(words(["a"], ["é"]), words("", "x", "yz")), (np.array("a", object),) * 2]
)
def test_concat_broadcasts(run, a, b):
    assert_agrees(run, "y = StringConcat(a, b)", {"a": a, "b": b})


@pytest.mark.parametrize("options", ["", '<delimiter="--">', "<maxsplit=1>", '<delimiter=" ", maxsplit=2>'])
def test_split(run, options):
    assert_agrees(run, f"y, y1 = StringSplit{options}(x)", {"x": words([" a  b c ", ""], ["d--e----f", "g"])})


@pytest.mark.parametrize(
    ("x", "expected"), [(words("The", "Cat"), words("CAT")), (words(["the", "THE"]), words([""]))]
)
def test_normalizer(run, x, expected):
    nodes = 'y = StringNormalizer<stopwords=["the"], case_change_action="UPPER">(x)'
    assert_gives(run, nodes, {"x": x}, expected)


def test_a_run_takes_no_reference_from_strings_whose_shape_needs_a_guard(run):
    word = str(2**70)
    holders, x = [word] * 10, words([word, "b"])
    before = sys.getrefcount(word)
    outputs(run, 'y = StringNormalizer<stopwords=["b"]>(x)', {"x": x})
    assert sys.getrefcount(word) == before > len(holders)


def test_digits_in_a_pattern_are_ascii(run):
    x = words("12", "\N{ARABIC-INDIC DIGIT ONE}", "12\n", "")
    assert_agrees(run, r'y = RegexFullMatch<pattern="\\d+">(x)', {"x": x})


@pytest.mark.parametrize("pattern", ["[[:alpha:]]+", r"\\pL+", r"\\Qa.\\E|é", r"ab$\\s?", "a|ab"])
def test_patterns_are_those_of_re2(run, pattern):
    x = words("ab", "é", "a.", "ab\n", "a]", "")
    assert_agrees(run, f'y = RegexFullMatch<pattern="{pattern}">(x)', {"x": x})


@pytest.mark.parametrize("pattern", ["(?=a)a", "(a"])
@pytest.mark.parametrize("node", ["RegexFullMatch<pattern", f"{TOKENIZER}, mark=0, mincharnum=1, tokenexp"])
def test_an_invalid_pattern_is_refused(run, node, pattern):
    with pytest.raises(ModelError, match="node 'y': cannot use the pattern"):
        outputs(run, f'y = {node}="{pattern}">(x)', {"x": words("a")})


@pytest.mark.parametrize(
    "rule",
    [
        'tokenexp="[a-zA-Z0-9_]+"',
        r'tokenexp="\\b\\w\\w+\\b"',
        r'tokenexp="[\\pL[:digit:]]+"',
        'tokenexp="a|ab|(abc)"',
        'tokenexp="^.|b*"',
        r'tokenexp="\\b[a-b.\\d]{1,}\\b"',
        'tokenexp="."',
        'separators=[""]',
        r'separators=[" ", "\\.", ",|, a"]',
        'separators=["[.]", "é"]',
        'separators=["^a", "é+"]',
    ],
)
def test_tokenizer(run, rule):
    letters = np.random.default_rng(0).choice(list("aabbc é,.1_\n語"), (6, 30))
    texts = words(*("".join(row[: 5 * i]) for i, row in enumerate(letters)), "abc ab a", " ")
    single = rule in ('tokenexp="."', 'separators=[""]')
    for mark, shortest, x in [(0, 1, texts), (1, 2 - single, texts.reshape(4, 2)), (1, 1, words("", ""))]:
        assert_agrees(run, f"y = {TOKENIZER}, mark={mark}, mincharnum={shortest}, {rule}>(x)", {"x": x})


@pytest.mark.parametrize("options", ["positive=0", "positive=1, seed=42"])
@pytest.mark.parametrize(
    "x", [words("", "a", "é語", "four", "seven 7", "a longer text"), np.int32([[3], [-1]]), np.float64([0.5])]
)
def test_murmur_hash(run, options, x):
    assert_agrees(run, f"h = com.microsoft.MurmurHash3<{options}>(x) y = Cast<to=7>(h)", {"x": x})


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_ngrams(run, mode):
    nodes = f"""y = TfIdfVectorizer<mode="{mode}", min_gram_length=1, max_gram_length=2, max_skip_count=1,
        pool_strings=["a", "b", "a", "b", "c", "a"], ngram_counts=[0, 2], ngram_indexes=[2, 0, 3, 1],
        weights=[0.5, 2.0, 3.0, 4.0]>(x)"""
    assert_agrees(run, nodes, {"x": words(list("abbca"), list("cxaaz"))})
