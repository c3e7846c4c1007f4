import pytest

from tests.helpers.language_models import tiny_folder


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny"
    tiny_folder(path)
    return path
