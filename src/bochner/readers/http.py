"""Random access to files on HTTP servers, including servers without Range or Content-Length."""

import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import aiohttp
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem
from fsspec.spec import AbstractBufferedFile

from bochner.errors import BochnerError
from bochner.redaction import redact_credentials

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=60, sock_read=60)
_PREFIX_BYTES = 1 << 20


async def _create_session(**arguments: Any) -> aiohttp.ClientSession:
    """aiohttp's defaults ignore the proxy variables and abort any download after five minutes."""
    return aiohttp.ClientSession(trust_env=True, timeout=_TIMEOUT, **arguments)


@contextmanager
def _translate_errors(url: str) -> Iterator[None]:
    """aiohttp's exceptions quote the URL with its credentials, so none is chained."""
    label = redact_credentials(url)
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"There is no file at {label}.") from None
    except aiohttp.ClientResponseError as error:
        raise BochnerError(f"Cannot read {label}: the server answered {error.status} {error.message}.") from None
    except (aiohttp.ClientError, TimeoutError) as error:
        raise BochnerError(f"Cannot read {label}: {redact_credentials(str(error) or 'timeout')}.") from None


class SeekableHTTPFileSystem(HTTPFileSystem):
    """Downloads a file once if its server has no byte ranges. The copy is unlinked, so a kill leaves nothing."""

    cachable = False  # a download must not outlive the ingestion that made it
    translate_errors = staticmethod(_translate_errors)

    def __init__(self, **options: Any) -> None:
        super().__init__(get_client=_create_session, **options)
        self._range_support: dict[str, bool] = {}
        self._downloads: dict[str, IO[bytes]] = {}
        self._download_lock = threading.Lock()

    async def _fetch_prefix(self, url: str, size: int) -> tuple[bytes, bool]:
        session = await self.set_session()
        async with session.get(self.encode_url(url), headers={"Range": f"bytes=0-{size - 1}"}) as response:
            if response.status == 416:  # the file is empty
                return b"", False
            self._raise_not_found_for_status(response, url)
            prefix = b""
            while len(prefix) < size and (chunk := await response.content.read(size - len(prefix))):
                prefix += chunk
            return prefix, response.status == 206

    async def _cat_file(self, url: str, *arguments: Any, **options: Any) -> bytes:
        with _translate_errors(url):
            return await super()._cat_file(url, *arguments, **options)

    async def _info(self, url: str, **options: Any) -> dict[str, Any]:
        with _translate_errors(url):
            return await super()._info(url, **options)

    def read_prefix(self, url: str) -> bytes:
        """Return the first bytes at `url`, or none if the server answers with an error status."""
        with _translate_errors(url):
            try:
                return sync(self.loop, self._fetch_prefix, url, _PREFIX_BYTES)[0]
            except (FileNotFoundError, aiohttp.ClientResponseError):
                return b""

    def check_readable(self, url: str) -> None:
        """Raise with the server's status or the connection error, which `exists` would hide."""
        with _translate_errors(url):
            is_partial = sync(self.loop, self._fetch_prefix, url, 1)[1]
            self._range_support[url] = is_partial and bool(self.info(url)["size"])

    def supports_byte_ranges(self, url: str) -> bool:
        if url not in self._range_support:
            self.check_readable(url)
        return self._range_support[url]

    def size(self, path: str) -> int:
        with self.open(path) as file:
            return file.size

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        with _translate_errors(path):
            if self.supports_byte_ranges(path):
                return super()._open(path, mode, **options)
            with self._download_lock:
                if path not in self._downloads:
                    download = tempfile.TemporaryFile()  # noqa: SIM115
                    sync(self.loop, self._get_file, path, download)
                    self._downloads[path] = download
                return _DownloadedFile(self, path, size=self._downloads[path].seek(0, 2), cache_type="none")

    def read_download(self, url: str, start: int, end: int) -> bytes:
        with self._download_lock:
            self._downloads[url].seek(start)
            return self._downloads[url].read(end - start)

    def __del__(self) -> None:
        for download in self._downloads.values():
            download.close()


class _DownloadedFile(AbstractBufferedFile):
    """A file position of its own in a shared download."""

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self.fs.read_download(self.path, start, end)
