import json
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch

import circuits
from circuits.results import plots
from circuits.results.base import shareable
from circuits.results.statistics import PairMeans, bootstrap, student
from tests.support import toys
from tests.support.oracle import close


@pytest.fixture
def scores(model, task):
    return circuits.patch(model, task)


def test_every_spelling_of_a_head(scores):
    assert scores["a2.h3"] == scores["2.3"] == scores["L2H3"] == scores[2, 3] == scores.values[-1]
    with pytest.raises(KeyError, match=r"a0\.h0, a0\.h1.*a2\.h3"):
        scores["m0"]


def test_rankings(scores):
    frame = scores.to_frame().set_index("name")
    assert scores.top(4) == list(frame.score.abs().nlargest(4).index)
    assert scores.top(4, signed=True) == list(frame.score.nlargest(4).index)
    assert scores.top(4, needed=True) == list(frame.score.nsmallest(4).index)
    assert "Ranked by absolute score" in repr(scores)


def test_intervals_agree_with_scipy():
    values = torch.from_numpy(np.random.default_rng(0).exponential(size=(200, 3)))
    theirs = scipy.stats.bootstrap((values.numpy(),), np.mean, method="percentile", random_state=0)
    close(bootstrap(values, 0), np.stack(theirs.confidence_interval), 0.01)
    theirs = scipy.stats.ttest_1samp(values.numpy(), 0).confidence_interval()
    close(student(torch.full((3,), 200.0).double(), values.sum(0), values.square().sum(0)), np.stack(theirs), 1e-9)


def test_one_pair_has_no_interval(model, task):
    assert circuits.patch(model, task[0]).intervals.isnan().all()


def test_many_names_keep_sums_alone():
    means = PairMeans(40_000, 1000)
    means.add(range(40_000), [0, 1], PairMeans.of(torch.tensor([[1.0, 3.0]]).expand(40_000, 2)))
    assert means.per_pair is None and means.sums[:, 0].tolist() == [2, 4, 10]


def test_nie_comes_with_its_mean_log_ratio(model, task, scores):
    close(circuits.patch(model, task, metric="nie").to_frame()["log_ratio"].tolist(), -scores.values)


@pytest.mark.parametrize("metric", ["logit_diff", "nie"])
def test_what_is_needed_is_blue_whatever_its_sign(toy, metric):
    scores = circuits.patch(toy("known"), toys.known_task()[:4], metric=metric)
    bars, heat = (figure.data[0] for figure in scores.figures())
    assert bars.y[0] in toys.KNOWN_NODES and bars.marker.color[0] == plots.BLUE
    assert heat.reversescale == (scores["a1.h2"] < 0)


def test_the_heat_map_is_layer_by_head(model, task, scores):
    close(np.array(scores.plot().data[0].z), scores.values.view(3, 4))
    assert circuits.patch(model, task, "nodes").plot().data[0].x == ("0", "1", "2", "3", "MLP")
    slot, last = circuits.patch(model, task, "residual", positions=["who", "last"]).plot().data[0].x
    assert (slot, last) == ("who", "last ' because', …")
    assert circuits.patch(model, task, "mlps").plot().data[0].type == "bar"


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("over", [["heads", "qkv"], ["qkv", "neurons", "mlps", "residual"]])
def test_every_score_has_a_cell_of_its_own_in_the_heat_map(toy, family, task, over):
    scores = circuits.attribute(toy(family), task, over)
    heat = scores.plot().data[0]
    drawn = {cell[0].split(" ")[0]: cell[1] for row in heat.customdata for cell in row if cell[0] is not None}
    assert drawn == {plots.label(name): scores[name] for name in scores}
    assert heat.z[1][heat.x.index("v1")] == scores["a1.h1<v>"]


@pytest.mark.parametrize("method", [circuits.patch, circuits.attribute])
@pytest.mark.parametrize("direction", ["noise", "denoise"])
def test_each_has_the_last_token_also_where_lengths_are_equal(model, task, tmp_path, method, direction):
    each = method(model, task[1], "mlps", positions="each", direction=direction)
    again = circuits.read(each.save(tmp_path / "each.json"))
    close(again["m1@last"], method(model, task[1], "mlps", positions="last", direction=direction)["m1"])
    assert again["m1@last"] == each[f"m1@{6 if direction == 'noise' else 5}"]


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_every_result_saves_reads_and_shows_itself(model, task, tmp_path, suffix):
    each = circuits.patch(model, task, "mlps", positions="each", seed=3)
    results = (
        each,
        replace(each, per_pair=None),
        circuits.total_effect(model, task),
        circuits.greedy(model, task, size=2),
    )
    for index, result in enumerate(results):
        again = circuits.read(result.save(tmp_path / f"{index}{suffix}"))
        assert type(again) is type(result) and again.to_json() == result.to_json()
        assert again.provenance() == result.provenance() | {"settings": shareable(result.settings)}
        assert again.to_frame().equals(result.to_frame())
        assert again.plot().data and "<table" in again._repr_html_()


def test_saving_never_replaces_a_file_unasked_or_half_way(scores, tmp_path, monkeypatch):
    path = scores.save(tmp_path / "scores.json")
    before = path.read_bytes()
    with pytest.raises(FileExistsError, match="overwrite=True"):
        scores.save(path)

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match="No space left"):
        replace(scores, model="other").save(path, overwrite=True)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.parametrize("suffix", [".json", ".safetensors"])
def test_a_truncated_file_is_named(scores, tmp_path, suffix):
    path = scores.save(tmp_path / f"scores{suffix}")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=f"scores{suffix} is not a lens-circuits result, or is cut short"):
        circuits.read(path)


def test_a_newer_format_asks_for_an_upgrade(scores, tmp_path):
    path = scores.save(tmp_path / "scores.json")
    path.write_text(json.dumps({**json.loads(path.read_text()), "format": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        circuits.read(path)


def test_users_text_stays_text_in_a_report(scores, tmp_path):
    text = "</script><img src=x>"
    named = replace(scores, task=text, metric=text)
    page = circuits.report(tmp_path / "report.html", named, task=circuits.Task([text])).read_text()
    assert "<img src=x>" not in page + named._repr_html_() + named.plot().layout.title.text
    assert "&lt;img src=x&gt;" in page and "<script src" not in page
