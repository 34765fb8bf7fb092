from pathlib import Path

import networkx as nx
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from shapes import generate_planted_graph
from sklearn.metrics import adjusted_rand_score as ari
from sklearn.metrics import normalized_mutual_info_score as nmi

import bochner
from bochner.data.options import EdgeOptions
from bochner.features.furs import select_furs_nodes
from bochner.graphs.edges import read_graph, to_undirected
from bochner.graphs.quality import compute_community_quality

EDGES = [(0, 1), (0, 2), (1, 2), (2, 3), (3, 4), (3, 5), (4, 5)]


def test_furs_passes_over_neighbours_until_none_are_left():
    star_and_path = nx.Graph([(0, 1), (0, 2), (0, 3), (0, 4), (4, 5), (5, 6), (6, 7)])
    assert select_furs_nodes(nx.to_scipy_sparse_array(star_and_path), 8).tolist() == [0, 5, 7, 4, 6, 1, 2, 3]


def test_quality_matches_networkx():
    graph, labels = nx.karate_club_graph(), np.arange(34) // 12
    groups = [set(np.flatnonzero(labels == k)) for k in range(3)]
    found = compute_community_quality(to_undirected(nx.to_scipy_sparse_array(graph)), labels)
    assert found["modularity"] == pytest.approx(nx.community.modularity(graph, groups))
    assert found["conductance"] == pytest.approx(np.mean([nx.conductance(graph, g, weight="weight") for g in groups]))


@pytest.mark.parametrize(("nodes", "count"), [(400, 2), (3000, 7), (20_000, 12)])
def test_planted_communities_are_found_unaided(nodes, count):
    adjacency, y = generate_planted_graph(nodes, count)
    assert ari(y, bochner.communities(adjacency, representatives=600).labels) > 0.98


def test_a_cluster_gives_the_same_communities(request):
    adjacency, _ = generate_planted_graph(20_000, 3)
    here = bochner.communities(adjacency, representatives=300).labels
    request.getfixturevalue("client")
    np.testing.assert_array_equal(bochner.communities(adjacency, representatives=300).labels, here)


def test_long_tails_and_separate_parts_are_labelled():
    adjacency, y = generate_planted_graph(3000, 3)
    graph = nx.from_scipy_sparse_array(adjacency)
    nx.add_path(graph, [0, *range(3000, 3020)])
    graph.add_edge(3020, 3021)
    graph.add_node(3022)
    labels = bochner.communities(nx.to_scipy_sparse_array(graph), n_clusters=3, representatives=300).labels
    assert ari(y, labels[:3000]) > 0.98
    assert labels[3000:].tolist() == [labels[0]] * 20 + [3, 3, 4]


def test_the_levels_of_a_nested_network_are_found():
    fine, y = generate_planted_graph(1800, 9, inside=12, outside=0)
    found = bochner.communities(
        fine + generate_planted_graph(1800, 3, inside=3, outside=0)[0], multilevel=True, max_clusters=9
    )
    assert [max(ari(truth, level) for level in found.levels.T) > 0.98 for truth in (y, y % 3)] == [True, True]


def test_football(real_data):
    file = real_data / "networks" / "football.gml"
    conferences = [int(line.split()[1]) for line in file.read_text().splitlines() if line.split()[:1] == ["value"]]
    adjacency = read_graph([str(file)], EdgeOptions()).adjacency
    assert adjacency.nnz == 2 * 613
    assert nmi(conferences, bochner.communities(adjacency, n_clusters=12).labels) >= 0.90
    assert nmi(conferences, bochner.communities(adjacency).labels) >= 0.86


@pytest.mark.parametrize(
    ("head", "line"),
    [
        ("", "{0} {1}\n"),
        ("# A network\n# FromNodeId\tToNodeId\n", "{0}\t{1}\r\n{1}\t{0}\r\n"),
        ("from;to\n", "{0};{1}\n\n"),
        ("Id,Target,Source\n", "7,{0},{1}\n"),
        ("", "n{0},n{1}\n"),
        ("source,target\n", "n{0}, n{1}\n"),
    ],
)
def test_edge_lists_as_people_save_them(head, line, cli):
    Path("edges.txt").write_bytes((head + "".join(line.format(*edge) for edge in EDGES)).encode())
    found = cli("communities", "edges.txt", "--out", "c.csv", "--json").json
    assert (found["nodes"], found["edges"], found["clusters"]) == (6, 7, 2)
    assert found["modularity"] == pytest.approx(5 / 14)
    written = pd.read_csv("c.csv", dtype=str).sort_values("node")
    assert ari([0, 0, 0, 1, 1, 1], written.community) == 1


def test_weights_count_when_named_and_bad_edges_are_explained(cli):
    Path("ring.csv").write_text("source,target,w\na,b,9\nb,c,1\nc,d,9\nd,a,1\n")
    assert cli("communities", "ring.csv", "--weight", "w", "--n-clusters", 2, "--json").json[
        "modularity"
    ] == pytest.approx(0.4)
    Path("bad.csv").write_text("source,target,w\na,b,9\nb,c,-1\nc,,9\n")
    assert "line 4: an edge has only one end" in cli("communities", "bad.csv").error
    Path("bad.csv").write_text("source,target,w\na,b,9\nb,c,-1\n")
    assert "line 3: the weight must be" in cli("communities", "bad.csv", "--weight", "w").error
    assert "also the input" in cli("communities", "ring.csv", "--out", "ring.csv", "--overwrite").error
    with pytest.raises(bochner.BochnerError, match="square matrix"):
        bochner.communities(sparse.eye_array(3, 4))


def test_spellings_of_a_name_are_separate_nodes_unless_told_otherwise(cli):
    Path("e.csv").write_text("source,target\nAnn,bob\nann,cyd\nbob,cyd.\n")
    assert [cli("communities", "e.csv", *flag, "--json").json["nodes"] for flag in ([], ["--no-exact-text"])] == [5, 3]


def test_node_names_that_are_spelt_alike_are_noted(cli):
    Path("e.csv").write_text("source,target\nAnn,bob\nann,cyd\n\nbob,cyd\n")
    assert cli("communities", "e.csv", "--json").json["notes"] == [
        "Node names that differ from another only in spelling are kept apart (--no-exact-text merges them): 1.",
        "Skipped 1 blank line.",
    ]


@pytest.mark.parametrize("content", ["ann,bob\nbob,cyd\ncyd,dan\n", "1,2.0\n2,3.0\n3,4.0\n", "n7,n1\nn1,n2\nn2,n3\n"])
def test_a_path_without_a_header_keeps_its_first_edge(content, tmp_path):
    (tmp_path / "e.csv").write_text(content)
    adjacency = read_graph([str(tmp_path / "e.csv")], EdgeOptions()).adjacency
    np.testing.assert_array_equal(adjacency.toarray(), nx.to_numpy_array(nx.path_graph(4)))


def test_reading_options_take_effect_or_are_refused(cli):
    Path("e.csv").write_text("source,target\na,b\nb,-999\n")
    assert "line 3: an edge has only one end" in cli("communities", "e.csv", "--missing=-999").error
    assert "--date-order does not apply" in cli("communities", "e.csv", "--date-order", "dmy").error
    nx.write_gml(nx.path_graph(4), "e.gml")
    assert "--ends does not apply to GML" in cli("communities", "e.gml", "--ends", "a,b").error
    assert "has the attribute 'value'" in cli("communities", "e.gml", "--weight", "value").error
