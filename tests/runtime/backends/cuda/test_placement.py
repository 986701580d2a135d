import json
import os

import numpy as np
import pytest

import tiny
from ktformats.errors import KtError
from ktruntime.backends.cuda.placement import improve, place
from ktruntime.config.options import GpuOptions
from runtime.backends.cuda.hybrid import BOUND, distance, hybrid, unqueued
from stepping import random_ids, run

COUNTS = np.array([[1, 2, 3, 4], [90, 0, 80, 70], [0, 0, 0, 5]])
IDS = random_ids(24, tiny.VOCAB)


@pytest.mark.parametrize(
    ("strategy", "slots", "counts", "expected"),
    [
        ("uniform", 4, 0 * COUNTS, [[0, 1], [0], [0]]),
        ("uniform", 3, COUNTS, [[3], [0], [3]]),
        ("front-loading", 5, 0 * COUNTS, [[0, 1, 2, 3], [0], []]),
        ("frequency", 4, COUNTS, [[], [0, 2, 3], [3]]),
        ("frequency", 0, COUNTS, [[], [], []]),
        ("uniform", 99, 0 * COUNTS, [[0, 1, 2, 3]] * 3),
    ],
)
def test_strategies(strategy, slots, counts, expected):
    assert place(strategy, slots, counts) == expected


def test_only_clear_gains_move_and_the_largest_first():
    assert improve([[0], [3, 1], []], COUNTS, 9) == [[3], [3, 0], []]
    assert improve([[0], [3, 1], []], COUNTS, 1) == [[0], [3, 0], []]


def test_experts_move_between_steps_under_the_same_graphs(tiny_pack, monkeypatch):
    with hybrid(tiny_pack("mixtral"), 4, dynamic_experts=True) as model:
        expected, graphs = run(model, IDS, [8]), dict(model.main.graphs.captured)
        counts = model.backend.balancer.routing_counts()

        def served_by_card():
            layers = model.backend.layers.items()
            return sum(counts[name][e] for name, layer in layers for e in layer.residents)

        before = served_by_card()
        monkeypatch.setattr("ktruntime.backends.cuda.balancer.STEPS_BETWEEN_REVIEWS", 4)
        assert distance(run(model, IDS, [8]), expected) < BOUND
        assert served_by_card() > before
        assert all(
            model.main.graphs.captured[key] is graphs[key] for key in model.main.graphs.captured
        )


def test_counts_are_saved_and_then_decide_the_placement(tiny_pack, tmp_path):
    pack, path = tiny_pack("mixtral"), tmp_path / "counts.json"
    with pytest.raises(KtError, match="needs counts"):
        unqueued(pack, 1, expert_placement="frequency", routing_counts=str(path))
    with unqueued(pack, 1, routing_counts=str(path)) as model:
        run(model, IDS)
    saved = json.loads(path.read_text())
    assert [sum(row) for row in saved.values()] == [2 * len(IDS)] * 2
    with unqueued(pack, 1, routing_counts=str(path)) as model:
        held = [
            saved[name][e] for name, layer in model.backend.layers.items() for e in layer.residents
        ]
    assert held == [max(map(max, saved.values()))]
    assert json.loads(path.read_text()) == saved


def test_counts_in_a_read_only_folder_are_left_alone(tiny_pack, tmp_path, monkeypatch, caplog):
    path, access = tmp_path / "counts.json", os.access
    path.write_text(text := json.dumps({"layer-000": [1] * 8, "layer-001": [1] * 8}))
    # Permissions do not bind root.
    monkeypatch.setattr(os, "access", lambda at, *how: at != tmp_path and access(at, *how))
    with unqueued(tiny_pack("mixtral"), 1, routing_counts=str(path)) as model:
        run(model, IDS[:2])
    assert "will not be updated" in caplog.text and path.read_text() == text


@pytest.mark.parametrize("text", ["{", '{"layer-000": [1]}', '{"layer-000": 1, "layer-001": 2}'])
def test_another_file_is_refused_and_kept(tiny_pack, tmp_path, text):
    path = tmp_path / "counts.json"
    path.write_text(text)
    with pytest.raises(KtError, match=r"counts\.json"):
        hybrid(tiny_pack("mixtral"), 1, routing_counts=str(path))
    assert path.read_text() == text


@pytest.mark.parametrize("bad", [{"device": "gpu"}, {"gpu_experts": -1}, {"gpu_experts": "all"}])
def test_bad_options_are_named(bad):
    with pytest.raises(KtError, match=next(iter(bad))):
        GpuOptions(**bad)
