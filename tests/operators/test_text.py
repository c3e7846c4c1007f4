import sys

import numpy as np
import pytest
from sketches import assert_agrees, assert_gives, outputs, words

from stolon.core.errors import ModelError


@pytest.mark.parametrize(
    ("a", "b"), [(words(["a"], ["é"]), words("", "x", "yz")), (np.array("a", object),) * 2]
)
def test_concat_broadcasts(run, a, b):
    assert_agrees(run, "y = StringConcat(a, b)", {"a": a, "b": b})


@pytest.mark.parametrize("options", ["", '<delimiter="--">', "<maxsplit=1>", '<delimiter=" ", maxsplit=2>'])
def test_split(run, options):
    assert_agrees(run, f"y, y1 = StringSplit{options}(x)", {"x": words([" a  b c", ""], ["d--e----f", "g"])})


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


@pytest.mark.parametrize("pattern", ["[[:alpha:]]+", "(a"])
def test_a_pattern_that_cannot_be_honoured_is_refused(run, pattern):
    with pytest.raises(ModelError, match="RegexFullMatch node"):
        outputs(run, f'y = RegexFullMatch<pattern="{pattern}">(x)', {"x": words("a")})


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_weighted_ngrams(run, mode):
    nodes = f"""y = TfIdfVectorizer<mode="{mode}", min_gram_length=1, max_gram_length=2, max_skip_count=1,
        pool_strings=["a", "b", "a", "b", "c", "a"], ngram_counts=[0, 2], ngram_indexes=[2, 0, 3, 1],
        weights=[0.5, 2.0, 3.0, 4.0]>(x)"""
    assert_agrees(run, nodes, {"x": words(list("abbca"), list("cxaaz"))})
