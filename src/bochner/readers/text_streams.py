"""Text files as runs of whole lines of UTF-8."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from itertools import chain, islice, pairwise
from typing import IO, Any

import numpy as np
import webencodings

from bochner.data.limits import MAX_LINE_BYTES
from bochner.engine.selection import get_active_executor
from bochner.errors import BochnerError
from bochner.files import is_local
from bochner.readers.locations import HEAD_BYTES, FileSignature, InputFile

Bytes = bytes | bytearray
LINE_PATTERN = r"[^\r\n]*+(?:\r*+\n|\r)|[^\r\n]++"  # Python's csv module on Windows can end a line with \r\r\n
_MIN_HEAD_LINES = 64
_LINE_END_WINDOW_BYTES = 1 << 16


def decode_stream(content: IO[bytes], encoding: str, block_size: int = HEAD_BYTES) -> tuple[Iterator[str], str]:
    """The decoded blocks of `content` and the codec name. A byte order mark takes precedence over `encoding`."""
    try:
        "".encode(encoding)  # unlike codecs.lookup, this rejects non-text codecs such as "hex"
    except LookupError as error:
        raise BochnerError(f"Unknown encoding {encoding!r}. Use a Python codec name, such as windows-1252.") from error
    codec, blocks = codecs.lookup(encoding), iter(partial(content.read, block_size), b"")
    if codec.name.startswith("utf-32"):  # its byte order mark starts with that of UTF-16
        return codecs.iterdecode(blocks, codec.name), codec.name
    decoded, used = webencodings.iter_decode(blocks, webencodings.Encoding(codec.name, codec), errors="strict")
    return decoded, used.codec_info.name


def decode_lines(data: Bytes, label: str, first_line: int) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError as error:
        line = first_line + data.count(b"\n", 0, error.start)
        raise BochnerError(f"{label}, line {line}: not UTF-8. Pass `encoding=...`, such as windows-1252.") from error


def split_lines(text: str) -> Iterator[str]:
    """Lines with their terminators. `str.splitlines` would also split at form feeds and Unicode separators."""
    return (match[0] for match in re.finditer(LINE_PATTERN, text))


@dataclass(frozen=True)
class LineBatch:
    data: Bytes
    first_line: int  # the number of the first line, from 1
    count: int
    source_fraction: float  # of the stored file
    origin: tuple[InputFile, int] | None = None  # the file and offset, if workers can read the data there
    may_have_quotes: bool = True

    def __reduce__(self) -> tuple[Any, ...]:
        """Reading the file is several times faster for a worker than being sent its content."""
        fields = (self.first_line, self.count, self.source_fraction)
        return (
            (LazyLineBatch, (*self.origin, len(self.data), *fields))
            if self.origin
            else (LineBatch, (self.data, *fields))
        )


@dataclass(frozen=True)
class LazyLineBatch:
    """`LineBatch` as a worker gets them."""

    file: InputFile
    offset: int
    size: int
    first_line: int
    count: int
    source_fraction: float
    may_have_quotes = True

    @cached_property
    def data(self) -> bytes:
        data = self.file.filesystem.cat_file(self.file.path, start=self.offset, end=self.offset + self.size)
        if count_byte(data, b"\n" if b"\n" in data else b"\r") != self.count:
            raise BochnerError(f"{self.file.label} changed while it was being read.")
        return data


def count_lines(lines: LineBatch) -> int:
    """Unlike `lines.count`, this includes a last line that has no terminator."""
    return lines.count + (not lines.data.endswith((b"\n", b"\r")))


@dataclass(frozen=True)
class LineSpan:
    """A byte range of whole lines."""

    start: int
    stop: int
    first_line: int
    line_count: int  # of terminated lines


@dataclass(frozen=True)
class TextFile:
    file: InputFile
    encoding: str
    head: str  # whole lines from the start
    newline: bytes

    @classmethod
    def open(cls, file: InputFile, encoding: str) -> "TextFile":
        head, is_complete = "", True
        with file.open_decompressed() as (content, _):
            try:
                blocks, encoding = decode_stream(content, encoding)
                for block in blocks:
                    if len(head) > MAX_LINE_BYTES or head.count("\n") + head.count("\r") >= _MIN_HEAD_LINES:
                        is_complete = False
                        break
                    head += block
            except UnicodeError as error:
                raise BochnerError(
                    f"{file.label} is not {encoding} text ({error}). Pass `encoding=...`, such as windows-1252 or "
                    "utf-16-le, or `format=...`, or save it as CSV."
                ) from error
        newline = "\n" if "\n" in head or "\r" not in head else "\r"
        _check_line_lengths(head.encode(), newline.encode(), file.label, 1)
        return cls(file, encoding, head if is_complete else head[: head.rfind(newline) + 1], newline.encode())

    @property
    def is_utf8(self) -> bool:
        return self.encoding in ("utf-8", "utf-8-sig")

    def iter_line_batches(self, size: int, skip: int = 0, quote: bytes = b"") -> Iterator[LineBatch]:
        """About `size` bytes at a time, never cut inside a quoted cell, after the first `skip` lines."""
        is_shared = cache(partial(self._is_readable_by_workers, size))
        for index, (lines, offset) in enumerate(self.read_line_batches(size, skip, quote)):
            # A caller that samples the first batch does not wait for the workers.
            yield replace(lines, origin=(self.file, offset)) if index and is_shared() else lines

    def read_line_batches(
        self, size: int, skip: int, quote: bytes, span: LineSpan | None = None
    ) -> Iterator[tuple[LineBatch, int]]:
        """Yield the batches of `span` or of the whole file, each with its offset in the UTF-8 content."""
        stored_size = self.file.filesystem.size(self.file.path) or np.inf
        line, end, remaining = (span.first_line, span.start, span.stop - span.start) if span else (1, 0, np.inf)
        position, rest = end, bytearray()
        with self.file.open_at(span.start) if span else self.file.open_decompressed() as (content, stored):
            block_size = int(min(size, max(HEAD_BYTES, 20 * stored_size)))
            blocks = None if self.is_utf8 else decode_stream(content, self.encoding, block_size)[0]
            decoded = blocks and pairwise(chain(filter(None, blocks), [""]))
            while True:
                data: Bytes
                if decoded:
                    text, following = next(decoded, ("", ""))
                    data, is_last = rest + text.encode(), not following
                elif span and not rest and is_local(self.file.filesystem):
                    is_last = remaining < 1.25 * block_size  # earlier batches fall short by part of a line
                    data = (
                        content.read(int(remaining))
                        if is_last
                        else _read_whole_lines(content, block_size, self.newline)
                    )
                else:  # Arrow validates UTF-8 as it parses
                    data, is_last = _read_block(content, rest, int(min(block_size, remaining)))
                if not data:
                    break
                remaining -= len(data) - len(rest)
                _check_line_lengths(data, self.newline, self.file.label, line)
                # `in` is the faster, but it holds the GIL, for which the readers of spans compete.
                has_quotes = bool(quote) and (count_byte(data, quote) > 0 if span else quote in data)
                cut = len(data) if is_last or not remaining else self._find_batch_end(data, quote * has_quotes)
                rest, end = bytearray(data[cut:]), end + cut
                if isinstance(data, bytearray):
                    del data[cut:]
                else:
                    data = data[:cut]
                if line == 1:
                    data = data.removeprefix(codecs.BOM_UTF8)
                if line <= skip:
                    ends = [match.end() for match in islice(re.finditer(LINE_PATTERN.encode(), data), skip - line + 1)]
                    data, line = data[max(ends, default=0) :], line + len(ends)
                count = count_byte(data, self.newline)
                position, before = stored.tell(), position
                if data and line > skip:
                    fraction, may_have_quotes = (position - before) / stored_size, has_quotes or not quote
                    yield LineBatch(data, line, count, fraction, None, may_have_quotes), end - len(data)
                line += count
        if span and (remaining or (span.first_line > skip and line - span.first_line != span.line_count)):
            raise BochnerError(f"{self.file.label} changed while it was being read.")

    def split_batch(self, lines: LineBatch, size: int, quote: bytes) -> Iterator[LineBatch]:
        """Yield the rows in about the first `size` bytes, then the others."""
        head = lines.data[: self._find_batch_end(lines.data[:size], quote)]
        if not head or 2 * len(head) > len(lines.data) or (quote and count_byte(head, quote) % 2):
            yield lines
            return
        count = count_byte(head, self.newline)
        yield LineBatch(head, lines.first_line, count, 0)
        yield LineBatch(lines.data[len(head) :], lines.first_line + count, lines.count - count, lines.source_fraction)

    def is_seekable(self) -> bool:
        return self.is_utf8 and self.file.is_seekable()

    def _is_readable_by_workers(self, batch_bytes: int) -> bool:
        """Whether the lines lie as they are in a large file that every worker sees."""
        if not self.is_seekable() or ((signature := FileSignature.from_file(self.file)).size or 0) < 2 * batch_bytes:
            return False
        return all(get_active_executor().run_on_all_workers(signature.matches).values())

    def _find_batch_end(self, data: Bytes, quote: bytes) -> int:
        """Just after the last line end outside quotes. A stray quote makes that unknowable; any will do then."""
        last = end = data.rfind(self.newline)
        if quote and end >= 0 and quote in data:
            odd = (count_byte(data, quote) - data.count(quote, end)) % 2
            while odd and end >= 0:
                end, later = data.rfind(self.newline, 0, end), end
                odd ^= data.count(quote, max(end, 0), later) % 2
        return (end if end >= 0 else last) + 1


def _read_block(content: IO[bytes], prefix: bytearray, size: int) -> tuple[bytearray, bool]:
    """`prefix` and up to `size` further bytes, and whether the content has ended."""
    data, length = bytearray(len(prefix) + size), len(prefix)
    data[:length] = prefix
    while length < len(data) and (count := content.readinto(memoryview(data)[length:])):  # type: ignore[attr-defined]
        length += count
    del data[length:]
    return data, length < len(prefix) + size


def _read_whole_lines(content: IO[bytes], size: int, newline: bytes) -> bytes:
    """At most `size` bytes, up to a nearby line end. Zeroing or trimming a buffer would hold the GIL."""
    start, skipped = content.tell(), max(0, size - _LINE_END_WINDOW_BYTES)
    content.seek(start + skipped)
    end = content.read(size - skipped).rfind(newline) + 1
    content.seek(start)
    return content.read(skipped + end if end else size)


def count_byte(data: Bytes, byte: bytes) -> int:
    """Several times faster than `bytes.count`, and without the GIL."""
    view, step = np.frombuffer(data, np.uint8), 1 << 20
    return sum(int(np.count_nonzero(view[i : i + step] == byte[0])) for i in range(0, len(view), step))


def _check_line_lengths(data: Bytes, newline: bytes, label: str, first_line: int) -> None:
    start = 0
    while len(data) - start > MAX_LINE_BYTES:
        if (end := data.rfind(newline, start, start + MAX_LINE_BYTES + 1)) < 0:
            line = first_line + data.count(newline, 0, start)
            raise BochnerError(f"{label}, line {line}: longer than the limit of {MAX_LINE_BYTES >> 20} MB.")
        start = end + 1
