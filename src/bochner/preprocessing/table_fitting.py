"""Fits a `TablePreprocessor`: which features, pairs and calendar parts it uses, its knots, and its statistics."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import chain

import numpy as np

from bochner.data.blocks import Block, apply_transforms, coalesce_blocks
from bochner.data.folds import get_fold_keys
from bochner.data.schema import Schema
from bochner.preprocessing.calendar import compute_calendar_parts
from bochner.preprocessing.group_selection import select_groups
from bochner.preprocessing.knots import select_knots
from bochner.preprocessing.table import TableEncoder, TablePreprocessor
from bochner.preprocessing.target_statistics import ColumnGroups, FoldRule, FoldSums
from bochner.preprocessing.training_data import TrainingData, get_sample_weight, get_targets
from bochner.types import Array, to_dense

MAX_ONE_HOT_LEVELS = 16  # a category feature with more is wide
MIN_TABLE_ROWS, _MAX_TABLE_FEATURES = 2000, 512
_SAMPLE_ROWS, _SAMPLE_CELLS = 30_000, 1 << 22
_MAX_TARGET_COLUMNS = 8
_MAX_BINNED_COLUMNS, _MAX_EXACT_BINS, _QUANTILE_BINS, _MIN_ROWS_PER_VALUE = 48, 4096, 48, 6
_MAX_KNOT_COLUMNS, _KNOT_COUNT = 128, 64
_SUM_BLOCK_CELLS = 1 << 21


@dataclass(frozen=True)
class _TargetColumns:
    """Maps the targets to at most eight centered columns of unit variance, and the weights to a mean of 1."""

    classes: Array | None
    center: Array
    scale: Array
    mean_weight: float

    @classmethod
    def from_sample(cls, sample: Block, data: TrainingData) -> "_TargetColumns":
        weights, class_count = np.abs(get_sample_weight(sample)), data.class_count
        if not class_count:
            mean = 1.0 if data.target_scale and data.target_scale.power else 0.0
            return cls(None, np.array(mean), np.ones(()), weights.mean())
        shares = np.bincount(get_targets(sample), weights, class_count) / weights.sum()
        classes = np.array([1]) if class_count == 2 else np.argsort(-shares, kind="stable")[:_MAX_TARGET_COLUMNS]
        return cls(classes, shares[classes], np.sqrt(shares * (1 - shares) + 1e-6)[classes], weights.mean())

    def __call__(self, block: Block) -> tuple[Array, Array]:
        y = get_targets(block)
        columns = y[:, :_MAX_TARGET_COLUMNS] if self.classes is None else y[:, None] == self.classes
        return (columns - self.center) / self.scale, np.abs(get_sample_weight(block)) / self.mean_weight


@dataclass(frozen=True)
class TableFit:
    """A preprocessor for prediction, and what is needed to give the training rows their out-of-fold statistics."""

    preprocessor: TablePreprocessor
    target_columns: _TargetColumns

    def encode_out_of_fold(self, data: TrainingData, rule: FoldRule) -> TrainingData:
        table = self.preprocessor
        if table.statistics is None:
            return replace(data, preprocessor=table)
        sums = _sum_by_fold(data, table, table.statistics.groups, self.target_columns, rule)
        table = replace(table, statistics=sums.exclude_own_folds(table.statistics, rule))
        return replace(data, preprocessor=table, fold_rule=rule, prediction_preprocessor=self.preprocessor)


def find_wide_features(data: TrainingData) -> tuple[int, ...]:
    """By the rows' own schema, since the plain preprocessor lists none of a column whose values are all rare."""
    return tuple(j for j, size in data.rows.schema.category_sizes.items() if size > MAX_ONE_HOT_LEVELS)


def supports_table_encoding(data: TrainingData) -> bool:
    """A table of more features may be sparse, and stays so."""
    first = data.rows.partitions[0].source
    is_sparse = isinstance(first, Block) and not isinstance(first.X, np.ndarray)
    return len(data.rows.schema.features) <= _MAX_TABLE_FEATURES and not is_sparse


def needs_table_encoding(data: TrainingData) -> bool:
    """Whether the plain encoding would lose categories or calendar parts."""
    has_dates = any(column.kind == "date" for column in data.rows.schema.features)
    return len(data) >= MIN_TABLE_ROWS and (has_dates or bool(find_wide_features(data)))


def _draw_raw_sample(data: TrainingData, seed: int) -> Block:
    sample = apply_transforms(
        data.rows.sample(min(_SAMPLE_ROWS, _SAMPLE_CELLS // len(data.rows.schema.features)), seed), data.transforms
    )
    return replace(sample, X=to_dense(sample.X))[np.flatnonzero(get_sample_weight(sample))]


def fit_table(data: TrainingData, seed: int, *, has_embeddings: bool, bins_numbers: bool = True) -> TableFit:
    plain, sample = data.preprocessor, _draw_raw_sample(data, seed)
    wide, target_columns = find_wide_features(data), _TargetColumns.from_sample(sample, data)
    table = TablePreprocessor(_list_all_categories(data, wide), plain, wide, _find_calendar_parts(data, sample))
    dense, _ = _build_code_encoder(data, table).encode_leading_columns(sample.X)
    numeric_columns = np.append(
        np.flatnonzero(table.is_continuous), np.arange(table.narrow.column_count, dense.shape[1])
    )
    if has_embeddings and len(numeric_columns) <= _MAX_KNOT_COLUMNS:
        table = _add_knots(table, dense, numeric_columns)
    if bins_numbers and len(numeric_columns) <= _MAX_BINNED_COLUMNS:
        table = replace(table, bin_edges=tuple((j, _select_bin_edges(dense[:, j])) for j in numeric_columns.tolist()))
    codes, folds = (
        _build_code_encoder(data, table).encode_leading_columns(sample.X)[1],
        FoldRule().assign_folds(get_fold_keys(sample)),
    )
    selected = select_groups(
        dense,
        codes,
        folds,
        *target_columns(sample),
        table.wide_code_columns,
        len(data),
        adds_single_columns=not has_embeddings,
    )
    if selected:
        category_count = len(table.schema.category_sizes)
        used = sorted({*range(category_count), *chain.from_iterable(selected)})
        groups = ColumnGroups.from_columns([tuple(map(used.index, group)) for group in selected], len(used))
        table = replace(table, bin_edges=tuple(table.bin_edges[k - category_count] for k in used[category_count:]))
        statistics = _sum_by_fold(data, table, groups, target_columns, FoldRule()).build_statistics(groups)
        table = replace(table, statistics=statistics, has_category_codes=has_embeddings)
    else:
        table = replace(table, bin_edges=())
    return TableFit(table, target_columns)


def refit_statistics(data: TrainingData, seed: int) -> TableFit:
    """The table of `data` with the same columns and scales, but with the statistics of these rows."""
    table = data.preprocessor
    target_columns = _TargetColumns.from_sample(_draw_raw_sample(data, seed), data)
    if old := table.statistics:
        new = _sum_by_fold(data, table, old.groups, target_columns, FoldRule()).build_statistics(old.groups)
        table = replace(table, statistics=replace(old, keys=new.keys, values=new.values))
    return TableFit(table, target_columns)


def _list_all_categories(data: TrainingData, wide_features: tuple[int, ...]) -> Schema:
    schema, stats = data.preprocessor.schema, data.rows.compute_statistics().features
    features = list(schema.features)
    for j in wide_features:
        words = data.rows.schema.features[j].categories
        seen = [words[code] for code in np.flatnonzero(stats.category_weights[j]) if words[code]]
        features[j] = replace(features[j], categories=(*seen, *[""] * ("" in features[j].categories)))
    return replace(schema, features=tuple(features))


def _find_calendar_parts(data: TrainingData, sample: Block) -> tuple[tuple[int, tuple[int, ...]], ...]:
    found = []
    for j, column in enumerate(data.rows.schema.features):
        if column.kind == "date" and len(seconds := sample.X[~np.isnan(sample.X[:, j]), j]):
            spreads = np.ptp(compute_calendar_parts(seconds.astype(np.float64) + column.offset), axis=0)
            found.append((j, tuple(np.flatnonzero(spreads).tolist())))
    return tuple(found)


def _build_code_encoder(data: TrainingData, table: TablePreprocessor) -> TableEncoder:
    return replace(replace(table, statistics=None).build_encoder(data.rows.schema, np.float32), lists_all_codes=True)


def _select_bin_edges(values: Array) -> Array:
    """A column whose values repeat gets a bin for each, as a category would."""
    is_discrete = len(np.unique(values)) <= min(_MAX_EXACT_BINS, len(values) / _MIN_ROWS_PER_VALUE)
    knots = select_knots(values, _MAX_EXACT_BINS if is_discrete else _QUANTILE_BINS)
    knots = knots[np.isfinite(knots)]
    return (knots[1:] + knots[:-1]) / 2


def _add_knots(table: TablePreprocessor, encoded: Array, candidates: Array) -> TablePreprocessor:
    knots = {j: own for j in candidates.tolist() if np.isfinite((own := select_knots(encoded[:, j], _KNOT_COUNT))[2])}
    return replace(table, knot_columns=np.array(list(knots)), knots=np.array(list(knots.values()))) if knots else table


def _sum_blocks(
    encoder: TableEncoder, groups: ColumnGroups, target_columns: _TargetColumns, rule: FoldRule, blocks: Iterator[Block]
) -> FoldSums:
    def sum_block(block: Block) -> FoldSums:
        keys = groups.compute_keys(encoder.encode_leading_columns(to_dense(block.X))[1])
        return FoldSums.from_rows(keys, rule.assign_folds(get_fold_keys(block)), *target_columns(block))

    return reduce(FoldSums.merge, map(sum_block, coalesce_blocks(blocks, _SUM_BLOCK_CELLS // len(groups))))


def _sum_by_fold(
    data: TrainingData, table: TablePreprocessor, groups: ColumnGroups, target_columns: _TargetColumns, rule: FoldRule
) -> FoldSums:
    step = partial(_sum_blocks, _build_code_encoder(data, table), groups, target_columns, rule)
    return data.rows.map_blocks(*data.transforms).reduce(
        step, FoldSums.merge, flops_per_row=1000 * len(groups), task_rows=1 << 20, title="Counting categories"
    )
