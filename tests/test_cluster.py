"""A real Dask scheduler and two worker processes on loopback."""

import os
import re
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from distributed import Client, LocalCluster
from distributed.diagnostics.plugin import SchedulerPlugin
from sklearn.datasets import load_digits
from threadpoolctl import threadpool_limits

import hubnotes as hn
from hubnotes.cli.main import main
from hubnotes.experiments.classifiers import run_classifiers, runs
from hubnotes.experiments.profiles import Settings, read_settings
from hubnotes.experiments.study import run_grid
from hubnotes.runtime.cluster import map_cluster
from hubnotes.runtime.devices import one_thread_each
from hubnotes.search import sharded

TINY = "google/bert_uncased_L-2_H-128_A-2"


def worker_command(address, *options):
    """The guide's own command, on loopback."""
    guide = (Path(__file__).parents[1] / "nbs/guides/batches.ipynb").read_text(encoding="utf-8")
    from_guide = re.search(r"dask worker \S+ (.*?) &", guide)[1].split()
    dask = Path(sys.executable).with_name("dask")
    return [dask, "worker", address, *from_guide, "--host", "127.0.0.1", "--no-dashboard", *options]


class Cluster:
    def __init__(self, client, folder):
        self.client, self.folder, self.workers, self.address = client, folder, {}, client.scheduler.address

    def fill(self):
        """Two workers, each with a folder of its own and no nanny to bring it back."""
        while sum(worker.poll() is None for worker in self.workers.values()) < 2:
            name = f"worker{len(self.workers)}"
            (home := self.folder / name).mkdir()
            command = worker_command(self.address, "--name", name)
            environment = os.environ | {"HUBNOTES_DATA": str(home), "OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
            self.workers[name] = subprocess.Popen(command, cwd=home, env=environment, stderr=subprocess.DEVNULL)
        self.client.wait_for_workers(2, timeout=120)
        return self

    def killing_a_worker(self, work, after):
        """Run `work`, and kill the worker that is handed task number `after`."""
        handed, killed, workers = [], threading.Event(), self.workers

        class Killer(SchedulerPlugin):
            def transition(plugin, key, start, finish, *_, **__):
                if finish == "processing":
                    handed.append(key)
                    if len(handed) == after:
                        victim = workers[scheduler.tasks[key].processing_on.name]
                        victim.kill()
                        victim.wait()
                        killed.set()

        scheduler = self.client.cluster.scheduler
        scheduler.add_plugin(Killer(), name="killer")
        try:
            with ThreadPoolExecutor(1) as pool:
                result = pool.submit(work).result(timeout=600)
        finally:
            scheduler.remove_plugin("killer")
        assert killed.is_set() and len(handed) > len(set(handed))  # some task was handed out again
        return result


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as local,
        Client(local, set_as_default=False) as client,
    ):
        cluster = Cluster(client, tmp_path_factory.mktemp("workers"))
        yield cluster
        for worker in cluster.workers.values():
            worker.kill()
            worker.wait()


@pytest.fixture
def cluster(running):
    return running.fill()


def test_a_search_survives_a_killed_worker_with_nothing_lost_or_doubled(cluster, monkeypatch):
    monkeypatch.setattr(sharded, "SHARD", 3000)
    rows = np.random.default_rng(0).integers(3, size=(2000, 6)).astype(np.float32)  # full of ties
    spread = cluster.killing_a_worker(lambda: hn.knn(rows, metric="euclidean", scheduler=cluster.address), after=7)
    local = hn.knn(rows, metric="euclidean")
    assert (spread.indices == local.indices).all() and (spread.distances == local.distances).all()


@pytest.mark.parametrize("reduction", ["csls", "nicdm", "mutual_proximity", "whitening"])
def test_reductions_equal_the_local_ones(cluster, reduction):
    gallery, queries = np.split(np.random.default_rng(0).normal(size=(700, 20)), [600])
    local, spread = (hn.knn(gallery, queries, reduction=reduction, scheduler=each) for each in (None, cluster.client))
    assert (spread.indices == local.indices).all()
    np.testing.assert_allclose(spread.distances, local.distances, rtol=1e-9, atol=1e-10)


def test_a_sparse_gallery_and_one_smaller_than_two_lists(cluster):
    for rows in (
        sp.random_array((300, 40), density=0.4, rng=0, format="csr"),
        np.random.default_rng(0).normal(size=(11, 3)),
    ):
        assert (hn.knn(rows, scheduler=cluster.client).indices == hn.knn(rows).indices).all()


def test_an_audit_from_the_command_equals_the_local_one(cluster, tmp_path, capsys):
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(400, 40)))
    printed = []
    for extra in ([], ["--scheduler", cluster.address]):
        assert main(["audit", str(tmp_path / "rows.npy"), "--json", *extra]) == 0
        printed.append(capsys.readouterr().out)
    assert printed[0] == printed[1]


def test_an_experiment_survives_a_killed_worker_and_equals_the_local_one(cluster, tmp_path):
    pixels = hn.make_dataset(*load_digits(return_X_y=True), name="pixels")

    def run(folder, **options):
        settings = Settings(
            datasets=(pixels,),
            seeds=(0, 1),
            epochs=2,
            store=str(tmp_path / folder),
            out=str(tmp_path / folder),
            **options,
        )
        return run_grid(settings)[0].drop(columns=["seconds", "threads"])

    spread = cluster.killing_a_worker(lambda: run("spread", scheduler=cluster.client), after=6)
    with one_thread_each(), threadpool_limits(1):
        pd.testing.assert_frame_equal(spread, run("local"))
    assert len(spread) == 12 and not list(cluster.folder.rglob("*.npz"))


@pytest.mark.model(TINY)
def test_the_command_spreads_an_experiment(cluster, tmp_path):
    parameters = {"seeds": "0", "labelled": "9", "default_encoder": TINY}
    options = [word for pair in parameters.items() for word in ("-p", *pair)]
    assert main(["run", "few_labels", *options, "--scheduler", cluster.address, "--out", str(tmp_path)]) == 0
    assert list(cluster.folder.rglob("*.sqlite"))  # the workers did the embedding
    settings = read_settings("few_labels", **parameters, store=tmp_path / "local", out=tmp_path / "local")
    local = run_classifiers(settings, runs(settings, default=["alone", "all"]))
    np.testing.assert_allclose(pd.read_csv(tmp_path / "results.csv")["accuracy"], local["accuracy"], atol=1e-5)


def test_a_workers_error_comes_home(cluster):
    with pytest.raises(ValueError, match="invalid literal"):
        list(map_cluster(int, ["1", "one"], cluster.client))


def test_workers_paused_at_their_memory_limit_are_an_error_and_no_endless_wait(monkeypatch):
    monkeypatch.setattr("hubnotes.runtime.cluster._PATIENCE", 1)
    with (
        LocalCluster(n_workers=0, host="127.0.0.1", dashboard_address=None) as local,
        subprocess.Popen(
            worker_command(local.scheduler_address, "--memory-limit", "30MB"), stderr=subprocess.DEVNULL
        ) as worker,
    ):
        try:
            with pytest.raises(OSError, match="paused at its memory limit"):
                list(map_cluster(time.sleep, [0.2] * 500, local.scheduler_address))
        finally:
            worker.kill()


def test_without_dask_only_a_scheduler_is_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "distributed", None)
    assert len(hn.knn(np.eye(20))) == 20
    with pytest.raises(ValueError, match="needs Dask"):
        hn.knn(np.eye(20), scheduler="unused")
