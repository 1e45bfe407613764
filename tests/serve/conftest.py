from contextlib import ExitStack

import pytest

import enginecheck
from enginecheck.serve import create_app
from tests.serve.servers import in_thread, roomy


@pytest.fixture(scope="module")
def started():
    """Serves a checkpoint as "tiny" until the module ends, and gives its engine and port."""
    with ExitStack() as stack:

        def start(source, **options):
            engine = stack.enter_context(enginecheck.load(source, threads=1))
            return engine, stack.enter_context(in_thread(create_app(engine, "tiny", **options)))

        yield start


@pytest.fixture(scope="module")
def served(started, tmp_path_factory):
    return started(roomy(tmp_path_factory.mktemp("chat")), max_body="1MiB")
