"""Where to work, as the command line and Python both say it."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class SchedulerOptions:
    scheduler: str | None = None
    """The address of a running Dask scheduler."""
    scheduler_file: str | None = None
    """The file that a running scheduler wrote its address to. With --workers, the file to write."""
    interface: str | None = None
    """The network interface, such as ib0, on which --workers listens. By default loopback."""
    tls_ca_file: str | None = None
    """The certificate authority of a cluster that uses TLS."""
    tls_cert: str | None = None
    """The certificate to present to it."""
    tls_key: str | None = None
    """That certificate's private key."""


@dataclass(frozen=True, kw_only=True)
class ClusterOptions(SchedulerOptions):
    workers: int | None = None
    """Start a local Dask cluster with this many workers. By default, threads use all the cores."""
