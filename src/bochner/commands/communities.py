"""From files of edges to a table of each node's community."""

from typing import Any

import pyarrow as pa

from bochner.commands.writers import check_output, write_tables
from bochner.data.options import CommunityOptions, EdgeOptions
from bochner.graphs.detection import detect_communities
from bochner.graphs.edges import read_graph


def label_communities(
    paths: list[str], out: str | None, reading: EdgeOptions, options: CommunityOptions, overwrite: bool
) -> dict[str, Any]:
    if out:
        check_output(out, overwrite)
    network = read_graph(paths, reading)
    found = detect_communities(network.adjacency, options)
    if out:
        levels = {f"level_{number}": labels for number, labels in enumerate(found.levels.T, 1) if options.multilevel}
        table = pa.table({"node": network.node_names, "community": found.labels} | levels)
        write_tables(iter([table]), out, overwrite, verbatim=False)
    sizes = {"nodes": len(network.node_names), "edges": network.adjacency.nnz // 2}
    best = max(found.quality, key=lambda level: level["modularity"])
    return sizes | best | {"out": out, "levels": found.quality, "selection": found.selection, "notes": network.notes}
