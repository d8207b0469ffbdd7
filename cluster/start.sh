#!/bin/sh
# Start one part of a Dask cluster for dmast, in the foreground.
#
#   start.sh scheduler [OPTION...]         prints the address to give to workers and to `dmast --scheduler`
#   start.sh workers ADDRESS [OPTION...]   one single-threaded worker process for each core
#
# Both listen on DMAST_HOST, which is 127.0.0.1 unless set. Options go to `dask scheduler` or `dask worker`
# and override those below. Whoever can connect to a Dask process can run code as you: see README.md.
set -eu

host=${DMAST_HOST:-127.0.0.1}
role=${1:-}

case $role:$# in
scheduler:*)
    shift
    exec dask scheduler --host "$host" --no-dashboard --dashboard-address 127.0.0.1:0 "$@"
    ;;
workers:[2-9] | workers:[1-9][0-9]*)
    address=$2
    shift 2
    # Dask's default makes glibc map and unmap every temporary array. These are glibc's usual limits.
    export MALLOC_TRIM_THRESHOLD_=67108864 MALLOC_MMAP_THRESHOLD_=33554432
    exec dask worker "$address" --host "$host" --no-dashboard --dashboard-address 127.0.0.1:0 \
        --nworkers -1 --nthreads 1 "$@"
    ;;
*)
    echo "usage: $0 scheduler [OPTION...] | $0 workers ADDRESS [OPTION...]" >&2
    exit 2
    ;;
esac
