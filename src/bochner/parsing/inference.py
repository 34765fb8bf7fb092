"""Deciding a schema from the user's options and the profiles of the columns.

The first rows give a provisional schema. The pass that parses the rows verifies it, so the final schema is the one
that the profiles of all rows give.
"""

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, reduce

import pyarrow as pa

from bochner.data.options import IngestOptions, Task
from bochner.data.schema import Column, ColumnKind, Schema, find_name
from bochner.errors import BochnerError, format_names, format_suggestion
from bochner.parsing.column_kinds import infer_feature_kind, infer_task, is_id_name
from bochner.parsing.column_matching import match_columns
from bochner.parsing.missing_markers import MissingMarkers
from bochner.parsing.profiles import ColumnProfile, DictionaryEncoded, is_plain_numeric, profile_column
from bochner.readers import cell_values
from bochner.readers.arrow_types import normalize_column
from bochner.readers.source import RawBatch, Source, SourcePartition

_MAX_SAMPLE_ROWS = 10_000
_MAX_SAMPLE_CELLS = 200_000
_NUMERIC_PROFILE = ColumnProfile(Counter(present=1, number=1))  # stands for a sample that needs no closer look

Profiles = dict[str, ColumnProfile]


@dataclass
class InferenceSample:
    """The first rows of a source. How many depends on its width alone, never on how it is cut into pieces."""

    source: Source

    @cached_property
    def row_limit(self) -> int:
        return max(50, min(_MAX_SAMPLE_ROWS, _MAX_SAMPLE_CELLS // max(1, len(self.source.names))))

    @cached_property
    def _batches(self) -> list[tuple[RawBatch, int]]:
        remaining, pieces = self.row_limit, []
        for piece in self.source.iter_head(remaining):
            if count := min(remaining, len(cells := piece.read_batch(()))):
                pieces.append((cells, count))
            if not (remaining := remaining - count):
                break
        return pieces

    def __len__(self) -> int:
        return sum(count for _, count in self._batches)

    def get_chunks(self, name: str) -> list[pa.Array]:
        """The column in each piece. The types may differ, as when one piece has only nulls."""
        return [normalize_column(cells.get_column(name)[:count]) for cells, count in self._batches]

    def is_matrix_column(self, name: str) -> bool:
        cells = self._batches[0][0]
        return cells.matrix is not None and cells.is_plain_number(name)


def is_declared(source: Source, name: str) -> bool:
    """Whether the strings of a column are exact values, with missing ones as explicit nulls."""
    return source.is_typed or name in source.categorical


@dataclass(frozen=True)
class Profiler:
    """Profiles some columns of the pieces of one source. It runs on workers."""

    names: dict[str, str]  # the source's name for each column
    declared: frozenset[str]
    markers: MissingMarkers
    targets: tuple[str, ...]
    unverified: frozenset[str]  # the other columns whose types are inferred

    def __call__(self, piece: SourcePartition) -> Profiles:
        return self.profile_batch(piece.read_batch(()), {})

    def profile_batch(self, cells: RawBatch, encoded: dict[str, DictionaryEncoded]) -> Profiles:
        """`encoded` has the columns that the caller has already dictionary-encoded."""
        return {
            name: self.profile(name, normalize_column(cells.get_column(own)), encoded.get(name))
            for name, own in self.names.items()
        }

    def profile(self, name: str, column: pa.Array, encoded: DictionaryEncoded | None = None) -> ColumnProfile:
        markers = self.markers.non_numeric if name in self.targets else self.markers.as_text
        return profile_column(column, markers, name in self.declared, encoded)


class SchemaInference:
    """The roles of the columns of the training sources, and the schema that follows from their profiles."""

    def __init__(self, sources: Sequence[Source], options: IngestOptions) -> None:
        self.sources, self._options = sources, options
        head = next((head for head in map(InferenceSample, sources) if len(head)), None)
        if head is None:
            raise BochnerError(f"{sources[0].label} has no rows.")
        self._sample, self._source = head, head.source
        self.is_sample_complete = head.source is sources[-1] and len(head) < head.row_limit
        self._roles, self._feature_names = self._assign_roles()
        self._forced_kinds: dict[str, ColumnKind] = {
            name: "category" for source in sources for name in source.categorical
        }
        self._forced_kinds |= dict.fromkeys(self._resolve_names(options.categorical), "category")
        self._forced_kinds |= dict.fromkeys(self._resolve_names(options.numeric), "number")
        self._forced_kinds |= dict.fromkeys(self._resolve_names(options.date), "date")

    def _resolve_names(self, items: Iterable[str | None]) -> list[str]:
        return [name for item in items if item is not None for name in _resolve_column_spec(item, self._source)]

    def _assign_roles(self) -> tuple[Schema, list[str]]:
        """A schema without features, and the names of the columns that have no other role."""
        source, options = self._source, self._options
        targets = (
            self._resolve_names([*options.target, *(_get_column_name(i, source) for i in options.target_index)])
            or source.targets
        )
        weight, group, ids = (
            self._resolve_names([options.weight]),
            self._resolve_names([options.group]),
            self._resolve_names(options.id),
        )
        dropped = self._resolve_names(options.drop)
        if clash := set(targets) & {*weight, *group, *ids, *dropped}:
            raise BochnerError(
                f"The target {format_names(sorted(clash))} cannot also be dropped, an id, a group or a weight."
            )
        weight += [other.weight for other in self.sources if other.weight and other.weight not in dropped]
        if source.group and options.split in (None, "group"):
            group.append(source.group)
        taken = {*targets, *weight, *group, *ids, *dropped, source.group, *source.excluded}
        roles = Schema(
            (),
            tuple(targets),
            weight=weight[0] if weight else None,
            group=group[0] if group else None,
            ids=tuple(ids),
            source_columns=tuple(source.names),
            has_names=source.has_names,
            missing_markers=tuple(options.missing),
            exact_text=options.exact_text,
        )
        return roles, [name for name in source.names if name not in taken]

    @cached_property
    def _declared_task(self) -> Task | None:
        targets = self._roles.targets
        if self._options.task or not targets:
            return self._options.task if targets else None
        if len(targets) == 1 and self._forced_kinds.get(targets[0], "number") != "number":
            return "classification"
        is_numeric = len(targets) > 1 or targets[0] in self._forced_kinds or targets[0] in self._source.numeric
        return "regression" if is_numeric else None

    @cached_property
    def inferred_names(self) -> list[str]:
        """The columns whose cells decide something: a kind, a date order, exact matching or the task."""
        features = [name for name in self._feature_names if self._forced_kinds.get(name) != "number"]
        features = [name for name in features if not self._sample.is_matrix_column(name)]
        return features + ([] if self._declared_task else list(self._roles.targets))

    def _has_id_name(self, name: str) -> bool:
        return self._source.has_names and is_id_name(name)

    @cached_property
    def sample_profiles(self) -> Profiles:
        profiler, profiles = self.create_profiler(self._source, self.inferred_names), {}
        for name in self.inferred_names:
            chunks = self._sample.get_chunks(name)
            needs_profile = name in self._forced_kinds or name in self._roles.targets or self._has_id_name(name)
            if not needs_profile and all(map(is_plain_numeric, chunks)):
                profiles[name] = _NUMERIC_PROFILE
                continue
            profiles[name] = reduce(ColumnProfile.merge, (profiler.profile(name, chunk) for chunk in chunks))
        return profiles

    def select_uncertain_columns(self, schema: Schema) -> list[str]:
        """The columns whose provisional type can be wrong although every cell parses as that type."""
        kinds = {column.name: column.kind for column in schema.features}
        kinds |= dict.fromkeys(schema.targets, "number") if schema.task == "regression" else {}

        def is_uncertain(name: str, counts: Counter[str]) -> bool:
            if not counts["present"]:
                return self._source.is_typed or name in self._forced_kinds or kinds.get(name) != "number"
            if name in self._forced_kinds or kinds.get(name) == "date" or counts["unsupported"]:
                return False
            return kinds.get(name) != "number" or self._has_id_name(name) or bool(counts["large"] or counts["padded"])

        return [name for name, profile in self.sample_profiles.items() if is_uncertain(name, profile.counts)]

    def revise_ids(self, schema: Schema, profiles: Profiles) -> bool:
        """Adopt the `profiles` that make an id of the provisional `schema` a number. Return whether there are any.

        A foreign key such as user_id is nearly distinct in the first rows, and repeats only in a longer run of rows.
        """
        revised = {
            name: profiles[name]
            for name in schema.ids
            if name in profiles
            and self._has_id_name(name)
            and infer_feature_kind(profiles[name], True, name in self._source.numeric) == "number"
        }
        self.sample_profiles.update(revised)
        return bool(revised)

    @cached_property
    def _numeric_columns(self) -> tuple[Column, ...]:
        """Every feature as a number. A million of them take seconds to create."""
        return tuple(map(Column, self._feature_names))

    def create_profiler(self, source: Source, names: Collection[str]) -> Profiler:
        matches = match_columns(source, replace(self._roles, features=self._numeric_columns))
        own_names = {name: matches[name] for name in names if name in matches}
        declared = frozenset(name for name, own in own_names.items() if is_declared(source, own))
        markers = MissingMarkers.parse(self._roles.missing_markers, source.decimal)
        unverified = frozenset(self.inferred_names).difference(names, self._forced_kinds)
        return Profiler(own_names, declared, markers, self._roles.targets, unverified)

    def build_schema(self, complete_profiles: Profiles | None = None) -> tuple[Schema, list[str]]:
        """The schema, still without categories, classes and offsets, and notes on what was left out.

        It is provisional without `complete_profiles`, which are of all rows and replace those of the sample.
        """
        profiles = self.sample_profiles | (complete_profiles or {})
        features, ids, notes = [], list(self._roles.ids), []
        date_evidence: set[str] = set()
        for name, numeric_column in zip(self._feature_names, self._numeric_columns, strict=True):
            profile = profiles.get(name, _NUMERIC_PROFILE)
            kind = self._forced_kinds.get(name) or (
                "number"
                if profile is _NUMERIC_PROFILE
                else infer_feature_kind(profile, self._has_id_name(name), name in self._source.numeric)
            )
            if kind == "id":
                ids.append(name)
                notes.append(
                    f"{name!r} looks like an id, so it is not a feature (`categorical=...` or `numeric=...` makes it "
                    "one)."
                )
            elif kind == "free text" or kind == "nested values":
                notes.append(f"{name!r} holds {kind}, so it is left out.")
            elif kind == "category":
                features.append(Column(name, kind, matching="exact" if profile.counts["declared"] else "normalized"))
            else:
                features.append(numeric_column if kind == "number" else Column(name, kind))
                date_evidence |= profile.date_evidence if kind == "date" else frozenset()
        is_complete = self.is_sample_complete or complete_profiles is not None
        if not features and is_complete:
            raise BochnerError(
                " ".join([f"{self._source.label} has no feature columns. Check `delimiter=...`.", *notes])
            )

        task, targets = self._declared_task, self._roles.targets
        if targets and not task:
            task = infer_task(profiles[targets[0]], self._source.decimal, is_complete)
        if task == "classification" and len(targets) > 1:
            raise BochnerError("Several targets need numeric columns and regression; classification takes one.")
        date_order = self._options.date_order or cell_values.choose_date_order(date_evidence)
        return replace(self._roles, features=tuple(features), task=task, ids=tuple(ids), date_order=date_order), notes


def infer_schema(source: Source, options: IngestOptions) -> tuple[Schema, list[str]]:
    """The provisional schema of one source, from its first rows."""
    return SchemaInference([source], options).build_schema()


def _resolve_column_spec(spec: str, source: Source) -> list[str]:
    """A name, `first` or `last`, or several of these joined by commas."""
    if (name := find_name(spec, source.names)) is not None:
        return [name]
    if spec in ("first", "last"):
        return [source.names[0 if spec == "first" else -1]]
    if "," in spec:
        return [name for item in spec.split(",") for name in _resolve_column_spec(item, source)]
    hint = format_suggestion(spec, source.names)
    if not source.has_names:
        hint = f"It has no header, so its columns are {source.names[0]} to {source.names[-1]}, or first and last."
    raise BochnerError(f"{source.label} has no column {spec!r}. {hint}")


def _get_column_name(index: int, source: Source) -> str:
    if not -len(source.names) <= index < len(source.names):
        raise BochnerError(f"`target_index={index}` is outside the {len(source.names)} columns of {source.label}.")
    return source.names[index]
