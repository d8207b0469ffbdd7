"""Run a dmast command on workers that SLURM starts.

    python cluster/slurm.py --interface ib0 --jobs 4 --cores 16 --memory 64GB -- fill in.zarr -o out.zarr

The scheduler and the driver run in this process. Connections use TLS with a key made for this run, so other
users of the cluster cannot send work. The jobs are cancelled when the command ends.
"""

import argparse
import signal
import subprocess
import sys
from pathlib import Path

from dask_jobqueue import SLURMCluster
from distributed import Client

from dmast.cli.main import run


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--interface", required=True, help="the network that joins the nodes, such as ib0")
    parser.add_argument("--jobs", type=int, default=1, help="how many jobs to submit")
    parser.add_argument("--cores", type=int, required=True, help="for each job; each core is a worker")
    parser.add_argument("--memory", required=True, help="for each job, such as 64GB")
    parser.add_argument("--walltime", default="01:00:00")
    parser.add_argument("--queue", help="the partition")
    parser.add_argument("--account")
    parser.add_argument("--logs", type=Path, default=Path("dmast-slurm"), help="a folder that all nodes see")
    parser.add_argument("command", nargs="+", help="the arguments of dmast, after --")
    return parser.parse_args()


def main() -> int:
    options = parse()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    logs = options.logs.resolve()
    logs.mkdir(parents=True, exist_ok=True)
    with (
        SLURMCluster(
            cores=options.cores,
            processes=options.cores,
            memory=options.memory,
            walltime=options.walltime,
            queue=options.queue,
            account=options.account,
            interface=options.interface,
            security=True,
            shared_temp_directory=str(logs),
            log_directory=str(logs),
            job_name="dmast",
            scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            worker_extra_args=["--no-dashboard", "--dashboard-address", "127.0.0.1:0"],
            # Dask's default makes glibc map and unmap every temporary array.
            job_script_prologue=["export MALLOC_TRIM_THRESHOLD_=67108864 MALLOC_MMAP_THRESHOLD_=33554432"],
        ) as cluster,
        Client(cluster) as client,
    ):
        # dask-jobqueue only logs a job that SLURM refuses, and the wait below would never end.
        if status := subprocess.run(
            ["sbatch", "--test-only"], input=cluster.job_script(), text=True
        ).returncode:
            return status
        cluster.scale(jobs=options.jobs)
        print(f"waiting for the first job; its log will be in {logs}", file=sys.stderr)
        client.wait_for_workers(options.cores)
        return run(options.command)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
