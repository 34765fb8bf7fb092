"""A Dask preload that keeps one broken TLS connection from closing the others in its process.

CPython 3.13 and later leave a socket error in OpenSSL's per-thread error queue, and report it again for the next read
on any connection (python/cpython#148594). Dask serves all its connections from one thread.
"""

import ssl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

_CONTEXT = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)


def _clear_error_queue() -> None:
    """`ssl` does not expose ERR_clear_error, but calls it when a cipher list is invalid."""
    with suppress(ssl.SSLError):
        _CONTEXT.set_ciphers("invalid")


@contextmanager
def _clear_queue_on_error() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if not isinstance(error, ssl.SSLError):
            _clear_error_queue()
        raise


class _IsolatedSocket(ssl.SSLSocket):
    def do_handshake(self, block: bool = False) -> None:
        with _clear_queue_on_error():
            super().do_handshake(block)
        _clear_error_queue()  # a handshake succeeds even if sending its session tickets fails

    def read(self, *arguments: Any, **options: Any) -> Any:
        with _clear_queue_on_error():
            return super().read(*arguments, **options)

    def send(self, *arguments: Any, **options: Any) -> int:
        with _clear_queue_on_error():
            return super().send(*arguments, **options)


def isolate_tls_errors() -> None:
    """Apply the workaround to every TLS socket that this process opens from now on."""
    ssl.SSLContext.sslsocket_class = _IsolatedSocket


def dask_setup(server: object) -> None:
    """The entry point of `--preload bochner.engine.tls`."""
    isolate_tls_errors()
