from pathlib import Path

from operator_page import page


def test_the_operator_page_is_current():
    assert (Path(__file__).parents[1] / "docs/operators.md").read_text() == page(), "run `make docs`"
