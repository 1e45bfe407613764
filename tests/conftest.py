"""What holds for every test."""

import gc


def pytest_collection_finish():
    """Otherwise each full collection walks all of pytest's items, which takes a good share of the run."""
    gc.freeze()
    gc.set_threshold(20_000)
