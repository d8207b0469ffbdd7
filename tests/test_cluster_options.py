"""--workers and --scheduler: what is started, where it listens, and that nothing outlives the command."""

import os
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from dmast.cli import cluster
from dmast.cli.cluster import connect
from dmast.errors import DmastError

BUSY = """
import time
from dmast.cli.cluster import connect
try:
    with connect(1, None, "1GB") as client:
        client.submit(divmod, 1, 0).exception()
        task = client.submit(time.sleep, 60)
        while not any(client.call_stack().values()):
            time.sleep(0.01)
        print("busy", flush=True)
        task.result()
except KeyboardInterrupt:
    print("stopped")
"""


@pytest.mark.skipif(sys.platform == "win32", reason="process groups")
def test_a_local_cluster_is_on_loopback_and_quiet_and_ends_on_ctrl_c():
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", BUSY], text=True, start_new_session=True, **pipes) as command:
        try:
            assert command.stdout.readline() == "busy\n"
            family = [command, *command.children(recursive=True)]
            sockets = [each for process in family for each in process.net_connections()]
            assert sum(each.status == "LISTEN" for each in sockets) >= 2
            assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
        finally:
            os.killpg(command.pid, signal.SIGINT)
        assert command.communicate(timeout=20) == ("stopped\n", "")
    _, alive = psutil.wait_procs(family[1:], timeout=0.5)
    assert not [process for process in alive if process.status() != psutil.STATUS_ZOMBIE]


def test_no_option_means_no_cluster():
    with connect(None, None) as client:
        assert client is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ((2, "tcp://127.0.0.1:1", None), "only one"),
        ((8, None, "1GB"), r"8 workers and the driver need \d"),
        ((1, None, "lots"), "not an amount of memory"),
    ],
)
def test_impossible_options_are_refused_before_anything_starts(options, message):
    with pytest.raises(DmastError, match=message), connect(*options):
        pass


def test_an_address_where_nothing_answers_is_named(monkeypatch):
    monkeypatch.setattr(cluster, "_CONNECT_SECONDS", 0.2)
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{reserved.getsockname()[1]}"
        with (
            pytest.raises(DmastError, match=f"no Dask scheduler answers at {address}"),
            connect(None, address),
        ):
            pass
