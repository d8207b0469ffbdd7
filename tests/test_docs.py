"""The examples and the manual's Python code run as written.

A page's ```python blocks run in order in one namespace, in a folder that holds `sst.nc` and `today.nc`.
A block that needs a cluster or a bucket is fenced as ```py, and is only compiled.
"""

import re
import runpy
import shlex
import sys
from pathlib import Path

import click
import numpy as np
import pandas as pd
import pytest
import xarray as xr

from dmast.cli.main import COMMANDS, dmast

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def command(name):
    return dmast.get_command(click.Context(dmast), name)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    t, y, x = np.ogrid[:61, :12, :16]
    values = 18 + np.sin(t / 5 + x / 6) * np.cos(y / 7) + rng.normal(0, 0.05, (61, 12, 16))
    values[rng.random(values.shape) < 0.3] = np.nan
    coords = {
        "time": pd.date_range("2024-01-01", periods=61),
        "lat": 35 + 0.25 * np.arange(12),
        "lon": -5 + 0.25 * np.arange(16),
    }
    sst = xr.DataArray(values.astype("float32"), coords, name="sst", attrs={"units": "degC"})
    monkeypatch.chdir(tmp_path)
    sst[:-1].to_netcdf("sst.nc")
    sst[-1:].to_netcdf("today.nc")


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "py(?:thon)?")], ids=lambda path: path.name)
def test_python_in_the_manual_runs(folder, page):
    namespace = {"__name__": "__main__"}
    for code in blocks(page, "python"):
        exec(compile(code, page.name, "exec"), namespace)
    for code in blocks(page, "py"):
        compile(code, page.name, "exec")


@pytest.mark.parametrize("script", sorted(ROOT.glob("examples/*.py")), ids=lambda path: path.name)
def test_example_runs(folder, script, monkeypatch):
    monkeypatch.setattr(sys, "argv", [str(script)])
    runpy.run_path(str(script), run_name="__main__")


def test_commands_in_the_manual_parse():
    lines = [
        line
        for page in PAGES
        for block in blocks(page, "(?:sh|bash|console)")
        for line in block.replace("\\\n", " ").splitlines()
    ]
    calls = [
        shlex.split(line.removeprefix("$ "), comments=True)
        for line in lines
        if re.match(r"(\$ )?dmast \w", line)
    ]
    assert calls
    for _, name, *arguments in calls:
        assert name in COMMANDS
        known = {
            option
            for parameter in command(name).params
            for option in parameter.opts + parameter.secondary_opts
        }
        assert {word.split("=")[0] for word in arguments if word.startswith("--")} <= known | {"--help"}, (
            arguments
        )


@pytest.mark.parametrize("name", COMMANDS)
def test_every_option_is_in_the_reference(name):
    reference = (ROOT / "docs/cli.md").read_text(encoding="utf-8")
    assert f"dmast {name}" in reference
    options = [max(p.opts, key=len) for p in command(name).params if isinstance(p, click.Option)]
    assert [option for option in options if option not in reference] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!\w+:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
