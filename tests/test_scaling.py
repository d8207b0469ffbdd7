"""Filling out of core: layouts, passes, memory, clusters."""

import os
import signal
import threading
import time
import tracemalloc
from collections import defaultdict
from contextlib import suppress

import dask.array as da
import numpy as np
import pytest
import xarray as xr
from distributed import Client, LocalCluster, get_task_stream
from fields import FIXED, KRIGED, clouded, weather

import dmast
from dmast import DmastError
from dmast.api.fill import plan_fill
from dmast.blocks import budget, grouping, plan, regions, slabs
from dmast.blocks.budget import PROCESS_BYTES, parse_memory
from dmast.blocks.running import each
from dmast.models.filling import learning, outputs, session

BLOCKS = FIXED | {"tile": 24, "slab": 32}
LAYOUTS = [(4, -1, -1), (-1, 4, 4), ((30, 3, 41, 22), (9, 11), -1)]  # by map, by series, ragged


@pytest.fixture(scope="module", autouse=True)
def small_samples():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "SAMPLE_VALUES", 4000)
        yield


@pytest.fixture(scope="module")
def gappy():
    return clouded(weather(96, 20, 40))


@pytest.fixture(scope="module")
def expected(gappy):
    return dmast.fill(gappy, **BLOCKS)


@pytest.fixture
def out_of_core(monkeypatch):
    """Scale down the sizes that keep the overheads of large jobs low, so that a small cube behaves as one."""
    monkeypatch.setattr(session, "_SMALL_BYTES", 0)
    monkeypatch.setattr(regions, "_PIECE_VALUES", 5000)
    monkeypatch.setattr(grouping, "_TASK_COST", 1e4)


class Counted:
    """An array that counts the values read from it."""

    def __init__(self, values):
        self.values, self.sizes = values, []
        self.shape, self.dtype, self.ndim = values.shape, values.dtype, values.ndim

    def __getitem__(self, key):
        self.sizes.append(self.values[key].size)
        return self.values[key]

    @property
    def passes(self):
        return sum(self.sizes) / self.values.size


def counted(field, chunks):
    source = Counted(field.values)
    lazy = da.from_array(source, chunks, name=False, meta=field.values[:0])
    return field.copy(data=lazy.map_blocks(np.copy)), source  # the copy makes Dask read whole chunks


def least_memory(data, **options):
    with pytest.raises(DmastError, match=r"needs \S+ of memory, and has 1MB") as refusal:
        plan_fill(data, memory="1MB", **options)
    return parse_memory(str(refusal.value).split("needs ")[1].split()[0]) + 2 * 10**6


@pytest.mark.parametrize(("chunks", "tight"), list(zip(LAYOUTS, [True, True, False], strict=True)))
def test_any_layout_gives_the_same_result_in_about_three_passes(
    chunks, tight, gappy, expected, tmp_path, out_of_core
):
    lazy, source = counted(gappy, chunks)
    options = BLOCKS | {"to": tmp_path / "out.zarr"}
    memory = least_memory(lazy, **options) if tight else None
    assert source.passes == 0
    xr.testing.assert_equal(dmast.fill(lazy, memory=memory, **options).compute(), expected)
    assert 1 <= source.passes <= 3.6
    assert source.passes == pytest.approx(plan_fill(lazy, memory=memory, **options).plans[0].reads, abs=0.3)
    assert sorted(os.listdir(tmp_path)) == ["out.zarr"]


def test_many_files_are_read_about_three_times(gappy, expected, tmp_path, out_of_core, monkeypatch):
    from dmast.labels.stack import Piece

    for start in range(0, 96, 8):
        gappy[start : start + 8].to_netcdf(tmp_path / f"{start}.nc")
    sizes, read = [], Piece.read
    monkeypatch.setattr(Piece, "read", lambda *a: (sizes.append((values := read(*a)).size), values)[1])
    result = dmast.fill(str(tmp_path / "*.nc"), to=tmp_path / "out.zarr", **BLOCKS)
    xr.testing.assert_equal(result.compute(), expected)
    assert 1 <= sum(sizes) / gappy.size <= 3.6


@pytest.mark.parametrize("chunks", LAYOUTS)
def test_a_fit_with_no_place_for_a_copy_reads_twice_and_a_sample(chunks, gappy, out_of_core):
    lazy, source = counted(gappy, chunks)
    passes = {}
    dmast.fill(lazy, progress=lambda stage, *_: passes.update({stage: source.passes}), **BLOCKS)
    census, sample, learning = np.diff([0, *passes.values()])
    assert census == 1 and 0 < sample < 0.7 and 1 <= learning <= 1.25


def test_samples_that_share_chunks_are_read_together(gappy, out_of_core, monkeypatch):
    monkeypatch.setattr(plan, "SAMPLE_VALUES", 40_000)
    lazy, source = counted(gappy, (4, -1, -1))
    options, passes = BLOCKS | {"tile": 12, "slab": 96}, {}
    assert plan.sample_shape(plan_fill(lazy, **options).plans[0].job) == (4, 96)
    dmast.fill(lazy, progress=lambda stage, *_: passes.update({stage: source.passes}), **options)
    assert passes == {"reading": 1, "choosing": 2, "learning": 3}


def test_a_lazy_result_fills_only_what_is_asked_for(gappy, expected, out_of_core):
    lazy, source = counted(gappy, (4, -1, -1))
    result = dmast.fill(lazy, **BLOCKS)
    fitted = source.passes
    xr.testing.assert_equal(result.isel(time=70).compute(), expected.isel(time=70))
    assert 0 < source.passes - fitted < 0.8
    source.sizes.clear()
    xr.testing.assert_equal(result.compute(), expected)
    assert fitted < 2.3 and source.passes < 1.3


def test_memory_chunks_and_destination_do_not_move_the_slabs(tmp_path, out_of_core, monkeypatch):
    """The last pass halves the one slab, at a multiple of more steps than the store's chunks have."""
    monkeypatch.setattr("dmast.store.chunks.VALUES", 0)
    monkeypatch.setattr(slabs, "_SHARED_VALUES", 0)
    gappy = clouded(weather(110, 8, 9))
    whole, tight = dmast.fill(gappy, **KRIGED), KRIGED | {"to": tmp_path / "out.zarr"}
    lazy = gappy.chunk(time=13, lat=3)
    xr.testing.assert_equal(dmast.fill(lazy, memory=least_memory(lazy, **tight), **tight).compute(), whole)
    xr.testing.assert_equal(dmast.fill(lazy, **KRIGED).compute(), whole)


def test_a_lazy_transform_reads_nothing_until_it_is_computed(gappy):
    lazy, source = counted(gappy, (4, -1, -1))
    assert dmast.Filler(**BLOCKS).fit(gappy[:20]).transform(lazy).chunks
    assert source.passes == 0


def test_a_job_that_cannot_fit_is_refused_before_any_read(gappy, tmp_path):
    lazy, source = counted(gappy, (4, -1, -1))
    with pytest.raises(DmastError, match=r"needs \d+MB of memory, and has 100MB; allow more with --memory"):
        dmast.fill(lazy, to=tmp_path / "out.zarr", memory="100MB")
    assert source.passes == 0 and not os.listdir(tmp_path)


def test_the_plan_of_a_terabyte_prints_at_once():
    huge = xr.DataArray(
        da.zeros((36_000, 2600, 2700), chunks=(1, -1, -1), dtype="f4"), dims=("time", "y", "x")
    )
    text = str(plan_fill(huge, to="unused.zarr", memory="16GB"))
    assert "36000 × 2600 × 2700" in text and "600 tiles" in text and "of 16.0GB" in text


@pytest.mark.parametrize("residual", [False, True])
def test_the_memory_in_use_stays_within_the_plan(residual, tmp_path, out_of_core):
    lazy = clouded(weather(64, 48, 60)).chunk(time=4)
    options = BLOCKS | {"to": tmp_path / "out.zarr", "tile": 48, "residual": residual}
    dmast.fill(lazy[:8, :8, :8], **options)  # imports are not what is measured
    memory = least_memory(lazy, **options)
    allowed = plan_fill(lazy, memory=memory, **options).peak - PROCESS_BYTES
    tracemalloc.start()
    try:
        dmast.fill(lazy, memory=memory, overwrite=True, **options)
        assert tracemalloc.get_traced_memory()[1] <= allowed + 10**6
    finally:
        tracemalloc.stop()


def test_progress_counts_each_stage_to_its_end(gappy):
    calls = defaultdict(list)
    dmast.fill(gappy[:64], progress=lambda stage, done, total: calls[stage].append(done / total), **BLOCKS)
    assert list(calls) == ["reading", "choosing", "learning", "filling"]
    assert all(shares == sorted(shares) and (shares[0], shares[-1]) == (0, 1) for shares in calls.values())
    assert len(calls["learning"]) == len(calls["filling"]) == 1 + 2 * 3  # each slab of each tile


@pytest.mark.parametrize(("tile", "threads"), [(None, 6), (24, 2)])
def test_idle_cores_go_to_the_numerics_of_the_tiles(tile, threads, gappy, monkeypatch):
    given, learn = set(), learning.learn
    monkeypatch.setattr(budget, "CPU_COUNT", 6)
    monkeypatch.setattr(learning, "learn", lambda *a: (given.add(a[1].threads), learn(*a))[1])
    dmast.Filler(**FIXED, tile=tile).fit(gappy[:16])
    assert given == {threads}


def test_an_error_stops_the_tasks_beside_it():
    begun, done = threading.Event(), []

    def task(number):
        if number == 0:
            begun.wait()
            raise OSError("broken")
        for step in each(lambda step: (begun.set(), time.sleep(0.01)), range(1000), 1):
            done.append(step)

    with pytest.raises(OSError, match="broken"):
        list(each(task, range(2), 2))
    assert len(done) < 500


@pytest.fixture(scope="module")
def cluster():
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(**options, silence_logs=50) as cluster:
        yield cluster


@pytest.fixture
def client(cluster):
    with Client(cluster) as client:
        client.wait_for_workers(2)
        yield client


def test_a_cluster_gives_the_same_result_and_the_driver_sees_no_data(client, gappy, expected, tmp_path):
    gappy.chunk(time=8).to_zarr(tmp_path / "in.zarr", consolidated=False)
    with get_task_stream() as stream:
        result = dmast.fill(tmp_path / "in.zarr", to=tmp_path / "out.zarr", **BLOCKS)
    returned = [task["nbytes"] for task in stream.data if task["key"].startswith(("count", "learn", "fill"))]
    assert len({task["worker"] for task in stream.data}) == 2
    assert 0 < sum(returned) < gappy.nbytes / 20
    xr.testing.assert_equal(result.compute(), expected)


def test_a_persisted_array_gives_a_lazy_result_on_its_cluster(client, gappy, expected):
    result = dmast.fill(gappy.chunk(time=48).persist(), **BLOCKS)
    assert result.sst.chunks
    xr.testing.assert_equal(result.compute(), expected)


def test_a_killed_worker_costs_only_time(client, gappy, expected, tmp_path, monkeypatch):
    armed, write = tmp_path / "armed", outputs.ToSinks.of

    def of(cube, sinks):
        def write_then_die(*block, writer=write(cube, sinks)):  # noqa: B008
            writer(*block)
            with suppress(FileNotFoundError):
                armed.unlink()
                os.kill(os.getpid(), signal.SIGKILL)

        return write_then_die

    armed.touch()
    monkeypatch.setattr(outputs.ToSinks, "of", of)
    result = dmast.fill(gappy.chunk(time=8), to=tmp_path / "out.zarr", **BLOCKS)
    assert not armed.exists()
    xr.testing.assert_equal(result.compute(), expected)
