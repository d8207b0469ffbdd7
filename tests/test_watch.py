"""`dmast watch`."""

import os
import signal
import subprocess
import sys

import pytest
from stores import assert_holds, assert_tidy, cloudy, contents, make_store

from dmast.api.watch import Watcher
from dmast.store.lock import locked
from dmast.store.place import Place

DATA = cloudy(30)


@pytest.fixture
def store(tmp_path):
    (tmp_path / "in").mkdir()
    return make_store(tmp_path / "sst.zarr", DATA[:20])


def settled(watcher):
    """What comes of the files as they are now. Nothing is taken at first sight."""
    assert not list(watcher.poll())
    return list(watcher.poll())


@pytest.mark.parametrize("kind", ["NETCDF4", "NETCDF3_64BIT"])
def test_a_file_still_being_copied_is_taken_once_it_is_whole(store, tmp_path, kind):
    DATA[20:22].to_netcdf(tmp_path / "whole.nc", format=kind)
    content, copy = (tmp_path / "whole.nc").read_bytes(), tmp_path / "in" / "new.nc"
    watcher = Watcher(store, str(tmp_path / "in" / "*.nc"))
    copy.write_bytes(content[:300])
    assert not list(watcher.poll())
    copy.write_bytes(content[:-40])
    (stalled,) = settled(watcher)
    assert "truncated" in str(stalled.error)
    assert_holds(contents(store), DATA[:20])
    copy.write_bytes(content)
    (taken,) = settled(watcher)
    assert taken.update.added == {"time": 2}
    assert_holds(contents(store), DATA[:22])
    assert not settled(watcher)


def test_a_bad_file_is_skipped_and_a_rewritten_one_is_a_revision(store, tmp_path):
    watcher, data = Watcher(store, str(tmp_path / "in")), DATA[:23].copy()
    assert not settled(watcher)
    for step in (3, 20, 21, 22):
        data[step].to_netcdf(tmp_path / "in" / f"{step}.nc")
    DATA[23].assign_attrs(units="degC").to_netcdf(tmp_path / "in" / "23.nc")
    (bad,) = [event for event in settled(watcher) if event.error]
    assert [os.path.basename(path) for path in bad.paths] == ["23.nc"] and "degC" in str(bad.error)
    assert_holds(contents(store), data)
    data[3] += 0.25
    data[3].to_netcdf(tmp_path / "in" / "3.nc")
    (revision,) = settled(watcher)
    assert revision.update.revised == 1
    assert_holds(contents(store), data)


def test_a_busy_or_absent_store_is_tried_again(store, tmp_path):
    DATA[20].to_netcdf(tmp_path / "in" / "new.nc")
    watcher = Watcher(store, str(tmp_path / "in"), wait=0)
    with locked(Place.of(store)):
        (busy,) = settled(watcher)
    store.rename(tmp_path / "away")
    (absent,) = watcher.poll()
    (tmp_path / "away").rename(store)
    (taken,) = watcher.poll()
    assert busy.will_retry and absent.will_retry and taken.update.added == {"time": 1}


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
def test_a_growing_zarr_store_is_followed(store, tmp_path):
    DATA[:21].to_zarr(source := tmp_path / "source.zarr")
    watcher = Watcher(store, str(source))
    assert settled(watcher)[0].update.added == {"time": 1}
    DATA[21:24].to_zarr(source, append_dim="time")
    assert settled(watcher)[0].update.added == {"time": 3}
    assert_holds(contents(store), DATA[:24])


def test_the_command_logs_each_update_and_stops_cleanly_on_a_signal(store, tmp_path):
    command = [sys.executable, "-m", "dmast", "watch", store, tmp_path / "in" / "*.nc", "--interval", "0.05"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as process:
        try:
            assert "watching" in process.stdout.readline()
            (tmp_path / "in" / "junk.nc").write_text("junk")
            assert "skipped" in process.stdout.readline()
            DATA[20].to_netcdf(tmp_path / "new.nc")
            os.rename(tmp_path / "new.nc", tmp_path / "in" / "new.nc")
            assert "new.nc: added time +1" in process.stdout.readline()
        finally:
            process.send_signal(signal.SIGTERM)
        assert "stopped" in process.stdout.read()
    assert process.returncode == 0
    assert_holds(contents(store), DATA[:21])
    assert_tidy(store)
