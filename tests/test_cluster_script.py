"""cluster/start.sh: a real scheduler and worker, and a fill on them from the command line."""

import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import fields
import psutil
import pytest
import xarray as xr

import dmast
from dmast.cli.main import run

SCRIPT = Path(__file__).parents[1] / "cluster" / "start.sh"
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="a shell script")


def started(stack, folder, *arguments):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    environment.pop("DMAST_HOST", None)
    process = psutil.Popen(["sh", SCRIPT, *arguments], cwd=folder, env=environment, stderr=subprocess.DEVNULL)
    stack.enter_context(process)
    stack.callback(lambda: [each.kill() for each in [process, *process.children(recursive=True)]])
    return process


def address_in(file):
    for _ in range(600):
        if file.exists() and file.read_text().rstrip().endswith("}"):
            return json.loads(file.read_text())["address"]
        time.sleep(0.05)
    raise TimeoutError("the scheduler did not start")


def test_a_fill_on_the_scripts_cluster_equals_one_on_threads(tmp_path, monkeypatch):
    gappy = fields.clouded(fields.weather(steps=16)).rename("t")
    gappy.to_netcdf(tmp_path / "in.nc")
    (elsewhere := tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        scheduler = started(stack, elsewhere, "scheduler", "--port", "0", "--scheduler-file", "at.json")
        address = address_in(elsewhere / "at.json")
        workers = started(stack, elsewhere, "workers", address, "--nworkers", "1", "--local-directory", ".")
        assert run(["fill", "in.nc", "-o", "out.zarr", "--scheduler", address, "--quiet"]) == 0
        family = [scheduler, workers, *workers.children(recursive=True)]
        assert {each.laddr.ip for process in family for each in process.net_connections()} == {"127.0.0.1"}
    xr.testing.assert_allclose(xr.open_zarr("out.zarr").t, dmast.fill(gappy).t, atol=1e-3)


def test_the_script_says_how_to_call_it():
    result = subprocess.run(["sh", SCRIPT, "workers"], capture_output=True, text=True)
    assert (result.returncode, result.stderr[:6]) == (2, "usage:")
