"""Tiles, slabs, the census and the memory plan, on shapes drawn at random."""

import math
from collections import Counter
from itertools import product
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dmast import DmastError
from dmast.blocks import tiling
from dmast.blocks.boxes import Blender, box_tiles, output_bands, output_blocks
from dmast.blocks.budget import Budget, parse_memory
from dmast.blocks.census import Census
from dmast.blocks.job import Job
from dmast.blocks.plan import plan
from dmast.blocks.regions import Source, pick, read_region, regular_edges
from dmast.blocks.slabs import cut_steps, slab_length, slab_unit, spread, surround

quick = settings(max_examples=40, deadline=None, derandomize=True)


@st.composite
def spaces(draw, longest=60, small_tiles=True):
    sizes = draw(st.lists(st.integers(1, longest), min_size=1, max_size=2))
    located = len(sizes) == 1 and draw(st.booleans())
    positions = np.random.default_rng(0).integers(0, 50, (sizes[0], 2)).astype(float) if located else None
    shape = (draw(st.integers(1, 2)), draw(st.integers(1, 6)), *sizes)
    return tiling.Space(
        shape, draw(st.booleans()), positions, draw(st.integers(6, 40)) if small_tiles else None
    )


def job_for(steps, space, chunks):
    tiles = tiling.cut(space)
    length = slab_length(steps, space.shape[0], tiles)
    runs = cut_steps(range(steps), length, slab_unit(length))
    slabs = surround(runs, np.arange(steps), 4, np.zeros(steps, bool), None)
    shape = (steps, *space.shape)
    return Job(
        shape,
        4,
        regular_edges(shape, (chunks[0], shape[1], *chunks[2:])),
        tiles,
        slabs,
        tuple(axis.core for axis in tiles),
        160,
    )


def assert_blends_to_one(tiles, data):
    """Tiles cut from one field blend back into it, each block once, however the boxes and blocks lie."""
    field = np.random.default_rng(0).random((1, 1, *(axis.size for axis in tiles)))
    chunks = [data.draw(st.integers(max(axis.size // 6, 1), axis.size)) for axis in tiles]
    counts = [data.draw(st.integers(1, min(-(-a.size // n), 3))) for a, n in zip(tiles, chunks, strict=True)]
    total = np.zeros_like(field)
    for box in product(*map(output_bands, tiles, counts, chunks)):
        blender = Blender(tiles, box, chunks)
        for tile in box_tiles(box):
            for block, (values,) in blender.add(tile, [pick(field, tiling.tile_index(tiles, tile))]):
                total[0, 0][np.ix_(*block)] += values[0, 0]
    np.testing.assert_allclose(total, field)


@quick
@given(spaces(), st.data())
def test_tiles_blend_into_the_whole(space, data):
    tiles = tiling.cut(space)
    assert_blends_to_one(tuple(tiling.Axis.from_array(axis.to_array()) for axis in tiles), data)


@quick
@given(spaces(), st.data())
def test_grown_tiles_blend_into_the_whole_and_know_their_cells(space, data):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    kept = [np.sort(rng.permutation(size)[: rng.integers(1, size + 1)]) for size in space.shape[1:]]
    positions = None if space.positions is None else space.positions[kept[-1]]
    old = tiling.cut(tiling.Space((space.shape[0], *map(len, kept)), False, positions, space.side))
    moved = [np.full(size, -1) for size in space.shape[1:]]
    for places, own in zip(moved, kept, strict=True):
        places[own] = np.arange(len(own))
    new = tiling.regrow(old, moved, space)
    assert_blends_to_one(new, data)
    for before, after, places in zip(old, new, moved, strict=True):
        for number, (parent, index) in enumerate(tiling.ancestors(before, after, places)):
            span = after.spans[number]
            np.testing.assert_array_equal(before.spans[parent][index[index >= 0]], places[span][index >= 0])
            assert (index[(after.home[span] == number) & (places[span] >= 0)] >= 0).all()


@quick
@given(st.integers(0, 50), st.integers(1, 3000), st.integers(8, 400))
def test_slabs_cover_the_steps_once_on_the_edges_of_chunks(first, steps, length):
    unit = slab_unit(length)
    runs = cut_steps(range(first, first + steps), length, unit)
    assert [step for run in runs for step in run] == list(range(first, first + steps))
    assert all((run.start - first) % unit == 0 and len(run) <= 1.25 * length + unit for run in runs)
    assert sorted(spread(len(runs))) == list(range(len(runs)))


@quick
@given(
    spaces(1500, False), st.integers(1, 4000), st.integers(1, 8), st.integers(0, 3), st.booleans(), st.data()
)
def test_a_plan_fits_or_is_refused_with_a_need_that_is_enough(space, steps, threads, workers, scratch, data):
    chunks = tuple(data.draw(st.integers(1, size)) for size in (min(steps, 300), 1, *space.shape[1:]))
    job, memory = job_for(steps, space, chunks), data.draw(st.integers(100, 6000)) * 10**6
    try:
        planned = plan(job, Budget(memory, workers, threads), scratch)
    except DmastError as refusal:
        need = parse_memory(str(refusal).split("needs ")[1].split()[0])
        assert need > memory
        planned = plan(job, Budget(memory := need, workers, threads), scratch)
    assert planned.peak <= memory
    assert all(one.width * one.team <= threads for one in planned.passes.values())
    for axis, learned, filled in zip(job.tiling, planned.learn.bands, planned.complete.bands, strict=True):
        assert [span for band in learned for span in band.spans] == list(range(len(axis.spans)))
        assert [at for band in filled for at in band.output] == list(range(axis.size))
    if planned.staged:  # no two tasks write to one chunk of the copy
        assert not any(
            (at[:-1] % n).any() for at, n in zip(planned.census.boxes, planned.staged, strict=True)
        )


@pytest.mark.parametrize(
    ("shape", "chunks", "memory", "workers"),
    [
        ((8192, 512, 512), (1, 512, 512), "2GB", 2),
        ((8192, 512, 512), (8192, 16, 16), "2GB", 2),
        ((2048, 512, 512), (1, 512, 512), "1GB", 0),
        ((2048, 512, 512), (64, 512, 512), "1GB", 0),
        ((60, 2600, 2700), (1, 2600, 2700), "4GB", 2),
        ((1220, 2600, 2700), (1, 2600, 2700), "4GB", 0),
    ],
)
def test_large_cubes_fit_and_are_read_about_three_times_at_most(shape, chunks, memory, workers):
    job = job_for(shape[0], tiling.Space((1, 1, *shape[1:])), (chunks[0], 1, 1, *chunks[1:]))
    assert plan(job, Budget(parse_memory(memory), workers, 1 if workers else 2), scratch=True).reads <= 3.6


def test_shuffled_stations_are_not_cut_into_tasks_that_repeat_each_other():
    positions = np.random.default_rng(0).random((20_000, 2))
    job = job_for(48, tiling.Space((1, 1, 20_000), positions=positions), (1, 1, 1, 20_000))
    assert len(plan(job, Budget(10**11, 64, 1), scratch=True).complete.bands[1]) <= 4
    assert output_blocks(job.tiling, 48)[1] >= 20_000


def test_deep_maps_cost_the_census_only_a_few_copies_of_a_chunk():
    job = job_for(365, tiling.Space((1, 50, 720, 1440)), (1, 1, 50, 720, 1440))
    assert plan(job, Budget(4 * 10**9, 2, 1), scratch=True).census.bytes < 7 * job.chunk_bytes


def test_ten_times_the_steps_take_no_more_memory():
    jobs = [job_for(steps, tiling.Space((1, 1, 512, 512)), (1, 1, 1, 512, 512)) for steps in (819, 8192)]
    short, long = (plan(job, Budget(2 * 10**9, 2, 1), scratch=True).peak for job in jobs)
    assert long <= 1.1 * short


@quick
@given(st.integers(0, 999), st.integers(1, 400))
def test_any_positions_are_read_from_ragged_chunks_each_once(seed, piece):
    rng = np.random.default_rng(seed)
    values = rng.random((20, 2, 3, 12))
    edges = [np.unique([0, size, *rng.integers(0, size, 4)]) for size in (20, 3, 12)]
    steps, *index = (np.unique(rng.integers(0, size, 7)) for size in (20, 3, 12))
    reads = Counter()

    def read(*box):
        chunks = (set(np.searchsorted(own, np.r_[at], "right")) for own, at in zip(edges, box, strict=True))
        reads.update(product(*chunks))
        return values[box[0], :, *box[1:]]

    with mock.patch("dmast.blocks.regions._PIECE_VALUES", piece):
        region = read_region(
            Source(read, values.dtype, (edges[0], np.array([0, 2]), *edges[1:])), steps, index
        )
    np.testing.assert_array_equal(region.values, values[np.ix_(steps, [0, 1], *index)])
    assert set(reads.values()) == {1}


@quick
@given(st.integers(0, 999), st.integers(1, 29), st.sampled_from([1, 10, 1000]))
def test_the_census_of_parts_is_that_of_the_whole(seed, cut, fineness):
    rng = np.random.default_rng(seed)
    values = np.round(rng.standard_normal((30, 1, 1, 7)) * fineness).astype(np.float32)
    values[rng.random(values.shape) < 0.4] = np.nan
    census = Census.blank(values.shape)
    with mock.patch("dmast.blocks.census._CACHED_VALUES", cut):  # pieces of a step, or of several
        for part in (slice(cut, 30), slice(0, cut)):
            census.add(Census.of(values[part], None), (part, slice(0, 1), slice(0, 7)))
    observed = ~np.isnan(values)
    distinct, counts = np.unique(values[observed], return_counts=True)
    ends = np.isin(distinct, [*distinct[:5], *distinct[-5:]])
    (extremes,) = census.extremes
    np.testing.assert_array_equal([extremes.values, extremes.counts], [distinct[ends], counts[ends]])
    np.testing.assert_array_equal(census.counts[:, 0], observed.sum(axis=(1, 2, 3)))
    again = extremes.including(values, int(observed.sum()))
    np.testing.assert_array_equal([again.values, again.counts], [distinct[ends], 2 * counts[ends]])


def extremes_of(values):
    return Census.of(np.reshape(values, (1, 1, 1, -1)).astype(np.float32), None).extremes[0]


@pytest.mark.parametrize("size", [40, 5000])
@pytest.mark.parametrize("seed", range(3))
def test_skewed_rounded_and_bounded_data_hold_no_marker(size, seed):
    normal = np.random.default_rng(seed).standard_normal(size)
    rain, classes = np.maximum(normal - 1, 0) ** 3, (normal > 0) * 100
    for values in (np.exp(3 * normal), rain, rain.round(1), classes, (99 + 9 * normal).clip(0, 99).round()):
        assert extremes_of(values).marker() is None


def test_markers_are_found_alone_in_pairs_and_beside_a_constant():
    normal = np.random.default_rng(0).standard_normal(500)
    for values, marks in [(normal, [-9999]), (normal, [-9999, -999, 1e20]), (np.ones(9), [-9999] * 3)]:
        assert extremes_of([*values, *marks]).marker()[0] in np.float32(marks)
    assert extremes_of([*np.abs(normal) * 300, -99, -99]).marker()[0] == -99


def test_the_ends_of_rounded_data_are_no_limits():
    for seed in range(10):
        whole_degrees = np.round(4 * np.random.default_rng(seed).standard_normal(20_000))
        assert extremes_of(whole_degrees).limits() == (-math.inf, math.inf)
