import pytest

from enginecheck import load
from tests.support import fixture


@pytest.fixture
def engine():
    """A chat model with room for three pages."""
    with load(fixture("llama-chat"), "native", threads=1, context=768) as engine:
        yield engine
