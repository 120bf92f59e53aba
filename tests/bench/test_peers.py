"""A comparison is worth something only if the peers compute the same function."""

import numpy as np
import onnx
import pytest
import torch

from penchant_bench.peers.graphs import hand_split, row_per_candidate
from penchant_bench.peers.scoring import TILE, Peer
from penchant_train.importers.plain_model import PlainDien

ITEMS, USERS = [f"i{row}" for row in range(1, 31)], ["u0", "u1"]


@pytest.fixture(scope="module")
def plain():
    """With large weights, because small ones hide swapped gates."""
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = PlainDien(len(USERS), len(ITEMS), 6, user_width=3, state_width=5).eval()
        for weight in model.parameters():
            weight *= 2
    return model


@pytest.mark.parametrize(
    ("graph", "steps"), [(hand_split, 0), (hand_split, 1), (hand_split, 7), (row_per_candidate, 4)]
)
def test_a_peer_gives_torchs_scores(plain, graph, steps):
    random = np.random.default_rng(steps)
    history, candidates = (random.integers(1, 31, count) for count in (steps, TILE + 1))
    rows = len(candidates)
    padded = torch.tensor(history if steps else [0]).expand(rows, -1)
    with torch.no_grad():
        logits = plain(
            torch.ones(rows, dtype=int), padded, torch.full([rows], steps), torch.tensor(candidates)
        )

    peer = Peer(graph(plain, steps), ITEMS, USERS)
    scores = peer.score("u1", [f"i{row}" for row in candidates], [f"i{row}" for row in history])
    assert scores.std() > 0.01
    np.testing.assert_allclose(scores, logits.sigmoid(), atol=1e-6)


def test_the_hand_split_peer_avoids_what_is_slow(plain):
    operators = [node.op_type for node in onnx.load_from_string(hand_split(plain, 7)).graph.node]
    assert operators.count("Tanh") == 7
    assert operators.count("GRU") == 1
    assert not {"PRelu", "Loop", "Scan", "Concat"} & set(operators)
