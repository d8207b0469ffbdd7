"""Input, output and updates on S3, against moto's server on loopback with dummy keys."""

import logging
import os
import uuid

import fsspec
import pytest
import xarray as xr
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem
from stores import QUICK, assert_holds, cloudy, contents, make_store

import dmast
from dmast import DmastError
from dmast.api.watch import Watcher
from dmast.cli.main import run
from dmast.store import lock
from dmast.store.place import Place

KEY, SECRET = "dummy-key-id", "dummy-secret-key"
DATA = cloudy(12, 4, 5)


@pytest.fixture(scope="module")
def endpoint():
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    with pytest.MonkeyPatch.context() as patch:
        for name in [
            name for name in os.environ if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            patch.delenv(name)
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("AWS_CONFIG_FILE", os.devnull)
        patch.setenv("AWS_SHARED_CREDENTIALS_FILE", os.devnull)
        patch.setenv("AWS_ACCESS_KEY_ID", KEY)
        patch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        server.start()
        url = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        patch.setenv("AWS_ENDPOINT_URL", url)
        patch.setitem(fsspec.config.conf, "s3", {"endpoint_url": url})
        S3FileSystem.clear_instance_cache()
        yield url
        server.stop()


@pytest.fixture
def s3(endpoint):
    return S3FileSystem(endpoint_url=endpoint, use_listings_cache=False)


@pytest.fixture
def bucket(s3):
    s3.mkdir(name := uuid.uuid4().hex)
    return f"s3://{name}"


def put(s3, data, url):
    s3.pipe_file(url, bytes(data.to_netcdf(engine="netcdf4")))


def assert_clean(s3, bucket, output=""):
    """No scratch and no credentials."""
    stored = s3.cat(s3.find(bucket))
    assert not [name for name in stored if ".dmast-" in name]
    for content in (*stored.values(), output.encode()):
        assert KEY.encode() not in content and SECRET.encode() not in content


def test_commands_read_write_and_update(s3, bucket, capsys):
    store = f"{bucket}/sst.zarr"
    for start in (0, 4):
        put(s3, DATA[start : start + 4], f"{bucket}/in/{start}.nc")
    assert run(["fill", f"{bucket}/in/*.nc", "-o", store, "--rank", "1"]) == 0
    watcher = Watcher(store, f"{bucket}/in/new*.nc")
    put(s3, DATA[8:10], f"{bucket}/in/new.nc")
    (event,) = [*watcher.poll(), *watcher.poll()]
    assert event.update.added == {"time": 2}
    assert_holds(contents(store), DATA[:10])
    assert run(["info", store]) == 0
    assert run(["fill", store, "-o", store, "--overwrite"]) == 1
    assert run(["fill", f"{bucket}/in/0.nc", "-o", f"{bucket}/in", "--overwrite"]) == 1
    keyed = store.replace("://", f"://{KEY}:{SECRET}@")
    for command in (["info", keyed], ["update", store, keyed], ["watch", store, f"{keyed}/*.nc"]):
        assert run(command) == 1
    assert_clean(s3, bucket, "".join(capsys.readouterr()))


def test_a_cut_short_update_is_finished_and_options_are_not_stored(s3, bucket, endpoint, monkeypatch):
    options = {"storage_options": {"key": KEY, "secret": SECRET, "endpoint_url": endpoint}}
    store = make_store(f"{bucket}/sst.zarr", DATA[:7], **options)
    files = Place.of(store, **options).fs  # fsspec gives the update this same object

    def cut_off(source, target, copy=files.cp_file):
        if target.endswith("sst_flag/zarr.json"):
            raise ConnectionResetError
        copy(source, target)

    with monkeypatch.context() as patch, pytest.raises(ConnectionResetError):
        patch.setattr(files, "cp_file", cut_off)
        dmast.update(store, DATA[7:9], **options)
    assert_holds(contents(store), DATA[:7])
    dmast.update(store, DATA[7:9], **options)
    assert_holds(contents(store), DATA[:9])
    assert_clean(s3, bucket)


def test_zarr_input_and_netcdf_output(s3, bucket, tmp_path):
    DATA.to_zarr(f"{bucket}/in.zarr", consolidated=False)
    dmast.fill(f"{bucket}/in.zarr", to=f"{bucket}/out.nc", **QUICK)
    s3.get_file(f"{bucket}/out.nc", tmp_path / "out.nc")
    assert_holds(xr.load_dataset(tmp_path / "out.nc"), DATA)
    assert_clean(s3, bucket)


def test_a_live_lease_refuses_a_second_writer_and_a_dead_one_lapses(s3, bucket, monkeypatch):
    monkeypatch.setattr(lock, "LEASE", 1.5)
    place = Place.of(f"{bucket}/sst.zarr")
    with lock.locked(place), pytest.raises(DmastError, match="Another dmast process"), lock.locked(place):
        pass
    monkeypatch.setattr(lock, "LEASE", 0.2)
    place.beside("lock").write(b"a writer that died")
    with lock.locked(place) as held:
        held.check()
    assert not s3.find(bucket)
