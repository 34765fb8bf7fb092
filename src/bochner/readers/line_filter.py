"""Finding the lines of delimited text that are not rows: blank lines, empty rows, comments and repeated headers."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from bochner.errors import BochnerError
from bochner.readers.cell_values import is_formatted_number
from bochner.readers.dialect import COMMENT_PREFIX, Dialect, RowShape, TextLayout
from bochner.readers.text_streams import Bytes, decode_lines

_MAX_HEADER_NAMES = 64  # a repeated header is recognised by starting with one of the first so many names


@dataclass(frozen=True)
class LineFilter:
    dialect: Dialect
    shape: RowShape
    header: tuple[str, ...]  # stripped and lower case; empty if a row of data could equal it

    @classmethod
    def from_layout(cls, layout: TextLayout) -> "LineFilter":
        header = tuple(name.strip().lower() for name in layout.header or ())
        is_distinct = any(name and not is_formatted_number(name) for name in header)
        return cls(layout.dialect, layout.shape, header if is_distinct else ())

    @property
    def _name_pattern(self) -> str:
        return "|".join(re.escape(name) for name in self.header[:_MAX_HEADER_NAMES] if name.isprintable())

    def needs_filtering(self, table: pa.Table) -> bool:
        """A cheap test, on the first column of the parsed lines, of whether `filter_lines` is needed."""
        first = table.column(0)
        if first.type != pa.string():
            return bool(first.null_count)
        candidates = pa.array(["", *self.header[:_MAX_HEADER_NAMES]])
        if pc.all(pc.string_is_ascii(first)).as_py():  # the ASCII kernels are faster
            trimmed = pc.ascii_trim(pc.ascii_lower(first), ' \t\x1a"')
        else:
            trimmed = pc.utf8_trim(pc.utf8_lower(first), ' \t\x1a\ufeff"')
        return bool(pc.any(pc.or_(pc.is_in(trimmed, candidates), pc.starts_with(trimmed, "#"))).as_py())

    def filter_lines(self, data: Bytes, label: str, first_line: int) -> tuple[Bytes, Counter[str]]:
        """Blank out and count the lines that are not rows. Line numbers do not change.

        If no line changes, the result is `data` itself.
        """
        newline = b"\n" if b"\n" in data else b"\r"
        parts, skipped_lines, copied, line, counted = [], Counter[str](), 0, first_line, 0
        for start, end in self._find_candidates(data, newline):
            line, counted = line + data.count(newline, counted, start), start
            text = decode_lines(data[start:end], label, line)
            kind = self._get_skip_reason(text, f"{label}, line {line}")
            if kind == "blank" and self.shape.column_count == 1 and self.shape.keeps_empty_rows:
                replacement = b'""'  # the only cell is missing
            elif kind:
                skipped_lines[kind] += 1
                replacement = b""
            else:
                continue
            if text != replacement.decode():
                parts += [data[copied:start], replacement]
                copied = end
        return b"".join([*parts, data[copied:]]) if parts else data, skipped_lines

    def _find_candidates(self, data: Bytes, newline: bytes) -> Iterator[tuple[int, int]]:
        """The spans of the lines outside quoted cells that may not be rows."""
        delimiter, end = re.escape(self.dialect.delimiter), newline.decode()
        starts = [rf'[ \t\x1a"{delimiter}]*+(?![^\r\n])', r"#(?![^ \r\n])"]
        if self.header:
            name = rf' *"?(?:{self._name_pattern}) *"? *(?:{delimiter}|(?![^\r\n]))'
            starts += ["\ufeff", f"(?i:{name}){{{min(2, len(self.header))}}}"]
        candidate = re.compile(rf"{end}(?={'|'.join(starts)})[^\r\n]*".encode())
        cell = rf'(?:"(?:[^"]++|"")*+")?+[^{delimiter}{end}]*+'
        row = re.compile(rf"{cell}(?:{delimiter}{cell})*+{end}?".encode())
        has_quotes, row_start = b'"' in data, 0
        for match in candidate.finditer(newline + data):
            start, stop = match.start(), match.end() - 1
            while has_quotes and row_start < start and (parsed := row.match(data, row_start)):
                row_start = parsed.end()
            if start < len(data) and row_start <= start:
                yield start, stop
                if data[start : start + 1] == b"#" and data.count(b'"', start, stop) % 2:
                    row_start = stop  # an unpaired quote in a comment does not open a cell

    def _get_skip_reason(self, text: str, location: str) -> str | None:
        """The kind under which the line is skipped, or None for a row."""
        if not text.replace(self.dialect.delimiter, "," * (self.dialect.delimiter != " ")).strip(" \t\x1a"):
            return "blank"
        cells = next(self.dialect.iter_records(text.removeprefix("\ufeff")))[1] or [""]
        if not "".join(cells).strip(" \t\x1a"):
            return None if self.shape.keeps_empty_rows and len(cells) == self.shape.column_count else "empty"
        names = [cell.strip().lower() for cell in [cells[0].removeprefix(COMMENT_PREFIX), *cells[1:]]]
        if self.header and tuple(names) == self.header:
            return "repeated header"
        if (text + " ").startswith(COMMENT_PREFIX) and (self.dialect.delimiter == " " or self.shape.is_comment(cells)):
            return "comment"
        if len(names) > 1 and sorted(names) == sorted(self.header):
            raise BochnerError(
                f"{location}: the header is repeated with its columns in another order. Pass the files separately."
            )
        return None
