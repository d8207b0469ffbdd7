"""`eofs` against a dense singular value decomposition."""

import numpy as np
import pytest
import xarray as xr
from fields import FIXED, clouded, weather
from numpy.testing import assert_allclose

import dmast

pytestmark = pytest.mark.filterwarnings("error")
FIELD = weather().where(lambda field: (field.lat > -19) | (field.lon > 2))


@pytest.mark.parametrize("kind", ["memory", "dask", "file"])
def test_modes_are_the_leading_singular_vectors(tmp_path, kind):
    turned = FIELD.transpose("lon", "time", "lat")
    turned.to_netcdf(tmp_path / "in.nc")
    source = {"memory": turned, "dask": turned.chunk(lat=5, lon=7, time=25), "file": tmp_path / "in.nc"}[kind]
    found = dmast.eofs(source, modes=3)
    anomaly = (FIELD - FIELD.mean("time")).fillna(0).values.reshape(40, -1).astype(float)
    u, singular, vt = np.linalg.svd(anomaly, full_matrices=False)
    assert_allclose(found.singular_value, singular[:3], rtol=1e-3)
    assert_allclose(found.explained, singular[:3] ** 2 / np.sum(singular**2), rtol=2e-3)
    summed = (found.series * found.pattern).sum("mode").transpose(*FIELD.dims).values.reshape(40, -1)
    assert_allclose(summed, (u[:, :3] * singular[:3]) @ vt[:3], atol=0.02)
    xr.testing.assert_allclose(found["mean"].T, FIELD.mean("time"))
    assert (found.pattern.isnull() == FIELD[0].isnull()).all()


def test_a_result_of_fill_gives_as_many_modes_as_it_has():
    filled = dmast.fill(clouded(weather(3)), **FIXED)
    found = dmast.eofs(filled, modes=5)
    assert found.sizes["mode"] == 2 and found.explained.sum() == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize(
    ("source", "modes", "message"),
    [
        (xr.Dataset({"a": FIELD, "b": FIELD}), 1, "among a, b"),
        (FIELD * 0, 1, "not vary"),
        (FIELD, 0, "1 or more"),
    ],
)
def test_what_has_no_modes_is_refused(source, modes, message):
    with pytest.raises(dmast.DmastError, match=message):
        dmast.eofs(source, modes)
