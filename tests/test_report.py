"""`dmast report` and `dmast demo`."""

import json
import os
import re
import shutil
import subprocess
from html import escape, unescape

import numpy as np
import pytest
import xarray as xr
from fields import FIXED, clouded, network, weather
from matplotlib.colors import LogNorm
from matplotlib.image import imread

import dmast
from dmast.cli.main import run
from dmast.labels import Flag
from dmast.report import demo, digest, html
from dmast.report.drawing import Chart, colour_scale

pytestmark = pytest.mark.filterwarnings("error", "ignore:Glyph")  # the command hides libraries' warnings
MARKUP = "</title></td><script>document.title = 'ran'</script><img src=x> $\\bad{$ & \"é\" 海"
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    field = clouded(weather(20)).assign_attrs(long_name=MARKUP, units=MARKUP[-20:], **{"<b>key": MARKUP})
    field[:, :3, :3] = field[7] = np.nan
    path = tmp_path_factory.mktemp("report") / "<i>sst.zarr"
    dmast.fill(field.to_dataset().assign_attrs(title=MARKUP), to=path, **FIXED)
    return path


@pytest.fixture(scope="module")
def page(store):
    assert run(["report", store, "-o", store.parent / "report.html", "--date", "2020-01-05", "-q"]) == 0
    return store.parent / "report.html"


@pytest.fixture
def unrendered(monkeypatch):
    """Figures are made but not rasterised, which is most of a report's time."""
    monkeypatch.setattr(html, "picture", lambda figure, description: f"[{description}]")


def test_the_page_has_each_section_with_the_stores_numbers(store, page):
    text = page.read_text(encoding="utf-8")
    sections = ["Maps", "Coverage", "Series", "Held-out scores", "Leading patterns", "Settings"]
    assert re.findall("<h3>(.*?)</h3>", text) == sections
    assert 'alt="sst on 2020-01-05"' in text
    assert f"{(xr.open_zarr(store).sst_flag == Flag.FILLED).values.sum():,} values" in text
    for rmse in dmast.validate(store, **FIXED).rmse.values[0]:
        assert f"<td>{rmse:#.3g}</td>" in text
    assert escape(MARKUP) in text and not re.search('<script|<[bi]>|src=(?!"data:)(?!x&gt;)', text)


@pytest.mark.skipif(CHROMIUM is None, reason="needs Chromium on the PATH")
def test_a_browser_shows_every_picture_and_attributes_as_text(page, tmp_path):
    probe = tmp_path / "probe.html"
    probe.write_text(
        f"""<iframe src="{page.as_uri()}" width=1200 onload="
            const page = this.contentDocument;
            document.body.textContent = JSON.stringify({{
                title: page.title,
                name: page.querySelector('h2 + p').textContent,
                injected: page.querySelectorAll('script, b, i').length,
                widths: [...page.images].map(image => image.naturalWidth),
                overflows: page.documentElement.scrollWidth > 1200,
            }})"></iframe>"""
    )
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-sync"
    flags += " disable-component-update allow-file-access-from-files dump-dom"
    flags += " no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    command = [CHROMIUM, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={tmp_path / 'profile'}"]
    dom = subprocess.run([*command, probe.as_uri()], capture_output=True, check=True, timeout=120).stdout
    seen = json.loads(unescape(re.search("<body>(.*)</body>", dom.decode(), re.DOTALL)[1]))
    assert (seen["title"], seen["name"]) == ("<i>sst.zarr", MARKUP)
    assert (seen["injected"], seen["overflows"]) == (0, False)
    assert len(seen["widths"]) == 4 and min(seen["widths"]) > 1000


def test_flags_are_counted_in_pieces_and_maps_are_thinned(store, monkeypatch):
    monkeypatch.setattr(digest, "_PIXELS", 6)
    result = xr.open_zarr(store).chunk(time=3, lat=5, lon=7)
    found = digest.Digest.of(result, "sst", "time", ("lat", "lon"), values=200)
    has = result.sst_flag.values == np.arange(len(Flag))[:, None, None, None]
    np.testing.assert_array_equal(found.per_step, has.sum(axis=(2, 3)).T)
    np.testing.assert_array_equal(found.per_cell, has.sum(axis=1)[:, ::3, ::3])


@pytest.mark.parametrize(
    ("field", "options", "expected"),
    [
        (clouded(network(20)).convert_calendar("noleap"), ["--date", "2020-01-03"], "[sst on 2020-01-03]"),
        (clouded(weather(10)).expand_dims(depth=[5, 50]), ["--level", 1, "--date", "2020-01"], "at depth 50"),
        (clouded(weather(30))[:, 3, 3].drop_vars("time"), [], "[series of sst]"),
        (clouded(weather(1)), [], "There are none: sst does not vary"),
    ],
    ids=["stations", "levels", "one series", "one step"],
)
def test_other_shapes_are_drawn(tmp_path, unrendered, field, options, expected):
    dmast.fill(field, to=tmp_path / "out.nc", **FIXED).close()
    assert run(["report", tmp_path / "out.nc", "-o", tmp_path / "report.html", *options]) == 0
    assert expected in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_colours_and_proportions_suit_the_field():
    normal = np.random.default_rng(0).standard_normal(1000)
    name, scale = colour_scale(normal)
    assert name == "RdBu_r" and scale.vmin == -scale.vmax
    assert isinstance(colour_scale(np.exp(2 * normal))[1], LogNorm)
    assert colour_scale(np.append(290 + normal, 1e6))[1].vmax < 295
    across_date_line = xr.Dataset(coords={"lat": [55.0, 60, 65], "lon": [170.0, -180, -170]})
    assert Chart.of(across_date_line, ("lat", "lon")).ratio == pytest.approx(1)


def test_a_bad_request_is_named_and_replaces_nothing(store, page, tmp_path, capsys):
    before = page.read_bytes()
    (tmp_path / "thesis.html").write_text("mine")
    weather(2).to_netcdf(tmp_path / "raw.nc")
    for arguments, cause in (
        ([store, "-o", tmp_path / "thesis.html"], "something other than a report"),
        ([tmp_path / "raw.nc", "-o", page], "not a result of dmast"),
        ([store, "-o", page, "--var", "air"], "choose from: sst"),
        ([store, "-o", page, "--date", "1999-01-01"], "from 2020-01-01 to 2020-01-20"),
        ([store, "-o", page, "--memory", "100MB"], "raise --memory"),
    ):
        assert run(["report", *arguments]) == 1
        assert cause in capsys.readouterr().err
    assert (page.read_bytes(), (tmp_path / "thesis.html").read_text()) == (before, "mine")


def test_the_demo_beats_the_baselines_and_draws_its_picture(tmp_path, capsys, monkeypatch):
    pacific = demo.sea_temperature().sel(longitude=slice(250, 285))
    monkeypatch.setattr(demo, "sea_temperature", lambda: pacific)
    assert run(["demo", "-o", tmp_path]) == 0
    printed = {
        name: float(rmse) for name, rmse in re.findall(r"^  (\w+) +(\S+)", capsys.readouterr().out, re.M)
    }
    hidden = xr.load_dataset(tmp_path / "cloudy.nc").sst.isnull()
    miss = (xr.load_dataset(tmp_path / "filled.zarr").sst - pacific).where(hidden)
    assert printed["dmast"] == pytest.approx(np.sqrt(np.square(miss).mean()).item(), rel=0.01)
    assert printed["dmast"] < 0.6 * min(printed["climatology"], printed["interpolation"])
    assert imread(tmp_path / "demo.png").std() > 0.1


def test_the_demo_leaves_a_users_file_of_the_same_name(tmp_path, capsys):
    (tmp_path / "cloudy.nc").write_text("mine")
    assert run(["demo", "-o", tmp_path]) == 1
    assert "cloudy.nc exists" in capsys.readouterr().err and (tmp_path / "cloudy.nc").read_text() == "mine"
