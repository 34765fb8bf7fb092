"""Telling copies of a row from chance repeats, and giving all copies of a row one fold key.

A row that is unlikely to repeat by chance takes its fold key from its hash, so no table of all rows is needed.
The likelihood is estimated from a bounded, mergeable sample of distinct rows.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property, partial

import numpy as np

from bochner.data.blocks import Block
from bochner.data.collection import BlockCollection
from bochner.data.fingerprints import (
    FINGERPRINT_DTYPE,
    compute_coarse_hashes,
    compute_fingerprints,
    has_adjacent_duplicates,
)
from bochner.data.hashing import hash_to_uniform, rank_within_strata
from bochner.serialization.stored_classes import without_caches
from bochner.types import Array

MAX_FOLD_KEY = 1 - 2.0**-24  # the largest float32 below 1
_SAMPLE_SIZE, _MIN_STRATUM_CAPACITY = 1 << 16, 64
_MIN_CHANCE_RATE = 0.02  # expected equal rows below which a repeat is a copy
_MIN_EXPLAINED_FRACTION = 0.25  # of the observed rate of repeats, for chance to be their cause
_MIN_CONFLICT_FRACTION = 1 / 3  # of repeated rows whose features also occur with another target
_SMALL_DOMAIN_ROWS, _SMALL_DOMAIN_REPEATS = 32, 8
_DOMINANT_FRACTION, _MIN_DOMINANT_COUNT = 0.1, 16  # a more frequent row cannot fit on one side of a split
_GOLDEN_RATIO = (5**0.5 - 1) / 2


@dataclass(frozen=True)
class RowSample:
    """For each class, the `capacity` distinct rows with the lowest hashes, and their exact counts."""

    records: Array  # fingerprints, sorted by stratum and hash
    capacity: int

    @classmethod
    def from_fingerprints(cls, records: Array, class_count: int) -> "RowSample":
        return cls._select(records, max(_MIN_STRATUM_CAPACITY, _SAMPLE_SIZE // max(1, class_count)))

    @classmethod
    def from_block(cls, block: Block, class_count: int) -> "RowSample":
        return cls.from_fingerprints(compute_fingerprints(block), class_count)

    @classmethod
    def _select(cls, records: Array, capacity: int) -> "RowSample":
        if not len(records):
            return cls(records, capacity)
        order = np.argsort(records["hash"])
        order = order[np.argsort(records["stratum"][order].astype(np.uint16), kind="stable")]
        hashes = records["hash"][order]
        starts = np.flatnonzero(np.append(True, hashes[1:] != hashes[:-1]))
        is_kept = rank_within_strata(records["stratum"][order[starts]]) < capacity
        distinct = records.take(order[starts[is_kept]])
        for name in ("count", "fixed_count"):
            distinct[name] = np.add.reduceat(records[name][order], starts)[is_kept]
        return cls(distinct, capacity)

    @classmethod
    def from_batches(cls, batches: Iterable[Array], class_count: int) -> "RowSample":
        """The sample of all fingerprints. Those above the highest hash of a full class are never sorted."""
        sample, pending = cls.from_fingerprints(np.empty(0, FINGERPRINT_DTYPE), class_count), []
        limits = np.full(max(1, class_count), np.iinfo(np.uint64).max, np.uint64)
        for records in batches:
            pending.append(records.take(np.flatnonzero(records["hash"] <= limits.take(records["stratum"]))))
            if sum(map(len, pending)) >= 2 * _SAMPLE_SIZE:
                sample, pending = cls._select(_concatenate_records([sample.records, *pending]), sample.capacity), []
                is_last = rank_within_strata(sample.records["stratum"]) == sample.capacity - 1
                limits[sample.records["stratum"][is_last]] = sample.records["hash"][is_last]
        return cls._select(_concatenate_records([sample.records, *pending]), sample.capacity)

    def merge(self, other: "RowSample") -> "RowSample":
        return self._select(_concatenate_records([self.records, other.records]), self.capacity)

    @property
    def is_complete(self) -> Array:
        """For each record, whether the sample holds every distinct row of its class."""
        return np.bincount(self.records["stratum"])[self.records["stratum"]] < self.capacity

    @property
    def weights(self) -> Array:
        """For each record, the number of distinct rows that it represents."""
        strata = self.records["stratum"]
        highest_hashes = self.records["hash"][np.searchsorted(strata, strata, "right") - 1]
        return np.where(self.is_complete, 1.0, 2.0**64 / np.maximum(highest_hashes, 1))


def _concatenate_records(batches: list[Array]) -> Array:
    """As whole records, which is several times faster than by field."""
    return np.concatenate([own.view(f"V{FINGERPRINT_DTYPE.itemsize}") for own in batches]).view(FINGERPRINT_DTYPE)


@dataclass(frozen=True)
class HashTable:
    """Sums of values by 64-bit key."""

    keys: Array
    values: Array

    __getstate__ = without_caches

    @classmethod
    def from_items(cls, keys: Array, values: Array) -> "HashTable":
        distinct, index = np.unique(keys, return_inverse=True)
        return cls(distinct, np.bincount(index, values, len(distinct)))

    @cached_property
    def _first_indices(self) -> Array:
        """For each value of the leading bits, the index of the first key that is not below it."""
        counts = np.bincount((self.keys >> self._shift).view(np.int64), minlength=1 << (64 - int(self._shift)))
        return np.minimum(np.cumsum(counts) - counts, len(self.keys) - 1)

    @property
    def _shift(self) -> np.uint64:
        return np.uint64(63 - len(self.keys).bit_length())

    def get(self, keys: Array, default: Array | float = 0.0) -> Array:
        if not len(self.keys):
            return np.full(len(keys), default)
        # A binary search is needed only where the first key with the same leading bits is too small.
        index = self._first_indices.take((keys >> self._shift).view(np.int64))
        later = np.flatnonzero(self.keys.take(index) < keys)
        index[later] = np.minimum(index[later] + 1, len(self.keys) - 1)
        later = later[self.keys.take(index[later]) < keys[later]]
        index[later] = np.searchsorted(self.keys, keys[later]).clip(max=len(self.keys) - 1)
        return np.where(self.keys.take(index) == keys, self.values.take(index), default)


class CopyDetector:
    """Decides which rows could repeat by chance. The repeats of all other rows are copies.

    The expected number of rows equal to a given one is estimated as if the two halves of the features and the numeric
    target were independent. Counting whole halves allows for dependent columns, such as those of a one-hot code.
    """

    def __init__(self, sample: RowSample) -> None:
        records, weights = sample.records, sample.weights
        self._sample, self._distinct_count = sample, weights.sum()
        self._tables = {n: HashTable.from_items(records[n], weights) for n in ("hash", "left", "right", "target")}
        self._tables["features"] = HashTable.from_items(records["left"] + records["right"], weights)
        row_count, is_repeated = weights @ records["count"], records["count"] > 1
        self._threshold = max(_MIN_CHANCE_RATE, _MIN_EXPLAINED_FRACTION * np.average(is_repeated, weights=weights))
        has_conflict = self._tables["features"].get(records["left"] + records["right"]) > weights
        self._has_repeating_features = has_conflict[is_repeated].sum() > _MIN_CONFLICT_FRACTION * is_repeated.sum()
        self._is_small_domain = self._distinct_count <= min(_SMALL_DOMAIN_ROWS, row_count / _SMALL_DOMAIN_REPEATS)
        self._dominant_hashes = records["hash"][
            records["count"] > max(_MIN_DOMINANT_COUNT, _DOMINANT_FRACTION * row_count)
        ]
        self.is_candidate = ~self.find_chance_repeats(records)  # for each record of the sample
        self.has_copies = bool((self.is_candidate & is_repeated).any())

    def find_chance_repeats(self, records: Array) -> Array:
        """For each fingerprint, whether chance would explain an equal row."""
        if self._is_small_domain:
            return np.ones(len(records), bool)
        own_weight = self._tables["hash"].get(records["hash"])
        # A code can recur even if no other row has it; a measurement with a fractional part cannot.
        left, right = (self._tables[n].get(records[n]) - own_weight + records["is_integral"] for n in ("left", "right"))
        features_repeat = self._has_repeating_features | (left * right >= self._threshold * self._distinct_count)
        target_frequency = (self._tables["target"].get(records["target"]) - own_weight) / self._distinct_count
        equal_features = self._tables["features"].get(records["left"] + records["right"]) - own_weight + 1
        target_repeats = target_frequency * equal_features >= _MIN_CHANCE_RATE
        return (features_repeat & target_repeats) | np.isin(records["hash"], self._dominant_hashes)

    def build_ranking(self, seed: int, training_fraction: float = 1.0) -> "CopyRanking":
        """Spread the rows of each complete class evenly. The first of each ranks below `training_fraction`."""
        records = self._sample.records
        records = records[self.is_candidate & self._sample.is_complete & (records["fixed_count"] == 0)]
        records = records[np.lexsort((hash_to_uniform(records["hash"], (seed, 7)), records["stratum"]))]
        strata, counts = records["stratum"], records["count"]
        firsts, starts = np.searchsorted(strata, strata), np.cumsum(counts) - counts
        # A phase for each class keeps small classes from all rounding to the same side.
        phases = (0.5 + _GOLDEN_RATIO * strata) % 1
        quantiles = (starts - starts[firsts] + phases * counts) / np.bincount(strata, counts)[strata]
        quantiles[(firsts == np.arange(len(firsts))) & (quantiles >= training_fraction)] = training_fraction / 2
        return CopyRanking(self, HashTable.from_items(records["hash"], quantiles), seed)


@dataclass(frozen=True)
class CopyRanking:
    detector: CopyDetector
    quantiles: HashTable
    seed: int

    def compute_quantiles(self, records: Array) -> Array:
        """Return a value in [0, 1) that equal rows share, or NaN for rows that repeat by chance."""
        quantiles = self.quantiles.get(records["hash"], hash_to_uniform(records["hash"], (self.seed, 7)))
        return np.where(self.detector.find_chance_repeats(records), np.nan, quantiles)

    def assign_fold_keys(self, block: Block) -> Block:
        assert block.fold_key is not None
        keys = np.minimum(self.compute_quantiles(compute_fingerprints(block)), MAX_FOLD_KEY)
        return replace(block, fold_key=np.where(np.isnan(keys), block.fold_key, keys).astype(block.fold_key.dtype))


def group_copies(rows: BlockCollection, seed: int) -> BlockCollection:
    """Return `rows`, in memory or lazy and with fold keys, such that copies of a row have the same fold key."""
    if rows.storage_kind == "memory" and not _has_repeated_row_hashes(rows):
        return rows
    step = partial(RowSample.from_block, class_count=len(rows.schema.classes))
    sample = rows.map_reduce(step, RowSample.merge, title="Finding copies")
    detector = CopyDetector(sample)
    if sample.is_complete.all() and not detector.has_copies:
        return rows
    assign = detector.build_ranking(seed).assign_fold_keys
    rows = replace(rows, split_strategy="copies" if detector.has_copies else rows.split_strategy)
    if rows.storage_kind == "memory":
        return replace(
            rows, partitions=tuple(replace(p, source=assign(p.load()), transforms=()) for p in rows.partitions)
        )
    return rows.map_blocks(assign)


def _has_repeated_row_hashes(rows: BlockCollection) -> bool:
    def hash_rows(block: Block) -> Array:
        is_dense = isinstance(block.X, np.ndarray)
        return compute_coarse_hashes(block.X, block.y) if is_dense else compute_fingerprints(block)["hash"]

    return has_adjacent_duplicates(np.sort(np.concatenate([hash_rows(part.load()) for part in rows.partitions])))
