"""dmast as a process: what it imports, what it prints, and how it stops."""

import signal
import subprocess
import sys
import time

import psutil
from fields import clouded, weather

from dmast.cli.main import COMMANDS, run


def python(*arguments, cwd=None):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, check=True)


def test_help_does_not_wait_for_the_scientific_libraries():
    script = f"""if True:
        import sys
        from dmast.cli.main import run
        assert not any(run([*words, "--help"]) for words in [[], *zip({list(COMMANDS)})])
        print("loaded:", *{{"numpy", "xarray", "dask", "zarr"}} & sys.modules.keys())
    """
    assert python("-c", script).stdout.endswith("loaded:\n")


def test_a_script_needs_no_guard_and_prints_no_warning(tmp_path):
    clouded(weather(20)).to_netcdf(tmp_path / "sst.nc")
    (tmp_path / "script.py").write_text(
        "import dmast, xarray as xr\n"
        "sst = xr.open_dataset('sst.nc', chunks={}).sst\n"
        "dmast.fill(sst[:-1], to='sst.zarr')\n"
        "dmast.update('sst.zarr', sst[-1:])\n"
        "print(xr.open_zarr('sst.zarr').sst.count().values)\n"
    )
    done = python("script.py", cwd=tmp_path)
    assert (done.stdout, done.stderr) == (f"{20 * 12 * 16}\n", "")


def test_ctrl_c_leaves_no_output_and_no_process(tmp_path):
    clouded(weather(100, 100, 100)).to_netcdf(tmp_path / "sst.nc")
    command = [sys.executable, "-m", "dmast", "fill", "sst.nc", "-o", "out.zarr", "--workers", "1"]
    with psutil.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        while process.poll() is None and len(list(tmp_path.iterdir())) == 1:
            time.sleep(0.02)
        family = [process, *process.children(recursive=True)]
        for member in family:  # as a terminal does
            member.send_signal(signal.SIGINT)
        assert process.stderr.read().strip() == "dmast: error: interrupted"
    assert process.returncode == 130 and len(family) > 1
    # Python's resource tracker ends when it sees that its parent has, which takes it a moment.
    _, left = psutil.wait_procs(family[1:], timeout=3)
    assert not [p for p in left if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
    assert [path.name for path in tmp_path.iterdir()] == ["sst.nc"]


def test_a_wrong_command_line_gets_one_line(capsys):
    for arguments, cause in ((["fil"], "No such command"), (["validate", "a.nc", "--rank", "x"], "--rank")):
        assert run(arguments) == 2
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line
