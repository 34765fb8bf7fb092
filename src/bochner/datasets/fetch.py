"""Downloading well-known data sets from the UCI Machine Learning Repository, resumably."""

import os
import zipfile
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from time import sleep
from urllib.parse import unquote
from urllib.request import getproxies, proxy_bypass

import urllib3

from bochner.engine.progress import track_progress
from bochner.errors import BochnerError
from bochner.redaction import redact_credentials

UCI_BASE_URL = "https://archive.ics.uci.edu/static/public"
_MAX_ATTEMPTS = 5  # in a row that bring no new byte
_BACKOFF_SECONDS = 1.0  # doubled after each such attempt
_MAX_DELAY_SECONDS = 120
_RETRYABLE_STATUSES = (408, 429, 500, 502, 503, 504)
# `_download_with_retries` does all retries, because it can resume.
_REDIRECT_POLICY = urllib3.Retry(None, connect=0, read=0, other=0, redirect=10, respect_retry_after_header=False)


@dataclass(frozen=True)
class DownloadSpec:
    path: str
    member: str
    target: str


DOWNLOADS = {
    "susy": DownloadSpec("279/susy.zip", "SUSY.csv.gz", "first"),
    "higgs": DownloadSpec("280/higgs.zip", "HIGGS.csv.gz", "first"),
    "covertype": DownloadSpec("31/covertype.zip", "covtype.data.gz", "last"),
}


def download_archive(name: str, directory: Path, mirror: str = UCI_BASE_URL) -> str:
    """Fetch an archive unless `directory` has it, and return the source to ingest from it."""
    entry = DOWNLOADS[name]
    base, separator, query = mirror.partition("?")
    archive, url = directory / PurePosixPath(entry.path).name, f"{base.rstrip('/')}/{entry.path}{separator}{query}"
    if not archive.exists():
        directory.mkdir(parents=True, exist_ok=True)
        partial = archive.with_suffix(".zip.partial")
        _download_with_retries(url, partial)
        try:
            with zipfile.ZipFile(partial) as bundle:
                if bundle.testzip() is not None:
                    raise zipfile.BadZipFile("a checksum does not match")
        except (zipfile.BadZipFile, zlib.error) as error:
            partial.unlink()
            raise BochnerError(
                f"The download of {name} is damaged ({error}). Run this again to start afresh."
            ) from error
        os.replace(partial, archive)
    return f"{archive}#{entry.member}"


class _RetryableStatusError(Exception):
    """The server is overloaded or restarting."""

    def __init__(self, response: urllib3.BaseHTTPResponse) -> None:
        super().__init__(f"the server answered {response.status} {response.reason}")
        self.delay = 0.0
        with suppress(urllib3.exceptions.InvalidHeader):
            self.delay = urllib3.Retry().get_retry_after(response) or 0.0


def _download_with_retries(url: str, partial: Path) -> None:
    failures, furthest = 0, 0
    while True:
        try:
            return _resume_download(url, partial)
        except (urllib3.exceptions.HTTPError, ConnectionError, _RetryableStatusError) as error:
            size = partial.stat().st_size if partial.exists() else 0
            failures, furthest = 0 if size > furthest else failures + 1, max(size, furthest)
            if failures == _MAX_ATTEMPTS or isinstance(error, ValueError):  # a malformed URL is a ValueError
                cause = redact_credentials(str(getattr(error, "reason", error)))
                raise BochnerError(f"The download failed ({cause}). Run this again to resume it.") from None
            backoff = _BACKOFF_SECONDS * 2 ** (failures - 1) if failures else 0
            sleep(min(max(backoff, getattr(error, "delay", 0)), _MAX_DELAY_SECONDS))


def _create_pool(url: urllib3.util.Url) -> urllib3.PoolManager:
    """urllib3 does not read the proxy variables itself."""
    proxies = getproxies()
    proxy = proxies.get(url.scheme or "http") or proxies.get("all")
    if not proxy or proxy_bypass(url.netloc or ""):
        return urllib3.PoolManager()
    proxy_url = urllib3.util.parse_url(proxy if "://" in proxy else f"http://{proxy}")
    headers = urllib3.make_headers(proxy_basic_auth=proxy_url.auth and unquote(proxy_url.auth))
    return urllib3.ProxyManager(proxy_url._replace(auth=None).url, proxy_headers=headers)


def _resume_download(url: str, partial: Path) -> None:
    have, parsed = partial.stat().st_size if partial.exists() else 0, urllib3.util.parse_url(url)
    headers = urllib3.make_headers(basic_auth=parsed.auth and unquote(parsed.auth))
    headers |= {"Range": f"bytes={have}-"} if have else {}
    url = parsed._replace(auth=None).url
    with (
        _create_pool(parsed) as pool,
        pool.request(
            "GET", url, headers=headers, preload_content=False, timeout=60, retries=_REDIRECT_POLICY
        ) as response,
    ):
        if response.status == 416:  # nothing lies beyond what is here
            return
        if response.status in _RETRYABLE_STATUSES:
            raise _RetryableStatusError(response)
        if response.status not in (200, 206):
            raise BochnerError(f"The server answered {response.status} {response.reason}. Try later, or pass --mirror.")
        # A server that ignores the range sends the file from its start.
        mode = "ab" if response.status == 206 else "wb"
        with partial.open(mode) as file, track_progress("Downloading", response.length_remaining, "bytes") as advance:
            for data in response.stream(1 << 16):
                advance(file.write(data))
