import pytest
from support import run_interpreter


@pytest.fixture
def run():
    """`run(model, feeds)` gives a model's outputs in order."""
    return run_interpreter
