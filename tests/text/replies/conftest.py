import pytest

from tests.replies import make_codec


@pytest.fixture(scope="session")
def marked(tmp_path_factory):
    return make_codec(tmp_path_factory.mktemp("marked"))


@pytest.fixture(scope="session")
def spelled(tmp_path_factory):
    return make_codec(tmp_path_factory.mktemp("spelled"), markers=False)
