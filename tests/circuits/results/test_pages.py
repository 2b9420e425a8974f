"""What a page says of a result. `tests/browser` looks at pages in a browser."""

import html
import re
from dataclasses import replace

import pandas as pd
import pytest
import torch

import circuits
from circuits.results import latex, plots
from interventions import hooks
from tests.support import toys


def test_each_result_says_how_it_was_made_and_shows_its_prompts(toy, tmp_path):
    model, task = toy("known"), toys.known_task()
    everywhere = circuits.patch(model, task)
    last = circuits.patch(model, task, positions="last", metric="nie", direction="denoise")
    page = circuits.report(tmp_path / "page.html", everywhere, circuits.read(last.save(tmp_path / "last.json")))
    first, second = html.unescape(page.read_text().partition("<body>")[2]).split("<h2>")
    assert "at all positions" in first and "<td>all</td>" in first and "<td>last</td>" not in first
    assert "value on the clean prompt, at the last token" in second and "<td>last</td>" in second
    assert "natural indirect effect" in second and task.clean[0] in first and task.corrupt[2] in first
    assert f"patching it changes logit_diff by {everywhere['a0.h1']:.3g}" in first and "So it contributes" in second
    assert everywhere.plot().data[0].colorbar.title.text == "change in logit_diff"


def test_positions_are_labelled_with_tokens_or_slots(model):
    fields = [{"who": "nurse"}, {"who": "pilot"}]
    task = circuits.Task.from_template("The {who} said that", fields, [{"who": "man"}] * 2, " she", " he")
    scores = circuits.attribute(model, task, "mlps", positions="each")
    assert scores.plot().data[0].x[1:] == ("1 'The'", "2 {who}", "3 ' said'", "4 ' that'")
    assert "m0@2 {who}" in scores.figures()[0].data[0].y
    plain = circuits.Task(["The nurse said", "The pilot said", "The pilot said that"], None, " she", " he")
    labels = circuits.attribute(model, plain, "mlps", positions="each", source="zero").settings["position_labels"]
    assert [labels[key] for key in ("2", "3", "last")] == ["' pilot', …", "' said'", "' said', …"]


def test_a_latex_table_joins_intervals_and_keeps_text_as_text(model, task, tmp_path):
    columns = {"name": ["[a]_1->b<q> 5% \\x", "*"], "score": [-1234.5, 2e-7]}
    columns |= {"low": [-2000, None], "high": [0.5, None]}
    assert latex.table(pd.DataFrame(columns).assign(count=[3, 4])).splitlines()[2:6] == [
        r"name & score (95\% interval) & count \\",
        r"\midrule",
        r"{[}a]\_1-\textgreater{}b\textless{}q\textgreater{} 5\% \textbackslash{}x"
        r" & $-1234$ ($-2000$, $0.500$) & $3$ \\",
        r"{*} & $2.00 \times 10^{-7}$ & $4$ \\",
    ]
    scores = circuits.patch(model, task)
    assert f"\n{scores.top(1)[0]} & " in scores.to_latex(1) and scores.to_latex(1).count("&") == 2


@pytest.mark.parametrize(("over", "environment"), [("heads", "tabular"), ("edges", "longtable")])
def test_a_tex_file_has_every_row(model, task, tmp_path, over, environment):
    scores = circuits.attribute(model, task, over)
    lines = scores.to_table(tmp_path / "all.tex").read_text().splitlines()
    assert sum("&" in line for line in lines) == 1 + len(scores) > 11 and lines[-1] == rf"\end{{{environment}}}"


@pytest.mark.parametrize(("dtype", "size"), [("float32", 2e-5), ("bfloat16", 0.01)])
def test_a_description_gives_rounding_no_sign(toy, dtype, size):
    """The effect is the same in every pair, so its interval leaves out 0."""
    page = circuits.describe(toy("known"), toys.known_task()[:3], "a1.h2")
    page = replace(page, settings={**page.settings, "dtype": dtype})
    assert "So it contributes to" in repr(page)
    tiny = replace(page, values=torch.full_like(page.values, size))
    assert f"within the rounding of {dtype}" in repr(tiny)
    assert not re.search("So it|it promotes the|it suppresses the", " ".join(tiny.notes()))
    assert set(tiny.plot().data[0].marker.color) == {plots.GREY}


@pytest.mark.parametrize(("dtype", "size"), [("float32", 2e-5), ("bfloat16", 0.01)])
def test_scores_give_rounding_no_sign(toy, dtype, size):
    scores = circuits.patch(toy("known"), toys.known_task()[:3])
    same_in_all = {"total": size * scores.count, "per_pair": torch.full_like(scores.per_pair, size)}
    tiny = replace(scores, settings={**scores.settings, "dtype": dtype}, **same_in_all)
    assert "So it" in scores.finding() and "So it" not in tiny.finding() and f"rounding of {dtype}" in tiny.finding()
    bars, grid = tiny.figures()
    assert set(bars.data[0].marker.color) == {plots.GREY} and not grid.data[0].z.any()


def test_an_explorer_says_how_its_scores_were_made_and_holds_no_hidden_prompt(toy, folder, tmp_path):
    model, task = toy("known"), toys.known_task()
    with model.hooks(fwd_hooks=hooks.ablate(model, "a0.h0", "zero")):
        scores = circuits.attribute(model, task[:5], "mlps", metric="log_prob")
        explorer = circuits.explore(model, task[5:8], scores, describe=2)
    circuit = explorer.circuit()
    assert (circuit.method, circuit.pairs, circuit.score_name) == ("attribute", 5, "estimated change in log_prob")
    opened = circuits.read(file := explorer.save(tmp_path / "explorer.json"))
    page = circuits.report(tmp_path / "page.html", opened).read_text().partition("<body>")[2]
    assert "estimates from gradients, by attribute on 5 pairs" in page and "It ran under these hooks" in page
    assert f"<td>{scores.settings['weights_hash']}</td>" in page and "<td>found with: metric</td>" in page
    for private in task.clean[5].split()[1], str(folder("known").parent):  # only heads show the example
        assert private not in page and private not in file.read_text()


@pytest.fixture
def lens(toy):
    """Each of nine pairs has a top token of its own, and in the last stream, five have their answer on top."""
    found = circuits.logit_lens(toy("known"), toys.known_task()[:9])
    rank = torch.full_like(found.rank, 7)
    rank[:5, -1] = 1
    tokens = tuple(f" name{index}" for index in range(9))
    return replace(found, top=torch.arange(9)[:, None].repeat(1, 3), tokens=tokens, rank=rank)


def test_the_lens_picks_no_token_from_a_tie(lens):
    assert lens.to_frame()["top"].isna().all() and "name0" not in repr(lens)
    assert lens.summary()["answer_on_top"].tolist() == [0, 0, 5 / 9] and "on top for 56%" in lens.finding()
    assert "tie" in replace(lens, rank=None).finding()


def test_a_saved_lens_holds_the_tokens_that_its_page_shows(lens, tmp_path):
    page, file = circuits.report(tmp_path / "lens.html", lens), lens.save(tmp_path / "lens.json")
    shown, saved = (set(re.findall(r" name\d", path.read_text())) for path in (page, file))
    assert shown == saved == set(lens.tokens[:6])
    assert circuits.read(file).to_frame().equals(lens.to_frame())


def test_a_report_embeds_only_the_prompts_in_its_tables(toy, tmp_path):
    task = toys.known_task()
    page = circuits.report(tmp_path / "page.html", circuits.behaviour(toy("known"), task)).read_text()
    text = re.sub("<script.*?</script>", "", page, flags=re.DOTALL)
    embedded, shown = ({prompt for prompt in task.clean if prompt in part} for part in (page, text))
    assert embedded == shown and 0 < len(shown) < len(set(task.clean))
