"""What a page says of a result. `tests/browser` looks at pages in a browser."""

import html

import pandas as pd

import circuits
from circuits.views import latex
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
    assert f"patching it changes logit_diff by {everywhere['a0.h1']:.3g}" in first and "So it helps" in second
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
    assert scores.to_table(tmp_path / "heads.tex").read_text() == scores.to_latex()
    assert f"\n{scores.top(1)[0]} & " in scores.to_latex(1) and scores.to_latex(1).count("&") == 2
