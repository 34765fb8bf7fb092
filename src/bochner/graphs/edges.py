"""Networks as symmetric sparse matrices, from edge lists in any table format or from GML."""

from collections import Counter
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy import sparse

from bochner import readers
from bochner.data.options import EdgeOptions
from bochner.data.schema import find_name, normalize_category
from bochner.errors import BochnerError, format_suggestion
from bochner.readers import cell_values
from bochner.readers.locations import InputFile
from bochner.readers.source import RawBatch, Source
from bochner.readers.text_streams import decode_stream
from bochner.types import Array

_ENDPOINT_COLUMNS = ("source", "target")


def to_undirected(matrix: Any) -> Any:
    """Each pair of nodes gets the larger of its two weights, and loops are dropped."""
    if not hasattr(matrix, "shape") or len(matrix.shape) != 2 or matrix.shape[0] != matrix.shape[1]:
        raise BochnerError("A network is a square matrix of edge weights, as from networkx.to_scipy_sparse_array.")
    matrix = sparse.csr_array(matrix, dtype=np.float32)
    if not (np.isfinite(matrix.data) & (matrix.data >= 0)).all():
        raise BochnerError("Edge weights must be numbers, and not negative.")
    matrix = matrix.maximum(matrix.T).tocsr()
    if matrix.diagonal().any():
        matrix = (matrix - sparse.diags_array(matrix.diagonal())).tocsr()
    matrix.eliminate_zeros()
    return matrix


@dataclass(frozen=True)
class Graph:
    node_names: pa.Array  # in the order in which they first appear
    adjacency: Any
    notes: list[str]


def read_graph(paths: list[str], options: EdgeOptions) -> Graph:
    """Without a weight column, an edge counts once however often it is listed; with one, its weights add up."""
    items = readers.expand_sources(paths)
    if len(items) == 1 and items[0].suffix == ".gml":
        _reject_options(options, {field.name for field in fields(options)} - {"encoding", "weight"}, "GML")
        return _read_gml(items[0], options)
    _reject_options(options, {"date_order", "index_offset"}, "an edge list")
    sources, skipped_lines = readers.open_sources(items, options, _ENDPOINT_COLUMNS), Counter[str]()
    pieces = [edges for source in sources for edges in _read_edges(source, options, skipped_lines)]
    if not any(len(ends) for ends, _ in pieces):
        raise BochnerError(f"{items[0].label} has no edges.")
    encoded = pa.chunked_array([ends for ends, _ in pieces]).dictionary_encode().combine_chunks()
    ends, (nodes, names, notes) = (
        encoded.indices.to_numpy(),
        _assign_node_indices(encoded.dictionary, options.exact_text),
    )
    count = len(names)
    matrix = sparse.csr_array(
        (np.concatenate([weights for _, weights in pieces]), (nodes[ends[::2]], nodes[ends[1::2]])), (count, count)
    )
    notes += [note for source in sources for note in source.notes]
    notes += [f"Skipped {number:,} {kind} line{'s' * (number > 1)}." for kind, number in skipped_lines.items()]
    return Graph(names, to_undirected(matrix if options.weight else matrix.sign()), notes)


def _reject_options(options: EdgeOptions, names: set[str], format_name: str) -> None:
    defaults = vars(EdgeOptions())
    if given := [name for name, value in vars(options).items() if name in names and value != defaults[name]]:
        raise BochnerError(f"--{given[0].replace('_', '-')} does not apply to {format_name}. Leave it out.")


def _assign_node_indices(names: pa.Array, exact_text: bool) -> tuple[Array, pa.Array, list[str]]:
    """The node index of each distinct name, the name of each node, and a note on names that are spelt alike."""
    if pc.all(pc.ascii_is_decimal(names)).as_py():
        return np.arange(len(names), dtype=np.int32), names, []
    keys, notes = pc.utf8_normalize(names, "NFC"), []
    if pc.all(pc.match_substring_regex(names, r"^\d+(\.0)?$")).as_py():  # pandas writes 7 as 7.0 in a float column
        keys = pc.replace_substring(names, ".0", "")
    normalized = pa.array(map(normalize_category, names.to_pylist()))
    if (similar_count := len(keys.unique()) - len(normalized.unique())) > 0:
        outcome = "kept apart (--no-exact-text merges them)" if exact_text else "merged with it"
        notes.append(f"Node names that differ from another only in spelling are {outcome}: {similar_count:,}.")
    nodes = (keys if exact_text else normalized).dictionary_encode().indices.to_numpy()
    return nodes, names.take(np.unique(nodes, return_index=True)[1]), notes


def _resolve_column(source: Source, requested: str) -> str:
    if requested.isdigit() and requested not in source.names and int(requested) < len(source.names):
        return source.names[int(requested)]
    if (name := find_name(requested, source.names)) is None:
        raise BochnerError(f"{source.label} has no column {requested!r}. {format_suggestion(requested, source.names)}")
    return name


def _read_edges(source: Source, options: EdgeOptions, skipped_lines: Counter[str]) -> list[tuple[pa.Array, Array]]:
    """For each piece, the two ends of every edge in turn, and the weights."""
    named = [name for name in _ENDPOINT_COLUMNS if find_name(name, source.names)]
    requested = [name for item in options.ends for name in item.split(",")] or (named if len(named) == 2 else [])
    ends = [_resolve_column(source, name) for name in requested] or source.names[:2]
    if len(ends) != 2:
        raise BochnerError(f"{source.label} must give two nodes for each edge. Check --ends or --delimiter.")
    weight, found = options.weight and _resolve_column(source, options.weight), []
    if weight in ends:
        raise BochnerError(f"{source.label} needs two columns of nodes beside {weight!r}. Check --ends.")
    for piece in source.iter_partitions():
        cells = piece.read_batch([weight] if weight and not options.missing else [])
        left, right = (_parse_node_names(cells, name, options.missing) for name in ends)
        if (lone := np.flatnonzero(pc.not_equal(left.is_null(), right.is_null()))).size:
            raise BochnerError(f"{cells.locate_row(int(lone[0]))}: an edge has only one end.")
        rows = np.flatnonzero(left.is_valid())
        skipped_lines += cells.skipped_lines + Counter(empty=len(left) - len(rows))
        both = pa.concat_arrays([left, right]).take(np.column_stack([rows, rows + len(left)]).ravel())
        weights = (
            _parse_edge_weights(cells, weight, source, rows, options.missing)
            if weight
            else np.ones(len(rows), np.float32)
        )
        found.append((both, weights))
    return found


def _parse_node_names(cells: RawBatch, column: str, na_values: list[str]) -> pa.Array:
    text = pc.utf8_trim_whitespace(cells.get_column(column).cast(pa.string()))
    return pc.if_else(pc.is_in(text, pa.array(["", *na_values])), None, text)


def _parse_edge_weights(cells: RawBatch, column: str, source: Source, rows: Array, na_values: list[str]) -> Array:
    try:
        numbers = cell_values.parse_numbers(cells.get_column(column), source.decimal, na_values)[rows]
    except cell_values.CellConversionError as error:
        raise BochnerError(f"{cells.locate_row(error.row)}: the weight is not a number.") from None
    if (wrong := np.flatnonzero(~(numbers >= 0))).size:
        raise BochnerError(f"{cells.locate_row(int(rows[wrong[0]]))}: the weight must be a number, and not negative.")
    return numbers.astype(np.float32)


def _read_gml(file: InputFile, options: EdgeOptions) -> Graph:
    import networkx

    with file.open_decompressed() as (content, _):  # many files repeat an edge without declaring a multigraph
        text = "".join(decode_stream(content, options.encoding)[0]).replace("[", "[ multigraph 1 ", 1)
        graph = networkx.parse_gml(text, label=None)
    names = pa.array([str(about.get("label", node)) for node, about in graph.nodes(data=True)])
    if options.weight and not any(options.weight in attributes for _, _, attributes in graph.edges(data=True)):
        raise BochnerError(f"No edge of {file.label} has the attribute {options.weight!r}. Check --weight.")
    matrix = networkx.to_scipy_sparse_array(graph, weight=options.weight)
    return Graph(names, to_undirected(matrix if options.weight else matrix.sign()), [])
