"""The saved format: what it keeps, and what it refuses."""

import json
import shutil

import numpy as np
import pytest
import xarray as xr
from zarr.storage import LocalStore

import dmast
from dmast.models.saving import read_state, write_state


def test_state_comes_back_with_its_types(tmp_path):
    dates = xr.date_range("2000-02-29", periods=3, calendar="360_day", use_cftime=True)
    field = xr.DataArray(
        np.arange(6.0).reshape(3, 2),
        coords={"time": dates, "station": ["a", "longer"], "code": ("station", np.array([b"x", b"yz"]))},
        dims=("time", "station"),
        name="rain",
        attrs={"valid_max": np.float32(3.5)},
    )
    field.time.encoding["units"] = "days since 1850-01-01"
    plain = {"limits": (0, np.inf), "none": None, "keys": {1: "a", "$": 2}}
    arrays = [np.zeros((0, 3)), np.array(2.5), np.eye(2, dtype=bool), np.array(["2001-01-01"], "M8[ns]")]
    state = {"plain": plain, "arrays": arrays, "field": field, "set": field.to_dataset(), "day": dates[1]}
    write_state(tmp_path / "m", "Any", state)

    kind, back = read_state(tmp_path / "m")
    assert (kind, back["plain"], back["day"]) == ("Any", plain, dates[1])
    for found, saved in zip(back["arrays"], arrays, strict=True):
        np.testing.assert_array_equal(found, saved, strict=True)
    xr.testing.assert_identical(back["field"], field)
    xr.testing.assert_identical(back["set"], field.to_dataset())
    assert back["field"].time.encoding["units"] == "days since 1850-01-01"
    json.loads((tmp_path / "m/zarr.json").read_text(), parse_constant=pytest.fail)


def test_a_failure_at_any_write_leaves_the_earlier_model(tmp_path):
    class Failing(LocalStore):
        writes_left = 0

        async def set(self, key, value):
            Failing.writes_left -= 1
            if Failing.writes_left < 0:
                raise OSError("disk full")
            await super().set(key, value)

    write_state(tmp_path, "Any", {"a": np.ones(3)})
    for allowed in range(20):
        Failing.writes_left = allowed
        try:
            write_state(Failing(tmp_path), "Any", {"a": np.full(3, 2.0)})
            break
        except OSError:
            assert read_state(tmp_path)[1]["a"].tolist() == [1, 1, 1]
    assert allowed >= 3
    assert read_state(tmp_path)[1]["a"].tolist() == [2, 2, 2]
    assert len(list(tmp_path.glob("arrays-*"))) == 1


def test_only_a_model_is_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    xr.Dataset({"a": ("x", [1])}).to_zarr(tmp_path / "data.zarr", consolidated=False)
    before = sorted(tmp_path.rglob("*"))
    for target in (tmp_path, tmp_path / "notes.txt", tmp_path / "data.zarr"):
        with pytest.raises(dmast.DmastError, match="not a dmast model"):
            write_state(target, "Any", {})
        with pytest.raises(dmast.DmastError, match="no dmast model"):
            dmast.load(target)
    with pytest.raises(dmast.DmastError, match="no dmast model"):
        dmast.load(tmp_path / "absent")
    assert sorted(tmp_path.rglob("*")) == before


def test_a_newer_format_is_refused_by_name(tmp_path):
    write_state(tmp_path, "Any", {})
    root = tmp_path / "zarr.json"
    root.write_text(root.read_text().replace('"format_version": 1', '"format_version": 7'))
    with pytest.raises(dmast.DmastError, match="format version 7"):
        dmast.load(tmp_path)
    with pytest.raises(dmast.DmastError, match="format version 7"):
        write_state(tmp_path, "Any", {})


def test_lost_chunks_are_not_read_as_zeros(tmp_path):
    write_state(tmp_path, "Any", {"a": np.ones(3)})
    shutil.rmtree(next(tmp_path.glob("arrays-*/0/c")))
    with pytest.raises(dmast.DmastError, match="damaged"):
        read_state(tmp_path)


def test_a_file_can_only_name_a_model_class(tmp_path):
    write_state(tmp_path, "load", {})
    with pytest.raises(dmast.DmastError, match="does not have"):
        dmast.load(tmp_path)


def test_a_url_is_a_place_to_save():
    for value in (1.0, 2.0):
        write_state("memory://saved/model", "Any", {"a": np.full(2, value)})
    assert read_state("memory://saved/model")[1]["a"].tolist() == [2, 2]
