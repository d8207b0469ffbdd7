"""MAST on Dask: the same answer wherever the blocks are, and no more reading than is needed."""

import os
from concurrent.futures import ThreadPoolExecutor

import dask
import dask.array as da
import dense_cp as dense
import numpy as np
import psutil
import pytest
import xarray as xr
from distributed import Client, LocalCluster
from threadpoolctl import threadpool_info, threadpool_limits

from dmast import MAST, DmastError
from dmast.algebra.theta import Tally
from dmast.blocks import theta
from dmast.blocks.budget import PROCESS_BYTES, Budget
from dmast.blocks.threads import one_blas_thread
from dmast.blocks.workers import check_workers

TRUTH, DATA = dense.planted((20, 16, 12), 2, noise=0.05)
OLD = (14, 12, 9)
RAGGED = ((3, 17), (13, 3), (12,))


class Counted:
    """A stored array that counts how often each entry is read."""

    def __init__(self, values):
        self.values, self.reads = values, np.zeros(values.shape, int)
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim

    def __getitem__(self, key):
        self.reads[key] += 1
        return self.values[key]


@pytest.fixture
def unmerged(monkeypatch):
    monkeypatch.setattr(theta, "BLOCK_VALUES", (1, 1))


@pytest.fixture(scope="module")
def cluster_client():
    options = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "scheduler_kwargs": {"dashboard": False},
    }
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, silence_logs=50, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


def streamed(data):
    return np.asarray(MAST(2).fit(data[dense.box(OLD)]).partial_fit(data).transform(data))


def open_blocks(values):
    return theta.open_theta([((0, 0, 0), values)], DATA.shape, (0, 0, 0), 2, None)


def test_threads_agree_with_numpy_for_ragged_chunks(unmerged):
    expected = streamed(DATA)
    assert dense.gap_error(expected, TRUTH, DATA) < 0.02
    np.testing.assert_allclose(streamed(da.from_array(DATA, RAGGED)), expected, atol=1e-3)


def test_small_chunks_are_merged_into_few_tasks():
    assert len(open_blocks(da.from_array(DATA, 4)).blocks) == 1


@pytest.mark.parametrize("chunks", [-1, 5, RAGGED])
def test_an_update_reads_each_new_entry_once_and_nothing_of_the_old_corner(chunks):
    source = Counted(DATA)
    MAST(2).fit(DATA[dense.box(OLD)]).partial_fit(da.from_array(source, chunks, name=False))
    expected = np.ones(DATA.shape, int)
    expected[dense.box(OLD)] = 0
    np.testing.assert_array_equal(source.reads, expected)


def test_the_old_corner_of_an_array_or_file_has_no_effect(tmp_path):
    spoilt = DATA.copy()
    spoilt[dense.box(OLD)] = 1e6
    xr.DataArray(spoilt, name="a").to_netcdf(tmp_path / "a.nc")
    with xr.open_dataarray(tmp_path / "a.nc") as stored:
        fills = [
            MAST(2).fit(DATA[dense.box(OLD)]).partial_fit(x).transform(DATA) for x in (DATA, spoilt, stored)
        ]
        assert not stored.variable._in_memory
    np.testing.assert_allclose(fills[1:], [fills[0]] * 2, atol=1e-3)


def test_blocks_beyond_the_budget_are_read_again(monkeypatch):
    source = Counted(DATA)
    data = da.from_array(source, (2, -1, -1), name=False)
    monkeypatch.setattr(theta, "_plan", lambda arrays, *_: (arrays, DATA.size * 4 // 2))
    model = MAST(2).fit(data)
    assert (source.reads[:10] == 1).all()
    assert (source.reads[10:] > model.n_iter_).all()
    np.testing.assert_allclose(model.transform(DATA), MAST(2).fit(DATA).transform(DATA), atol=1e-3)


def test_the_budget_decides_what_is_kept_and_what_is_refused():
    cube = da.zeros((4000, 500, 500), dtype="f4", chunks=(1, -1, -1))
    for workers in (0, 3):
        budget = Budget(2_000_000_000, workers, 2)
        (blocks,), kept = theta._plan([cube], 10_000, budget)
        at_work = 2 * budget.processes * blocks.blocks[0].nbytes
        assert 0 < kept < budget.memory - (workers + 1) * PROCESS_BYTES - at_work
    with pytest.raises(DmastError, match=r"this fit needs \d+\.\dGB .* and has 1\.0GB"):
        MAST(2, memory="1GB").fit(cube.rechunk(-1))


def test_a_transform_reads_nothing_until_asked():
    source = Counted(DATA)
    filled = MAST(2).fit(DATA).transform(da.from_array(source, 10, name=False))
    assert not source.reads.any()
    filled[:10].compute()
    assert source.reads.sum() == DATA.size // 2


def blas_threads(_=None):
    return {"most": max(pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas")}


@pytest.fixture
def two_blas_threads():
    """Set from a thread that then ends. While it lived, threadpoolctl would ignore every other thread."""
    with ThreadPoolExecutor(1) as other:
        limit = other.submit(threadpool_limits, 2).result()
    yield
    with ThreadPoolExecutor(1) as other:
        other.submit(limit.restore_original_limits).result()


def test_tasks_run_blas_on_one_thread(two_blas_threads):
    with dask.config.set(scheduler="threads"):
        assert open_blocks(da.from_array(DATA)).total(blas_threads) == {"most": 1}


def test_the_last_thread_to_leave_gives_blas_its_threads_back(two_blas_threads):
    first = one_blas_thread()
    with ThreadPoolExecutor(1) as other:
        other.submit(first.__enter__).result()
        with one_blas_thread():
            other.submit(first.__exit__, None, None, None).result()
            assert blas_threads() == {"most": 1}
        assert blas_threads() == {"most": 2}


def test_two_processes_agree_with_numpy_for_ragged_chunks(cluster_client, unmerged):
    np.testing.assert_allclose(streamed(da.from_array(DATA, RAGGED)), streamed(DATA), atol=1e-3)


def test_a_path_that_workers_cannot_see_is_named(cluster_client, tmp_path):
    check_workers(cluster_client, [str(tmp_path)])
    with pytest.raises(DmastError, match=r"worker tcp://\S+ \(and 1 more\) cannot see .*absent"):
        check_workers(cluster_client, [str(tmp_path), str(tmp_path / "absent")])


def test_a_worker_without_dmast_is_named(cluster_client):
    worker = min(cluster_client.nthreads())
    check_workers(cluster_client)
    cluster_client.run(exec, "import sys; sys.modules['dmast.blocks.workers'] = None", {}, workers=[worker])
    try:
        with pytest.raises(DmastError, match=f"worker {worker} has no working dmast"):
            MAST(2).fit(da.from_array(DATA))
    finally:
        cluster_client.run(exec, "import sys; del sys.modules['dmast.blocks.workers']", {}, workers=[worker])


def test_blocks_of_a_killed_worker_are_read_again(cluster_client, unmerged):
    blocks = open_blocks(da.from_array(DATA, RAGGED))
    before = Tally.of(blocks)
    holder = max(cluster_client.has_what().items(), key=lambda item: len(item[1]))[0]
    psutil.Process(cluster_client.run(os.getpid, workers=[holder])[holder]).kill()
    after = Tally.of(blocks)
    assert (after.count, after.squares) == (before.count, pytest.approx(before.squares))
    assert holder not in cluster_client.nthreads()
