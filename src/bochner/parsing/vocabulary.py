"""Collecting the categories that turn up while a source is read."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import replace

from bochner.data.limits import MAX_CATEGORIES
from bochner.data.schema import KEY_FUNCTIONS, Schema, compute_sort_key, normalize_category_strict
from bochner.errors import BochnerError, format_names


class CardinalityError(BochnerError):
    """A column has more distinct values than its type allows."""


class CategoryVariants:
    """The distinct words of one column, grouped by key. The result does not depend on the order of the rows."""

    def __init__(self, known: tuple[str, ...], get_key: Callable[[str], str]) -> None:
        self._known, self._get_key = known, get_key
        self._seen = set(known)
        self._known_by_key = {get_key(word): word for word in known}
        self._new_by_key: dict[str, list[tuple[bool, int, bool, str]]] = {}
        self.count = len(known)

    def add(self, words: Iterable[str], is_test: bool = False) -> None:
        for word in words:
            if word not in self._seen:
                self._seen.add(word)
                key = self._get_key(word)
                self.count += key not in self._known_by_key and key not in self._new_by_key
                # The preferred spelling sorts first: from a training source, short, and Yes before yes before YES.
                self._new_by_key.setdefault(key, []).append((is_test, len(word), word.isupper(), word))

    def get_categories(self) -> tuple[str, ...]:
        """Known words keep their codes; new ones follow in sorted order."""
        new = (min(ranked)[-1] for key, ranked in self._new_by_key.items() if key not in self._known_by_key)
        return self._known + tuple(sorted(new, key=compute_sort_key))

    def get_merged_pairs(self) -> list[tuple[str, str]]:
        """Each spelling that is not listed, with the one that stands for it."""
        pairs = []
        for key, ranked in self._new_by_key.items():
            preferred = self._known_by_key.get(key) or min(ranked)[-1]
            pairs += [(word, preferred) for *_, word in ranked if word != preferred]
        return sorted(pairs)


def describe_merges(name: str, pairs: list[tuple[str, str]]) -> list[str]:
    merged, preferred = ([pair[side] for pair in pairs] for side in (0, 1))
    message = (
        f"In {name!r}, {format_names(merged, 3)} read as {format_names(preferred, 3)} "
        "(`exact_text=True` keeps them apart)."
    )
    return [message] if pairs else []


def describe_similar_values(schema: Schema) -> list[str]:
    """Notes on declared categories and classes that a text source would have merged, as they may be typing errors."""
    columns = {column.name: column.categories for column in schema.features if column.matching == "exact"}
    columns |= dict.fromkeys(schema.targets, schema.classes)
    notes = []
    for name, words in () if schema.exact_text else columns.items():
        groups = defaultdict(list)
        for word in words:
            groups[normalize_category_strict(word.strip())].append(word)
        if similar := next((group for group in groups.values() if len(group) > 1), None):
            notes.append(f"In {name!r}, {format_names(similar, 3)} are distinct values, because the source is typed.")
    return notes


class Vocabulary:
    """The categories of each category feature."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._variants = {
            column.name: CategoryVariants(column.categories, KEY_FUNCTIONS[schema.get_matching(column)])
            for column in schema.features
            if column.kind == "category"
        }

    def add(self, words: dict[str, list[str]], is_test: bool = False) -> None:
        for name, spellings in self._variants.items():
            spellings.add(words[name], is_test)
            if spellings.count > MAX_CATEGORIES:
                raise CardinalityError(
                    f"Column {name!r} has more than the limit of {MAX_CATEGORIES:,} categories. Pass `id=...` or "
                    "`drop=...`."
                )

    def build_schema(self) -> Schema:
        features = (
            replace(column, categories=self._variants[column.name].get_categories())
            if column.kind == "category"
            else column
            for column in self._schema.features
        )
        return replace(self._schema, features=tuple(features))

    def get_notes(self) -> list[str]:
        return [
            note for name, found in self._variants.items() for note in describe_merges(name, found.get_merged_pairs())
        ]
