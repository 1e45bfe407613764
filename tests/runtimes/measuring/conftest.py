"""An engine whose faults are known: the reference interpreter, on the config as a function rewrites it."""

import pytest

from enginecheck.runtimes.measuring.runs import TinyRun


class PlantedEngine:
    quick = False

    def __init__(self, reading, asks=("rope_theta",)):
        self.reading, self.asks, self.runs = reading, list(asks), 0

    def run(self, tiny):
        self.runs += 1
        try:
            graph = tiny.graph_under(self.reading(dict(tiny.config)))
        except (KeyError, ValueError) as error:
            return TinyRun(tiny, {}, f"{type(error).__name__}: {error}")
        if not graph or not tiny.fits(graph):
            return TinyRun(tiny, {}, "a tensor has another shape")
        return TinyRun(tiny, {feed: tiny.logits(graph, feed) for feed in tiny.feeds()}, "", 2e-4)

    def asked(self, kinds):
        return self.asks


@pytest.fixture(scope="session")
def planted():
    return PlantedEngine
