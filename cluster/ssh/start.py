"""Start a TLS cluster on SSH hosts, and keep it up until this is stopped. Run it on the first host, under tmux.

    python cluster/ssh/start.py CERTIFICATES SCHEDULER_HOST WORKER_HOST...

Every host needs this Python environment, of the version in .python-version, and the certificates at the same path.
"""

import signal
import sys
from pathlib import Path

import dask
from distributed import SSHCluster
from distributed.security import Security

from bochner.engine.tls import isolate_tls_errors


def main(certificates: str, *hosts: str) -> None:
    directory = Path(certificates).resolve()
    settings = {"require-encryption": True, "default-scheme": "tls", "tls.ca-file": str(directory / "ca.pem")}
    for role in ("client", "scheduler", "worker"):
        settings |= {f"tls.{role}.cert": str(directory / "cert.pem"), f"tls.{role}.key": str(directory / "key.pem")}
    # SSHCluster passes this process's configuration on to the hosts.
    dask.config.set({f"distributed.comm.{name}": value for name, value in settings.items()})
    isolate_tls_errors()
    private = {"dashboard": False, "dashboard_address": "127.0.0.1:0", "preload": ["bochner.engine.tls"]}
    scheduler = {"host": hosts[0], "port": 8786, "protocol": "tls", **private}
    with SSHCluster(
        list(hosts), scheduler_options=scheduler, worker_options=private | {"death_timeout": 60}, security=Security()
    ) as cluster:
        print(cluster.scheduler_address, flush=True)
        signal.sigwait({signal.SIGINT, signal.SIGTERM})


if __name__ == "__main__":
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM})
    main(*sys.argv[1:])
