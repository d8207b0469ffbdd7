"""The writers: what they store, what they refuse, and what a failure leaves."""

import errno
import os
import pickle

import numpy as np
import pandas as pd
import pytest
import xarray as xr

from dmast import DmastError
from dmast.labels.redact import redact
from dmast.store.output import open_output

pytestmark = pytest.mark.filterwarnings("error")
both = pytest.mark.parametrize("name", ["out.zarr", "out.nc"])


def dataset(seed=0, time=None):
    time = pd.date_range("2020-01-01", periods=10, freq="6h") if time is None else time
    rng = np.random.default_rng(seed)
    return xr.Dataset(
        {
            "v": (("time", "station"), rng.normal(size=(10, 3)).astype("f4") * 1e5, {"units": "m"}),
            "quality": (("time", "station"), rng.integers(0, 4, (10, 3)).astype("i1")),
            "crs": ((), 0, {"grid_mapping_name": "latitude_longitude"}),
        },
        {"time": time, "station": ["a", "bb", "c"], "lat": ("station", [1.0, 2.0, 3.0])},
    )


def write_dataset(data, to, **options):
    with open_output(to, **options) as output:
        output.write(data)


def read(path):
    with xr.open_dataset(path, engine="zarr" if path.suffix == ".zarr" else None) as result:
        return result.load()


@both
@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize("calendar", ["standard", "360_day"])
def test_a_dataset_comes_back_without_the_inputs_packing(tmp_path, name, lazy, calendar):
    data = dataset(time=xr.date_range("2020-01-01", periods=10, freq="6h", calendar=calendar))
    data.v.encoding = {"dtype": "int16", "scale_factor": 0.01, "_FillValue": -1}
    data.time.encoding = {"units": "days since 2020-01-01", "dtype": "int32"}
    write_dataset(data.chunk(time=3) if lazy else data, tmp_path / name)
    xr.testing.assert_equal(read(tmp_path / name), data)
    assert os.listdir(tmp_path) == [name]


@both
def test_what_only_xarray_can_hold_is_made_plain(tmp_path, name):
    odd = {"none": None, "yes": True, "map": {"a": 1}, "at": pd.Timestamp("2020-01-01"), "by": b"me"}
    data = dataset().drop_vars("station").assign_attrs(odd, numbers=np.array([1.5, 2]))
    data = data.assign_coords(kind=("station", pd.Categorical(list("xyx"))), lon=data.lat * 2)
    data = data.assign_coords(band=pd.interval_range(0, 2)).set_index(station=["lat", "lon"])
    write_dataset(data, tmp_path / name)
    result = read(tmp_path / name)
    xr.testing.assert_equal(result.v.variable, data.v.variable)
    assert [result.attrs[key] for key in odd] == ["None", "True", '{"a": 1}', "2020-01-01 00:00:00", "me"]
    assert list(result.numbers) == [1.5, 2] and list(result.lon) == [2, 4, 6]
    assert list(result.kind.values) == list("xyx") and result.band[0] == "(0, 1]"
    with pytest.raises(DmastError, match="cannot hold the name 'm/s'"):
        write_dataset(dataset().rename(v="m/s"), tmp_path / f"other-{name}")


@both
def test_sinks_travel_to_tasks_and_take_only_whole_chunks(tmp_path, name):
    data = dataset()
    with open_output(tmp_path / name) as output:
        sink = pickle.loads(pickle.dumps(output.create(data.assign(v=data.v * 0), {"v": (8, 3)})["v"]))
        with pytest.raises(ValueError, match="cuts through"):
            sink[0:4, :] = 0
        sink[8:10, :] = data.v.values[8:]
        sink[0:8, :] = data.v.values[:8]
        assert not (tmp_path / name).exists()
    xr.testing.assert_equal(read(tmp_path / name), data)


@both
def test_an_earlier_result_takes_overwrite_and_survives_a_failure(tmp_path, name):
    path = tmp_path / name
    write_dataset(dataset(0), path)
    with pytest.raises(DmastError, match="--overwrite"):
        write_dataset(dataset(1), path)
    with pytest.raises(DmastError, match="disk is full"), open_output(path, overwrite=True) as output:
        output.write(dataset(1))
        raise OSError(errno.ENOSPC, "No space left on device")
    xr.testing.assert_equal(read(path), dataset(0))
    assert os.listdir(tmp_path) == [name]
    write_dataset(dataset(1), path, overwrite=True)
    xr.testing.assert_equal(read(path), dataset(1))
    assert os.listdir(tmp_path) == [name]


@both
def test_an_output_that_is_an_input_is_refused(tmp_path, name):
    path, link = tmp_path / name, tmp_path / f"link-{name}"
    write_dataset(dataset(), path)
    link.symlink_to(path)
    for source in (path, link, tmp_path / "o*", read(path)):
        with pytest.raises(DmastError, match="would overwrite the input"):
            write_dataset(dataset(1), path, inputs=[source], overwrite=True)
    xr.testing.assert_equal(read(path), dataset())


def test_an_output_that_holds_something_else_is_refused(tmp_path):
    dataset().to_netcdf(tmp_path / "theirs.nc")
    dataset().drop_vars("station").to_zarr(tmp_path / "theirs.zarr", consolidated=False)
    (tmp_path / "thesis.txt").write_text("chapter 1")
    write_dataset(dataset(), tmp_path / "annotated.zarr")
    (tmp_path / "annotated.zarr" / "notes.txt").write_text("mine")
    before = sorted(tmp_path.rglob("*"))
    for name in ("theirs.nc", "theirs.zarr", "thesis.txt", "annotated.zarr", "."):
        with pytest.raises(DmastError, match="did not write"):
            write_dataset(dataset(), tmp_path / name, overwrite=True)
    with pytest.raises(DmastError, match="would overwrite the input"):
        write_dataset(dataset(), tmp_path / "theirs.zarr" / "out.zarr", inputs=[tmp_path / "theirs.zarr"])
    assert sorted(tmp_path.rglob("*")) == before


def test_a_second_writer_is_refused(tmp_path):
    with open_output(tmp_path / "out.zarr") as output:
        output.write(dataset(0))
        with pytest.raises(DmastError, match="Another dmast process"):
            write_dataset(dataset(1), tmp_path / "out.zarr")
    xr.testing.assert_equal(read(tmp_path / "out.zarr"), dataset(0))


def test_urls_lose_their_credentials():
    text = "fill 's3://KEY:se/cr+et@bucket/a?.nc' https://token@host/b.nc?X-Amz-Signature=abc&x=1 -o c@d.zarr"
    assert redact(text) == "fill 's3://bucket/a?.nc' https://host/b.nc -o c@d.zarr"
