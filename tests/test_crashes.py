"""A store stays whole whatever happens to its writer, and running the command again finishes the job."""

import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from stores import assert_holds, assert_tidy, cloudy, contents, files, make_store, observations, tiles, truth

import dmast
from dmast import DmastError
from dmast.cli.main import run

DATA = cloudy(20, 4, 5)
OLD = DATA[:7, :, 1:4]
#: Each change as its input and the options for it.
CHANGES = {
    "append": (DATA[7:9, :, 1:5], {}),
    "insert": (DATA[7:9], {}),
    "refit": (DATA[7:9, :, 1:4], {"refit": True}),
}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_store(tmp_path_factory.mktemp("made") / "sst.zarr", OLD)


def assert_old_or_new(path, new):
    result = contents(path)
    assert_holds(result, OLD if result.sizes["time"] == 7 else OLD.combine_first(new))


def assert_same(path, clean):
    xr.testing.assert_equal(contents(path), contents(clean))
    assert tiles(path) == tiles(clean)
    assert_tidy(path)


def before_each_write(monkeypatch, action):
    """Call `action` before each write. Zarr and dmast end every write to a disk by renaming or linking."""
    lock = threading.Lock()

    def write(real, *paths):
        with lock:
            action()
            return real(*paths)

    for name in ("replace", "link"):
        monkeypatch.setattr(os, name, partial(write, getattr(os, name)))


def test_a_full_disk_at_each_write_in_turn(original, tmp_path, monkeypatch):
    new, _ = CHANGES["append"]
    dmast.update(clean := shutil.copytree(original, tmp_path / "clean"), new)
    untouched = files(original)
    for room in itertools.count():
        store, count = shutil.copytree(original, tmp_path / str(room) / "sst.zarr"), itertools.count()

        def fail(room=room, count=count):
            if next(count) >= room:
                raise OSError(errno.ENOSPC, "No space left on device")

        with monkeypatch.context() as patch:
            before_each_write(patch, fail)
            try:
                dmast.update(store, new)
                break
            except DmastError as error:
                assert "disk is full" in str(error)
        if files(store) != untouched or room % 16 == 0:  # A store that is as it was needs no test each time.
            assert_old_or_new(store, new)
            dmast.update(store, new)
            assert_same(store, clean)
    assert room > 20


@pytest.mark.parametrize("change", ["insert", "refit"])  # one through a swap, one through the journal
def test_the_disk_as_a_kill_would_leave_it_before_each_write(original, tmp_path, monkeypatch, change):
    new, options = CHANGES[change]
    clean, moments = shutil.copytree(original, tmp_path / "live" / "sst.zarr"), []

    def remember():
        skipped = shutil.ignore_patterns("*.partial")  # which other threads are still writing
        moments.append(
            shutil.copytree(clean.parent, tmp_path / str(len(moments)), ignore=skipped) / clean.name
        )

    with monkeypatch.context() as patch:
        before_each_write(patch, remember)
        dmast.update(clean, new, **options)
    untouched = files(original)
    # Until a change is committed the store itself is as it was, and only some of those moments are tried.
    begun = [at for at in moments if not at.exists() or not files(at).items() >= untouched.items()]
    assert begun and len(moments) > 20
    for store in dict.fromkeys(moments[::24] + moments[-3:] + begun[:: 1 if change == "insert" else 12]):
        if not store.exists():
            assert change == "insert" and run(["info", store]) == 0
        assert_old_or_new(store, new)
        dmast.update(store, new, **options)
        assert_same(store, clean)


KILLED = """
import os, signal, sys
from dmast.cli.main import run

def replace(source, target, real=os.replace):
    real(source, target)
    if str(target).endswith(sys.argv[1]):
        os.kill(os.getpid(), signal.SIGKILL)

os.replace = replace
run(sys.argv[2:])
"""


def killed(after_writing, *command):
    status = subprocess.run([sys.executable, "-c", KILLED, after_writing, *map(str, command)], timeout=120)
    assert status.returncode == -signal.SIGKILL


def test_a_killed_update_is_finished_by_the_next_and_its_lock_does_not_block(original, tmp_path):
    new, _ = CHANGES["append"]
    new.to_netcdf(tmp_path / "new.nc")
    store, clean = (shutil.copytree(original, tmp_path / name) for name in ("sst.zarr", "clean"))
    dmast.update(clean, new)
    killed("sst.zarr/sst/c/0/0/0", "update", store, tmp_path / "new.nc")
    assert contents(store).sizes["time"] == 7
    assert_old_or_new(store, new)
    assert run(["update", store, tmp_path / "new.nc", "--wait", "0"]) == 0
    assert_same(store, clean)


def test_a_killed_fill_leaves_nothing_that_looks_finished(tmp_path):
    DATA.to_netcdf(tmp_path / "in.nc")
    command = ["fill", tmp_path / "in.nc", "-o", tmp_path / "out.zarr", "--rank", "1"]
    killed("sst_flag/c/0/0/0", *command)
    assert [name for name in os.listdir(tmp_path) if not name.startswith(".")] == ["in.nc"]
    assert run(command) == 0
    assert_holds(contents(tmp_path / "out.zarr"), DATA)
    assert_tidy(tmp_path / "out.zarr")


def test_a_reader_that_polls_sees_only_whole_stores(original, tmp_path):
    store, data = shutil.copytree(original, tmp_path / "sst.zarr"), DATA[:, :, 1:4]
    writer = threading.Thread(
        target=lambda: [dmast.update(store, data[at : at + 2]) for at in range(7, 17, 2)]
    )
    writer.start()
    seen = set()
    while writer.is_alive():
        result = contents(store)
        assert_holds(result, data[: result.sizes["time"]])
        seen.add(result.sizes["time"])
    assert len(seen) > 2 and contents(store).sizes["time"] == 17


class LivingStore(RuleBasedStateMachine):
    """Growth, repeats and revisions in any order, against a dictionary of (step, row, column) -> value."""

    field = truth(12, 4, 5)
    windows = st.tuples(
        *(st.lists(st.integers(0, n - 1), min_size=1, max_size=4, unique=True) for n in field.shape)
    )

    @initialize()
    def start(self):
        self.folder, self.known, self.last = tempfile.TemporaryDirectory(), {}, None
        self.store = make_store(
            Path(self.folder.name) / "s.zarr", self.piece(([3, 4, 5, 6], [1, 2], [1, 2]), 0)
        )

    def piece(self, window, seed):
        rng = np.random.default_rng(seed)
        piece = self.field[window]
        piece = piece.copy(data=piece.values + rng.normal(0, 0.1, piece.shape).astype("f4"))
        piece = piece.where((rng.random(piece.shape) > 0.3) | (piece == piece.max()))
        for at, value in zip(itertools.product(*window), piece.values.flat, strict=True):
            self.known[at] = self.known.get(at, np.nan) if np.isnan(value) else value
        return piece

    @rule(window=windows, seed=st.integers(0, 99))
    def grow_or_revise(self, window, seed):
        self.last = self.piece(window, seed)
        dmast.update(self.store, self.last, since="2020-01-01")

    @precondition(lambda self: self.last is not None)
    @rule()
    def repeat(self):
        before = files(self.store)
        dmast.update(self.store, self.last)
        assert files(self.store) == before

    @invariant()
    def holds_what_the_dictionary_does(self):
        expected = xr.full_like(self.field, np.nan)
        for at, value in self.known.items():
            expected.values[at] = value
        expected = expected[tuple(sorted(set(axis)) for axis in zip(*self.known, strict=True))]
        result = contents(self.store)
        assert_holds(result, expected)
        assert (result.sst_error.where(observations(result).notnull(), 0) == 0).all()
        assert_tidy(self.store)

    def teardown(self):
        if hasattr(self, "folder"):
            self.folder.cleanup()


TestLivingStore = LivingStore.TestCase
TestLivingStore.settings = settings(max_examples=5, stateful_step_count=6, deadline=None, derandomize=True)
