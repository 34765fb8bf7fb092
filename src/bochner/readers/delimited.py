"""Delimited text, parsed by Arrow a few megabytes at a time."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa
from pyarrow import csv

from bochner.data.options import ReadOptions
from bochner.data.schema import build_default_names
from bochner.errors import BochnerError
from bochner.readers.dialect import DELIMITERS, Dialect, Record, detect_layout
from bochner.readers.line_filter import LineFilter
from bochner.readers.source import RawBatch, Source, check_column_count, deduplicate_names
from bochner.readers.text_shards import LineReader
from bochner.readers.text_streams import Bytes, LineBatch, TextFile, count_lines, decode_lines

_PARTITION_BYTES = 8 << 20
_MAX_PARTITION_BYTES = 32 << 20
_BLOCK_BYTES = 512 << 10
_BYTES_PER_COLUMN = 8 << 10  # Arrow's work per column must be shared by enough rows
_TOTALS_ROW = re.compile(rb'(?i)\n("?(?:grand )?(?:totals?|sum):?"?[,;|\t])[^\n]*\s*$')
_PADDING_COLUMN = "\0padding"


@dataclass(frozen=True)
class TextPartition:
    lines: LineBatch
    label: str
    names: list[str]
    dialect: Dialect
    line_filter: LineFilter

    @property
    def source_fraction(self) -> float:
        return self.lines.source_fraction

    def read_batch(self, numeric: Collection[str]) -> RawBatch:
        data, skipped_lines = self._normalize_whitespace(), Counter[str]()
        line_count = count_lines(self.lines)
        table = self._parse(data, numeric)
        if table is None or len(table) != line_count or self.line_filter.needs_filtering(table):
            unfiltered, (data, skipped_lines) = data, self._filter_lines(data)
            table = table if data is unfiltered else self._parse(data, numeric)
        if table is None:
            table = self._parse(data, ())
        # An unclosed quote swallows the rows after it, and Arrow does not mind.
        if table is None or (len(table) + skipped_lines.total() < line_count and b'"' in data):
            self._reject_malformed_rows()
        if table is None:
            raise BochnerError(f"{self.label}: cannot parse the rows from line {self.lines.first_line} on.")
        if (total := _TOTALS_ROW.search(bytes(data[-10_000:]))) and data.count(b"\n" + total[1]) == 1:
            raise BochnerError(f"{self._locate_row(len(table) - 1)}: this looks like a row of totals. Remove the line.")
        if _PADDING_COLUMN in self.names and (filled := table[_PADDING_COLUMN].to_numpy() != "").any():
            raise BochnerError(f"{self._locate_row(int(filled.argmax()))}: more cells than the rows above.")
        return RawBatch(table, self._locate_row, skipped_lines=skipped_lines)

    def _normalize_whitespace(self) -> Bytes:
        data, delimiter = self.lines.data, self.dialect.delimiter.encode()
        if delimiter == b" ":
            return _remove_extra_spaces(data)
        if self._has_quotes(data):  # Arrow honours a quote only directly after the separator
            data = data.replace(delimiter + b' "', delimiter + b'"')
            return re.sub(re.escape(delimiter) + b' +"', lambda _: delimiter + b'"', data) if b'  "' in data else data
        return data

    def _has_quotes(self, data: Bytes) -> bool:
        return self.lines.may_have_quotes and b'"' in data

    def _filter_lines(self, data: Bytes) -> tuple[Bytes, Counter[str]]:
        return self.line_filter.filter_lines(data, self.label, self.lines.first_line)

    def _parse(self, data: Bytes, numeric: Collection[str]) -> pa.Table | None:
        dialect, number, text = self.dialect, pa.float64(), pa.string()
        types = {name: number if name in numeric else text for name in self.names}
        try:
            return csv.read_csv(
                pa.BufferReader(data or b"\n"),
                csv.ReadOptions(column_names=self.names, use_threads=False, block_size=self._choose_block_bytes(data)),
                csv.ParseOptions(delimiter=dialect.delimiter),
                csv.ConvertOptions(
                    column_types=types, null_values=["", "NA", "?"], decimal_point=dialect.decimal or "."
                ),
            ).combine_chunks()
        except pa.ArrowInvalid:
            return None

    def _choose_block_bytes(self, data: Bytes) -> int:
        """Arrow is a fifth faster on blocks that stay in the cache, but it must find a row's end in each."""
        size = max(_BLOCK_BYTES, _BYTES_PER_COLUMN * len(self.names))
        has_line_ends = all(data.find(b"\n", start, start + size) >= 0 for start in range(0, len(data) - size, size))
        return size if has_line_ends and not self._has_quotes(data) else len(data) + 2

    def _iter_records(self, strict: bool = False) -> Iterator[Record]:
        text = decode_lines(self._filter_lines(self._normalize_whitespace())[0], self.label, self.lines.first_line)
        try:
            yield from (
                record for record in self.dialect.iter_records(text, self.lines.first_line, strict) if record[1]
            )
        except BochnerError as error:
            raise BochnerError(f"{self.label}, {error}") from None

    def _reject_malformed_rows(self) -> None:
        for line, cells in self._iter_records(strict=True):
            if len(cells) != len(self.names):
                shown = self.dialect.delimiter.join(cells)[:60]
                raise BochnerError(
                    f"{self.label}, line {line}: {len(cells)} cells where other rows have {len(self.names)}: "
                    f"{shown!r}. Mend or remove the line."
                )

    def _locate_row(self, row: int) -> str:
        line, _ = next(islice(self._iter_records(), row, None), (self.lines.first_line + row, None))
        return f"{self.label}, line {line}"


def _remove_extra_spaces(data: Bytes) -> Bytes:
    """Reduce runs of blanks to one space, and drop those at either end of a line."""
    text = np.frombuffer(b"\n" + data.replace(b"\t", b" ") + b"\n", np.uint8)
    text = text[1:][(text[1:] != 32) | (text[:-1] > 32)]
    return text[:-1][(text[:-1] != 32) | (text[1:] > 32)].tobytes()


def choose_partition_bytes(text: TextFile, column_count: int) -> int:
    # Short numbers swell when parsed, so pieces are bounded in cells as well as bytes.
    cell_bytes = len(text.head) / max(1, text.head.count(text.newline.decode())) / column_count
    return int(
        min(max(_PARTITION_BYTES, _BYTES_PER_COLUMN * column_count), _MAX_PARTITION_BYTES, max(1, cell_bytes) * 2**21)
    )


def open_delimited(text: TextFile, options: ReadOptions, known: Collection[str]) -> Source:
    label = text.file.label
    layout = detect_layout(text.head, label, options, known)
    width, dialect = layout.shape.column_count, layout.dialect
    check_column_count(width, label)
    names = deduplicate_names(layout.header or build_default_names(width))[: width - layout.has_trailing_delimiter]
    parsed, line_filter = names + [_PADDING_COLUMN] * layout.has_trailing_delimiter, LineFilter.from_layout(layout)
    create_partition = partial(TextPartition, label=label, names=parsed, dialect=dialect, line_filter=line_filter)
    reader = LineReader.from_text(
        text, create_partition, choose_partition_bytes(text, width), layout.skip_line_count, b'"'
    )

    description = f"{DELIMITERS.get(dialect.delimiter, dialect.delimiter)}-separated text"
    description += " with a header" if layout.header else " without a header"
    description += ", decimal commas" if dialect.decimal == "," else ""
    description += (
        f", data from line {layout.skip_line_count + 1}" if layout.skip_line_count > bool(layout.header) else ""
    )
    notes = []
    if count := layout.preamble_count:
        notes.append(
            f"Skipped {count:,} title, comment, units or blank line{'s' * (count > 1)} above the data of "
            f"{label.rpartition('/')[2]} (`skip_rows=...` overrides this)."
        )
    return reader.build_source(
        names, has_names=layout.header is not None, description=description, notes=notes, decimal=dialect.decimal
    )
