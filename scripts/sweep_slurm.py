"""Run a sweep on SLURM: `python scripts/sweep_slurm.py FILE.yaml OUT QUEUE INTERFACE`.

The nodes need lens-arith[cluster] and no shared file system. A Dask scheduler runs whatever it is
sent, so INTERFACE (such as ib0) should be the cluster's own network; traffic on it is encrypted
with keys made for this run, which needs the `cryptography` package.
"""

import sys

from dask_jobqueue import SLURMCluster
from distributed import Client

import lens_arith as la

if __name__ == "__main__":
    sweep, out, queue, interface = sys.argv[1:]
    cluster = SLURMCluster(
        queue=queue,
        interface=interface,
        security=True,
        cores=4,
        processes=1,
        memory="32GB",
        walltime="02:00:00",
        job_extra_directives=["--gres=gpu:1"],
    )
    cluster.scale(jobs=4)
    with cluster, Client(cluster) as client:
        print(la.run_sweep(sweep, out, client=client))
