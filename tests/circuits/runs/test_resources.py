"""What a long run takes, and what it tells the user meanwhile."""

import sys

import pytest

import circuits
from tests.support import toys
from tests.support.peak import Peak


@pytest.mark.parametrize("method", [circuits.patch, circuits.attribute])
def test_peak_memory_is_flat_in_the_number_of_pairs(model, engine, method, monkeypatch):
    monkeypatch.setenv("CIRCUITS_MEMORY", "5e-4" if engine == "fused" else "2e-4")
    peaks = []
    for copies in 1, 1, 4:  # the first has the engine's probe
        with Peak() as peak:
            method(model, toys.known_task()[list(range(24)) * copies], over="mlps", engine=engine)
        peaks.append(peak.bytes)
    assert peaks[2] < 1.25 * peaks[1]


def test_a_long_run_shows_the_time_left(model, task, capsys, monkeypatch):
    monkeypatch.setattr("circuits.runs.run._LOG_EVERY", 0)
    circuits.patch(model, task, batch_size=3)
    assert "Patching: 50%" in (shown := capsys.readouterr().err) and "00:00 left" in shown
    circuits.patch(model, task, progress=False)
    assert not capsys.readouterr().err


def test_a_circuit_is_drawn_without_graphviz_and_says_how_it_was_ranked(model, task, monkeypatch):
    for name in "graphviz", "pygraphviz", "pydot":
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setenv("PATH", "")
    scores = circuits.attribute(model, task, "edges")
    assert len(scores.circuit(20).plot().layout.annotations) == len(scores.circuit(20).nodes)
    assert "by absolute score" in repr(scores.circuit(20)) and "by needed first" in repr(
        scores.circuit(20, needed=True)
    )
