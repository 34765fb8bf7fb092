"""Collecting the classes of a target from several sources, which may write the same labels in different forms."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from bochner.data.limits import MAX_CLASSES
from bochner.data.schema import (
    UNKNOWN_CODE,
    Schema,
    compute_sort_key,
    find_class_codes,
    find_codes,
    normalize_category_strict,
)
from bochner.errors import BochnerError, format_names
from bochner.parsing.vocabulary import CardinalityError, CategoryVariants, describe_merges
from bochner.readers import cell_values

_BINARY_ENCODINGS = [{"0", "1"}, {"-1", "1"}, {"no", "yes"}, {"n", "y"}, {"f", "t"}, {"negative", "positive"}]


@dataclass
class SourceLabels:
    """The distinct labels of one source."""

    source_label: str
    is_exact: bool  # whether the source declares its values
    is_test: bool
    labels: set[str] = field(default_factory=set)


class ClassCollector:
    def __init__(self, schema: Schema, sources: list[SourceLabels]) -> None:
        self._schema, self._sources, self._target_name = schema, sources, schema.targets[0]
        self._all_labels = CategoryVariants(schema.classes, str if schema.exact_text else normalize_category_strict)

    def add(self, source_index: int, words: Collection[str]) -> None:
        self._sources[source_index].labels.update(words)
        self._all_labels.add(words)
        self._check_class_count(self._all_labels.count)

    def _check_class_count(self, class_count: int) -> None:
        if class_count > MAX_CLASSES:
            raise CardinalityError(
                f"The target {self._target_name!r} has more than the limit of {MAX_CLASSES:,} classes. "
                "Check `target=...`, or pass `task='regression'`."
            )

    def resolve_classes(self) -> tuple[tuple[str, ...], list[str]]:
        """The classes, of which those of the schema keep their codes, and notes on merged and new labels."""
        known, notes = self._schema.classes, []
        sources = [source for source in self._sources if source.labels]
        # The training sources of a new store are one table; any other source is compared with the classes so far.
        initial = [source for source in sources if not (known or source.is_test)]
        classes = known or self._extend_classes((), initial)
        encodings = [self._find_encoding(source.labels) for source in initial]
        if all(encodings):
            for source in initial[1:]:
                self._check_label_format(source, tuple(sorted(initial[0].labels)))
        for source in (source for source in sources if known or source.is_test):
            self._check_label_format(source, classes)
            is_respelled = (source.is_test or len(source.labels) > 1) and source.labels.isdisjoint(classes)
            if is_respelled and not self._find_new_labels(source.labels, classes):
                continue
            previous, classes = classes, self._extend_classes(classes, [source])
            if added := classes[len(previous) :]:
                origin = "the training rows lack" if source.is_test else "are new to the store"
                notes.append(f"{source.source_label} has classes that {origin}: {format_names(added)}.")
        classes = known + tuple(sorted(classes[len(known) :], key=compute_sort_key))
        self._check_class_count(len(classes))
        merged = sorted({word for source in sources for word in source.labels} - set(classes))
        pairs = [
            (word, classes[code]) for word, code in zip(merged, find_class_codes(merged, classes, False), strict=True)
        ]
        return classes, describe_merges(self._target_name, pairs) + notes + self._describe_markers(classes)

    def _extend_classes(self, classes: tuple[str, ...], sources: list[SourceLabels]) -> tuple[str, ...]:
        for source in (source for source in sources if source.is_exact or self._schema.exact_text):
            new = source.labels.difference(classes)
            # Integers in one file and booleans in another are two types of the same labels.
            if new == source.labels and all(map(cell_values.is_formatted_number, new)) and not self._schema.exact_text:
                new = {word for word in new if find_codes([word], classes, "normalized")[0] == UNKNOWN_CODE}
            classes += tuple(sorted(new))
        spellings = CategoryVariants(classes, normalize_category_strict)
        for source in (source for source in sources if not (source.is_exact or self._schema.exact_text)):
            spellings.add(source.labels)
        return spellings.get_categories()

    def _find_new_labels(self, words: Iterable[str], classes: tuple[str, ...]) -> list[str]:
        words = sorted(words, key=compute_sort_key)
        codes = find_class_codes(words, classes, self._schema.exact_text)
        return [word for word, code in zip(words, codes, strict=True) if code == UNKNOWN_CODE]

    @staticmethod
    def _find_encoding(words: Iterable[str]) -> set[str] | None:
        keys = {normalize_category_strict(word).lower() for word in words}
        return keys if keys in _BINARY_ENCODINGS else None

    def _check_label_format(self, source: SourceLabels, classes: tuple[str, ...]) -> None:
        """Refuse labels that are probably `classes` in a form that cannot be mapped to them with certainty."""
        if not (classes and (new := self._find_new_labels(source.labels, classes))):
            return
        is_disjoint = len(new) == len(source.labels)
        forms = [{cell_values.is_formatted_number(word) for word in words} for words in (new, classes)]
        if (
            (is_disjoint and (source.is_test or forms[0].isdisjoint(forms[1])))
            or (source.is_test and len(classes) == len(source.labels) == 2)
            or (self._find_encoding(classes) and self._find_encoding(source.labels))
        ):
            labels = format_names(sorted(source.labels, key=compute_sort_key))
            raise BochnerError(
                f"The target {self._target_name!r} has the labels {labels} in {source.source_label}, "
                f"but its classes are {format_names(classes)}. Write the labels in the same form."
            )

    def _describe_markers(self, classes: tuple[str, ...]) -> list[str]:
        markers = [marker for marker in self._schema.missing_markers if cell_values.is_plain_number(marker)]
        return [
            f"The label {classes[code]!r} of {self._target_name!r} is a class: "
            f"`missing={marker!r}` applies to the features."
            for marker, code in zip(markers, find_class_codes(markers, classes, False), strict=True)
            if code != UNKNOWN_CODE
        ]
