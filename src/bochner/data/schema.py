"""What a table's columns mean. The schema travels from the file to the store to the model."""

import json
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from decimal import Context, Decimal
from functools import cached_property, lru_cache
from typing import Any, Literal

import numpy as np

from bochner.data.options import Task
from bochner.serialization.archive import decode, encode
from bochner.types import Array

ColumnKind = Literal["number", "date", "category"]
# Which spellings are one category: those equal under `normalize_category`, under `normalize_category_strict`,
# or with the same text.
CategoryMatching = Literal["loose", "normalized", "exact"]
UNKNOWN_CODE = -1  # the code of a category or label that a schema does not list
_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d{1,3})?")
# Numbers as programs print them: 1, +1, 1.0, 0.25, 1e-05 and 1.000e+00, but not the codes 038, 250.10 and 1E5.
_PRINTED_NUMBER = re.compile(r"[+-]?((0|[1-9]\d*)(\.0?|\.\d*[1-9])?|\d(\.\d+[eE]|e)[+-]\d{1,3})")
_CODE = re.compile(r"(?=.*\d)[A-Za-z0-9_.+-]+")
_MAX_UNCOMPACTED_FEATURES = 256
_BOOLEAN_KEYS = {"true": "1", "false": "0"}


@dataclass(frozen=True)
class Column:
    """A feature. Blocks hold its value less `offset` (dates in Unix seconds), or its category's code."""

    name: str
    kind: ColumnKind = "number"
    offset: float = 0.0
    categories: tuple[str, ...] = ()
    matching: CategoryMatching = "loose"

    @property
    def is_plain(self) -> bool:
        """Whether its name describes it fully."""
        return self.kind == "number" and not self.offset and not self.categories and self.matching == "loose"


@dataclass(frozen=True)
class Schema:
    features: tuple[Column, ...]
    targets: tuple[str, ...] = ()
    task: Task | None = None
    classes: tuple[str, ...] = ()  # as the source spelt them; blocks hold positions in this tuple
    weight: str | None = None
    group: str | None = None
    ids: tuple[str, ...] = ()
    source_columns: tuple[str, ...] = ()  # every column of the source in order; empty for plain arrays
    has_names: bool = False  # whether the names came from the source
    missing_markers: tuple[str, ...] = ()
    date_order: str | None = None
    exact_text: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        """Every task carries one. Thousands of columns travel far sooner as one text, which a worker reads once."""
        return _parse_schema_json, (self._json_text,)

    def __dask_tokenize__(self) -> str:
        """Dask would walk every `Column`, which takes seconds for a wide schema."""
        return self._json_text

    @cached_property
    def _json_text(self) -> str:
        return json.dumps(encode(self))

    @staticmethod
    def compact_stored_fields(fields: dict[str, Any]) -> dict[str, Any]:
        """A wide schema stores a plain feature as its name. Encoding a million `Column` objects takes a minute."""
        if len(features := fields["features"]) <= _MAX_UNCOMPACTED_FEATURES:
            return fields
        return fields | {"features": tuple(own.name if own.is_plain else own for own in features)}

    @staticmethod
    def expand_stored_fields(fields: dict[str, Any]) -> dict[str, Any]:
        return fields | {"features": tuple(Column(own) if isinstance(own, str) else own for own in fields["features"])}

    def without_plain_features(self) -> "Schema":
        """For a manifest, which lists the names of all features separately."""
        return replace(self, features=tuple(column for column in self.features if not column.is_plain))

    def with_plain_features(self, names: list[str]) -> "Schema":
        """The inverse of `without_plain_features`, given the names of all features."""
        others = {column.name: column for column in self.features}
        return replace(self, features=tuple(others.get(name) or Column(name) for name in names))

    @staticmethod
    @lru_cache(maxsize=8)
    def from_column_count(width: int) -> "Schema":
        return Schema(tuple(Column(name) for name in build_default_names(width)))

    @property
    def names(self) -> list[str]:
        return [column.name for column in self.features]

    @cached_property
    def category_sizes(self) -> dict[int, int]:
        return {j: len(c.categories) for j, c in enumerate(self.features) if c.kind == "category"}

    @cached_property
    def offsets(self) -> Array:
        return np.array([column.offset for column in self.features])

    @cached_property
    def date_indices(self) -> list[int]:
        return [j for j, column in enumerate(self.features) if column.kind == "date"]

    def get_matching(self, column: Column) -> CategoryMatching:
        return "exact" if self.exact_text else column.matching

    def encode_categories(self, column: Column, words: Sequence[str]) -> Array:
        """The index of each word in `column.categories`, or UNKNOWN."""
        return find_codes(words, column.categories, self.get_matching(column))

    @property
    def labels(self) -> Array:
        """The classes as Python users expect them: integers, floats, booleans or text."""
        if self.classes and all(_NUMBER.fullmatch(c) and not re.match(r"0\d", c) for c in self.classes):
            values = [Decimal(label) for label in self.classes]
            dtype: Any = np.float64
            if all(value == int(value) for value in values):
                dtype = np.uint64 if min(values) >= 0 and max(values) >= 2**63 else np.int64
                dtype = dtype if np.iinfo(dtype).min <= min(values) <= max(values) <= np.iinfo(dtype).max else None
            if dtype and len(np.unique(typed := np.array(values, dtype))) == len(typed):
                return typed
        if sorted(label.lower() for label in self.classes) == ["false", "true"]:
            return np.array([label.lower() == "true" for label in self.classes])
        return np.array(self.classes, dtype=object)


@lru_cache(maxsize=8)
def _parse_schema_json(text: str) -> Schema:
    schema: Schema = decode(json.loads(text))
    return schema


def build_default_names(width: int) -> list[str]:
    return [f"c{position}" for position in range(width)]


def find_name(name: str, names: Iterable[str]) -> str | None:
    """The exact name, or else the only one that differs in case or spacing alone."""
    names = list(names)
    if name in names:
        return name
    close = [other for other in names if normalize_name(other) == normalize_name(name)]
    return close[0] if len(close) == 1 else None


def normalize_name(name: str) -> str:
    return re.sub(r"[\s_]+", "_", unicodedata.normalize("NFKC", name).strip()).casefold()


def normalize_category(word: str) -> str:
    """What spellings of one value share: `Yes` and `yes`, `>50K` and `>50K.`, `1` and `1.0`.

    Codes of one or two characters keep their case, which often carries their meaning.
    """
    word = unicodedata.normalize("NFKC", word)
    if _NUMBER.fullmatch(word):
        return str(Decimal(word).normalize(Context(prec=len(word))) or 0)
    folded = word.casefold().removesuffix(".")
    return folded if len(folded) > 2 or folded == "no" else word


def normalize_category_strict(word: str) -> str:
    """`normalize_category`, except that codes stay distinct (`038` and `38`, `aB3` and `Ab3`) and `true` equals `1`."""
    word = word.removesuffix(" 00:00:00")
    if _CODE.fullmatch(word) and not _PRINTED_NUMBER.fullmatch(word):
        return f"code {word.removesuffix('.')}"
    key = normalize_category(word)
    return _BOOLEAN_KEYS.get(key, key)


def compute_sort_key(word: str) -> tuple[float, str]:
    return (float(word) if _NUMBER.fullmatch(word) else np.inf, word)


def find_class_codes(words: Sequence[str], known: tuple[str, ...], exact: bool) -> Array:
    """The index of each class label in `known`, or UNKNOWN. Unless `exact`, an unambiguous spelling matches too."""
    codes = find_codes(words, known, "exact" if exact else "normalized")
    if not exact and len(unknown := np.flatnonzero(codes == UNKNOWN_CODE)):
        codes[unknown] = find_codes([words[index] for index in unknown.tolist()], known, "loose")
    return codes


def find_codes(words: Sequence[str], known: tuple[str, ...], matching: CategoryMatching) -> Array:
    """The index in `known` of each word, or else of the only entry that it matches, or else UNKNOWN."""
    by_word, by_key = _build_category_index(known, matching)
    get_key = KEY_FUNCTIONS[matching]
    codes = (by_word[word] if word in by_word else by_key.get(get_key(word), UNKNOWN_CODE) for word in words)
    return np.fromiter(codes, np.int32, len(words))


KEY_FUNCTIONS: dict[CategoryMatching, Callable[[str], str]] = {
    "loose": normalize_category,
    "normalized": normalize_category_strict,
    "exact": str,
}


@lru_cache(maxsize=256)
def _build_category_index(known: tuple[str, ...], matching: CategoryMatching) -> tuple[dict[str, int], dict[str, int]]:
    by_key: dict[str, int] = {}
    for index, key in enumerate(map(KEY_FUNCTIONS[matching], known)):
        by_key[key] = UNKNOWN_CODE if key in by_key else index
    return {word: index for index, word in enumerate(known)}, by_key
