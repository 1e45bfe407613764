import multiprocessing
import socket
import sys
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import pytest

import enginecheck
from enginecheck.checks.batch import check_many
from tests.support import MODELS

SOURCES = [MODELS / "gemma2", MODELS / "absent", str(MODELS / "llama")]
TARGETS = ["minimal", "builtin"]


def as_dicts(**options):
    return [report.to_dict() for report in check_many(SOURCES, TARGETS, **options)]


def test_order_is_kept_and_a_bad_source_is_a_report():
    reports = check_many(iter(SOURCES), TARGETS)
    assert [report.verdict[0] for report in reports] == list("rauuaa")
    assert reports[0] == enginecheck.check(SOURCES[0], "minimal")
    assert "no such file" in reports[2].error


@pytest.mark.parametrize(
    "pool", [ThreadPoolExecutor, partial(ProcessPoolExecutor, mp_context=multiprocessing.get_context("spawn"))]
)
def test_any_executor(pool):
    with pool(2) as executor:
        assert as_dicts(executor=executor) == as_dicts()


def test_a_dead_worker_is_no_verdict():
    class Dying:
        def submit(self, *_):
            future = Future()
            future.set_exception(RuntimeError("killed"))
            return future

    assert ["RuntimeError: killed" in report.error for report in check_many(SOURCES, executor=Dying())] == [True] * 3


@pytest.mark.parametrize("options", [{"context": 0}, {"memory": "x"}, {"target": []}, {"target": "nowhere"}])
def test_a_bad_option_raises(options):
    with pytest.raises(ValueError, match=r"context|size|target"):
        check_many(SOURCES, **options)


def test_dask(cli, monkeypatch):
    distributed = pytest.importorskip("distributed")
    cluster = distributed.LocalCluster(
        n_workers=1,
        threads_per_worker=2,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",  # where its health routes listen
        scheduler_kwargs={"dashboard": False},
    )
    with cluster, distributed.Client(cluster) as client:
        assert as_dicts(executor=client.get_executor(), deep=True) == as_dicts(deep=True)
        monkeypatch.chdir(MODELS)  # the worker stays where it started
        command = "gemma2", "llama", "--target", "minimal", "--format", "json", "--isolated"
        assert cli(*command, "--scheduler", cluster.scheduler_address)[:2] == cli(*command)[:2]

    monkeypatch.setattr("enginecheck.cli.executors.CONNECT_SECONDS", 0.1)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        result = cli("llama", "--scheduler", f"tcp://127.0.0.1:{deaf.getsockname()[1]}")
    assert (result.code, "cannot reach a Dask scheduler" in result.err) == (2, True)


def test_without_dask(cli, monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    result = cli(SOURCES[0], "--scheduler", "unused")
    assert (result.code, "enginecheck[dask]" in result.err) == (2, True)
