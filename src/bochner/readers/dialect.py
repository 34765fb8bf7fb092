"""Working out how a delimited file is laid out: separator, decimal mark, title lines and header."""

import csv
import re
import threading
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from itertools import islice, pairwise
from statistics import median_low

from bochner.data.limits import MAX_LINE_BYTES
from bochner.data.options import EdgeOptions, EvaluateOptions, IngestOptions, PredictOptions, ReadOptions
from bochner.data.schema import normalize_name
from bochner.errors import BochnerError
from bochner.readers.cell_values import DATE_PATTERN, NUMERIC_NA_VALUES, is_formatted_number
from bochner.readers.source import EmptySourceError
from bochner.readers.text_streams import split_lines

DELIMITERS = {"\t": "tab", ";": "semicolon", "|": "bar", ",": "comma", " ": "space"}
_SAMPLE_ROWS = 200
_SAMPLE_CELLS = 20_000
_MIN_HEADER_SEQUENCE_LENGTH = 8  # no row of data counts 0, 1, 2, ... this far by chance
COMMENT_PREFIX = "# "
_field_limit_lock = threading.Lock()

Record = tuple[int, list[str]]  # the number of its first line, and its cells


def _read_record(reader: Iterator[list[str]]) -> list[str] | None:
    """The `csv` module's limit on a field is process-wide, so it is raised for this call only."""
    with _field_limit_lock:
        previous_limit = csv.field_size_limit(MAX_LINE_BYTES)
        try:
            return next(reader, None)
        finally:
            csv.field_size_limit(previous_limit)


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    decimal: str | None = "."

    def iter_records(self, text: str, first_line: int = 1, strict: bool = False) -> Iterator[Record]:
        """One record for each row, and one without cells for each blank line. Slow: for samples and messages."""
        lines = split_lines(text)
        if self.delimiter == " ":
            lines = (line.replace("\t", " ").strip() + "\n" for line in lines)
        reader = csv.reader(lines, delimiter=self.delimiter, skipinitialspace=True, strict=strict)
        line = first_line
        try:
            while (cells := _read_record(reader)) is not None:
                yield line, cells
                line = first_line + reader.line_num
        except csv.Error as error:
            raise BochnerError(f"line {line}: a quote is not closed properly ({error}).") from error


@dataclass(frozen=True)
class RowShape:
    """What the sampled rows have in common, which distinguishes data from titles, units and comments."""

    column_count: int
    value_columns: tuple[int, ...]  # the indices of the columns of numbers or dates
    na_values: frozenset[str]
    keeps_empty_rows: bool

    @classmethod
    def from_rows(cls, rows: list[list[str]], width: int, options: ReadOptions) -> "RowShape":
        na_values = frozenset([*NUMERIC_NA_VALUES, *(value.lower() for value in options.missing)])
        value_columns = []
        for index, column in enumerate(zip(*rows, strict=True)):
            filled = [cell for cell in column if cell.strip().lower() not in na_values][:40]
            if filled and sum(map(_is_value, filled)) >= 0.8 * len(filled):
                value_columns.append(index)
        # Only a row with a target, or with two nodes, can be learnt from. Every row needs a prediction.
        needs_cells = isinstance(options, IngestOptions | EvaluateOptions | EdgeOptions) and not options.labels
        return cls(width, tuple(value_columns), na_values, not needs_cells)

    def has_text_for_values(self, cells: list[str]) -> bool:
        """Whether a column of numbers or dates holds text in `cells`, as in a header or a row of units."""
        cells = [cells[index] for index in self.value_columns if index < len(cells)]
        return any(cell.strip().lower() not in self.na_values and not _is_value(cell) for cell in cells)

    def is_comment(self, cells: list[str]) -> bool:
        """A line that starts with `# ` is data if it fits the table, unless it is a commented-out row of numbers."""
        if not (cells[0] + " ").startswith(COMMENT_PREFIX):
            return False
        if len(cells) != self.column_count or self.has_text_for_values(["", *cells[1:]]):
            return True
        if 0 in self.value_columns:
            return not (self.keeps_empty_rows and cells[0].removeprefix(COMMENT_PREFIX).isdecimal())
        return self.column_count > 1 and not self.keeps_empty_rows and not "".join(cells[1:]).strip()


@dataclass(frozen=True)
class TextLayout:
    dialect: Dialect
    shape: RowShape
    skip_line_count: int  # lines above the first row of data
    header: list[str] | None
    has_trailing_delimiter: bool  # whether every line ends in a separator
    preamble_count: int  # the lines above the data that are neither the header nor covered by skip_rows


def detect_layout(text: str, label: str, options: ReadOptions, known: Collection[str]) -> TextLayout:
    """`known` holds column names that a header is expected to contain."""
    skipped = options.skip_rows or 0
    text = "".join(islice(split_lines(text), skipped, None)) if skipped else text
    dialect = Dialect(_detect_delimiter(text, options))
    sample = records = _sample_records(dialect, text, skipped + 1)
    if not records:
        raise EmptySourceError(f"{label} has no rows.")
    width = _infer_column_count(records)
    padded = width > 1 and all(not cells[-1].strip() for _, cells in records if len(cells) == width)
    rows = [cells for _, cells in records[len(records) // 2 :] if len(cells) == width]
    shape = RowShape.from_rows(rows, width, options)
    if options.skip_rows is None:
        records = _drop_title_rows(records, rows or [records[-1][1]], shape, padded, known, _get_target_names(options))

    first_line, first = records[0][0], _normalize_header(records[0][1], width, padded)
    has_header = options.header
    if has_header is None:
        body = [cells for _, cells in records[1:] if len(cells) == width]
        has_header = len(first) == width and _is_header(first, body, known, options, f"{label}, line {first_line}")
    if has_header and len(first) != width:
        raise BochnerError(f"{label}, line {first_line}: the header has {len(first)} cells, the rows {width}.")
    data = records[1:] if has_header else _restore_leading_rows(sample, records, shape)
    if not data and not (shape.keeps_empty_rows and len(list(islice(dialect.iter_records(text), 2))) > 1):
        raise EmptySourceError(f"{label} has a header but no rows.")

    above = [line for line, _ in sample if not data or line < data[0][0]]
    skip = skipped
    if above:  # the data starts directly below the last of these lines, so that empty rows there are rows too
        skip = next(line for line, _ in dialect.iter_records(text + "\n\n", skipped + 1) if line > above[-1]) - 1
    preamble_count = skip - skipped - has_header * (1 + "".join(first).count("\n"))
    dialect = replace(dialect, decimal=options.decimal or _detect_decimal_mark(data, dialect.delimiter, label))
    return TextLayout(dialect, shape, skip, first if has_header else None, padded, preamble_count)


def _sample_records(dialect: Dialect, text: str, first_line: int = 1) -> list[Record]:
    records, cells = [], 0
    filled = (record for record in dialect.iter_records(text, first_line) if any(map(str.strip, record[1])))
    for record in islice(filled, _SAMPLE_ROWS):
        records.append(record)
        cells += len(record[1])
        if cells > _SAMPLE_CELLS and len(records) > 12:
            break
    return records


def _infer_column_count(records: list[Record]) -> int:
    """Rows with numbers outvote titles, however many of those there are."""
    numeric = [cells for _, cells in records if any(map(is_formatted_number, cells)) and not cells[0].startswith("# ")]
    widths = Counter(len(cells) for cells in reversed(numeric or [cells for _, cells in records]))
    return max(widths, key=lambda width: widths[width] * min(width, 2))


def _detect_delimiter(text: str, options: ReadOptions) -> str:
    if options.delimiter is not None:
        names = {name: character for character, name in DELIMITERS.items()} | {"\\t": "\t"}
        delimiter = names.get(options.delimiter, options.delimiter)
        if len(delimiter.encode()) != 1:
            raise BochnerError(f"`delimiter=...` takes one character, 'tab' or 'space', not {options.delimiter!r}.")
        return delimiter

    def score_delimiter(delimiter: str) -> float:
        """Rows of one width, whose cells are values rather than unsplit runs of them."""
        records = _sample_records(Dialect(delimiter), text) if delimiter in text else []
        if delimiter == " ":
            records = [record for record in records if record[1][0] != COMMENT_PREFIX.strip()]
        if not records or (width := _infer_column_count(records)) == 1:
            return 0
        rows = [cells for _, cells in records if len(cells) == width]
        if delimiter == " " and not any(map(_is_value, rows[-1])) and any(len(cells) == 1 for _, cells in records[1:]):
            return 0  # one column of text, some of it with spaces
        cells = [cell.strip() for row in rows for cell in row[:40]]
        tidy = sum(1 if _is_value(c) else 0.2 if re.search(r"[\t;|,]|\d \d", c) else 0.8 for c in cells) / len(cells)
        return tidy * len(rows) / len(records) * (0.9 if delimiter == " " else 1)

    merits = {delimiter: score_delimiter(delimiter) for delimiter in DELIMITERS if delimiter != options.decimal}
    best = max(merits, key=merits.__getitem__)
    return best if merits[best] > 0.1 else "\t"


def _is_value(cell: str) -> bool:
    return is_formatted_number(cell) or re.match(DATE_PATTERN, cell) is not None


def _normalize_header(cells: list[str], width: int, padded: bool) -> list[str]:
    """Allow for NumPy's `# ` before the names, and for R's unnamed column of row names."""
    is_commented = (cells[0] + " ").startswith(COMMENT_PREFIX)
    cells = [re.sub(r"^#\s+", "", cells[0]), *cells[1:]] if cells[0] != "#" or len(cells) == width else cells[1:]
    if len(cells) == width - 1 and not any(map(is_formatted_number, cells)) and (padded or not is_commented):
        return [*cells, ""] if padded else ["", *cells]
    return cells


def _drop_title_rows(
    records: list[Record],
    rows: list[list[str]],
    shape: RowShape,
    padded: bool,
    known: Collection[str],
    targets: set[str],
) -> list[Record]:
    """The records from the header, or the first well-filled row, on. A row of units is left out too."""
    usual_values = median_low(sum(map(_is_value, cells)) for cells in rows)
    usual_filled = median_low(sum(bool(cell.strip()) for cell in cells) for cells in rows)
    for index, ((_, cells), (_, following)) in enumerate(pairwise(records)):
        if usual_values and 2 * sum(map(_is_value, cells)) > usual_values and not cells[0].startswith(COMMENT_PREFIX):
            return records[index:]
        header, filled_count = (
            _normalize_header(cells, shape.column_count, padded),
            sum(bool(cell.strip()) for cell in cells),
        )
        is_lone_text = filled_count == 1 < usual_filled and not usual_values
        if len(header) != shape.column_count or 2 * filled_count < usual_filled or is_lone_text:
            continue
        is_dashes = not "".join(following).strip(" -–—") and not shape.keeps_empty_rows
        is_above_comment = following[0].startswith(COMMENT_PREFIX) and not cells[0].startswith(COMMENT_PREFIX)
        if is_above_comment or not (is_dashes or _has_names_or_units(following, rows, shape)):
            return records[index:]
        # Two cells may be a title with a comma, so they need more evidence.
        has_evidence = len(cells) > 2 or not _score_header(following)[0]
        is_better_header = len(cells) == len(following) and (
            (has_evidence and _score_header(cells) > _score_header(following))
            or (_has_any_name(cells, targets) and not _has_any_name(following, targets))
        )
        if (
            is_dashes
            or _has_known_names(header, known)
            or (is_better_header and not _has_known_names(following, known))
        ):
            has_units = len(following) == shape.column_count > 1
            return [records[index], *records[index + 1 + has_units :]]
    return records[-1:]


def _has_names_or_units(cells: list[str], rows: list[list[str]], shape: RowShape) -> bool:
    """Whether `cells` has text above the numbers, and neither a number nor a category of the sampled `rows`."""
    if len(cells) < shape.column_count - 1 or any(map(_is_value, cells[:40])):
        return False
    aligned = cells if len(cells) >= shape.column_count else ["", *cells]
    filled = [
        index for index, cell in enumerate(aligned[: shape.column_count]) if cell.strip().lower() not in shape.na_values
    ]
    others = [row for row in rows if len(row) == shape.column_count and row != cells]
    is_category = any(_is_alike(row[index], aligned[index]) for row in others for index in filled[:40])
    return not is_category and (shape.has_text_for_values(cells) or shape.has_text_for_values(aligned))


def _restore_leading_rows(sample: list[Record], records: list[Record], shape: RowShape) -> list[Record]:
    """Without a header, the sparse rows above `records` are data if they fit the table."""
    start = sample.index(records[0])
    id_formats = {_mask_digits(cells[0]) for _, cells in records}
    while start and len(cells := sample[start - 1][1]) == shape.column_count and not shape.has_text_for_values(cells):
        is_lone_text = not "".join(cells[1:]).strip() and not _is_value(cells[0])
        if is_lone_text and not shape.keeps_empty_rows and _mask_digits(cells[0]) not in id_formats:
            break  # a title that a spreadsheet padded with delimiters
        start -= 1
    return sample[start:]


def _mask_digits(cell: str) -> str:
    return re.sub(r"\d+", "0", cell)


def _is_alike(cell: str, other: str) -> bool:
    """Equal, or of one numeric format, as 1981-01 and 1981-02."""
    return cell == other or (cell[:1].isdecimal() and _mask_digits(cell) == _mask_digits(other))


def _get_target_names(options: ReadOptions) -> set[str]:
    names = options.target if isinstance(options, IngestOptions) else ()
    return {normalize_name(name) for name in names} - {"first", "last"}


def _has_any_name(cells: list[str], names: set[str]) -> bool:
    return not names.isdisjoint(map(normalize_name, cells))


def _score_header(cells: list[str]) -> tuple[int, int]:
    names = {cell.strip() for cell in cells if cell.strip() and cell.strip()[0] not in "(["}
    return len(names), sum(map(len, names))


def _has_known_names(cells: list[str], known: Collection[str]) -> bool:
    expected = {normalize_name(name) for name in known}
    return bool(expected) and 2 * len({normalize_name(cell) for cell in cells} & expected) > min(
        len(cells), len(expected)
    )


def _is_header(
    first: list[str], body: list[list[str]], known: Collection[str], options: ReadOptions, location: str
) -> bool:
    first = [cell.strip() for cell in first]
    if _has_known_names(first, known):
        return True
    if not body:  # a model without column names is given one row, not one header
        return not any(map(_is_value, first)) and (bool(known) or not isinstance(options, PredictOptions))
    na_values = {*NUMERIC_NA_VALUES, *(value.lower() for value in options.missing)}
    body = [[cell.strip() for cell in row] for row in body]
    columns = [[cell for cell in column if cell.lower() not in na_values][:20] for column in zip(*body, strict=True)]
    over_values = [
        cell for cell, column in zip(first, columns, strict=True) if 2 * sum(map(_is_value, column)) > len(column)
    ]
    words = [cell for cell in over_values if not _is_value(cell) and cell.lower() not in na_values]
    values = [cell for cell in over_values if _is_value(cell)]
    counting = _measure_integer_sequence(first) * (
        _measure_integer_sequence(first) > 2 * max(map(_measure_integer_sequence, body))
    )
    over_fractions = counting >= max(3, len(first) - 1) and not any(row[1].strip().isdecimal() for row in body)
    if (words and not values) or counting >= _MIN_HEADER_SEQUENCE_LENGTH or (counting >= 3 and words) or over_fractions:
        return True
    if not over_values:
        if (is_header := _is_text_header(first, body, known, options)) is not None:
            return is_header
    elif not words and not (counting >= 3 and counting >= len(first) - 1):
        return False
    shown = ", ".join(first[:6]) + (", ..." if len(first) > 6 else "")
    odd = f" ({words[0]!r} is not a number)" if words else ""
    raise BochnerError(
        f"{location}: '{shown}' could be column names or data{odd}. Pass `header=True` or `header=False`."
    )


def _is_text_header(
    first: list[str], body: list[list[str]], known: Collection[str], options: ReadOptions
) -> bool | None:
    """In a table without numbers, names do not recur among the values. None if the sample does not decide it."""
    if _has_any_name(first, _get_target_names(options)):
        return True
    others = [row for row in body if sorted(row) != sorted(first)]
    columns = [set(column) for column in zip(*others, strict=True)]
    if not others or COMMENT_PREFIX + first[0] in columns[0]:
        return False
    if any(cell in column for cell, column in zip(first, columns, strict=True) if cell):
        return False
    if isinstance(options, EdgeOptions) and any(set(first) & set(row) for row in body):
        return False  # both ends of an edge name nodes
    formats = [set(map(_mask_digits, column)) for column in columns]
    if any(_mask_digits(cell) in column for cell, column in zip(first, formats, strict=True) if cell):
        return False  # an id such as u1 above u2
    if copy_count := len(body) - len(others):  # duplicate rows, or the headers of concatenated files
        return None if len(first) > 1 and 4 * copy_count < len(body) else False
    has_categories = any(8 * len(column) <= len(others) for column in columns)
    return None if isinstance(options, PredictOptions) and not known and not has_categories else True


def _measure_integer_sequence(cells: list[str]) -> int:
    """The longest stretch of consecutive whole numbers, as in the header 0, 1, 2, ..."""
    longest = run = 0
    for before, cell in pairwise(cell.strip() for cell in cells[: 4 * _MIN_HEADER_SEQUENCE_LENGTH]):
        run = run + 1 if before.isdecimal() and cell.isdecimal() and int(cell) == int(before) + 1 else 0
        longest = max(longest, run + 1)
    return longest


def _detect_decimal_mark(records: list[Record], delimiter: str, label: str) -> str | None:
    """The mark that the cells prove. `1,234` and `1.234` prove nothing."""
    proven, doubtful = set(), []
    for line, cells in records:
        for cell in cells:
            if "." in proven and "," not in cell and cell.count(".") < 2:  # it can add nothing
                continue
            if not (marks := re.findall(r"[.,]", cell)) or not is_formatted_number(cell):
                continue
            if re.fullmatch(r"\D*[1-9]\d{0,2}[.,]\d{3}\D*", cell):
                doubtful.append((line, cell.strip()))
            else:
                repeated = marks.count(marks[-1]) > 1
                proven.add({".": ",", ",": "."}[marks[-1]] if repeated else marks[-1])
    if len(proven) == 1:
        return proven.pop()
    if doubtful and not proven and delimiter == ";":
        line, cell = doubtful[0]
        raise BochnerError(
            f"{label}, line {line}: {cell!r} could have a decimal mark or a thousands separator. "
            "Pass `decimal='.'` or `decimal=','`"
        )
    return None
