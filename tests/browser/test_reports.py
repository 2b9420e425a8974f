"""Reports and image files."""

import re
import shutil
import subprocess

import kaleido
import pytest
from kaleido.errors import ChromeNotFoundError
from playwright.sync_api import expect

import circuits
from circuits.results import Result, images, words
from tests.support import toys
from tests.support.results import HOSTILE

pytestmark = pytest.mark.browser


def test_a_report_of_every_kind_draws_offline_and_keeps_text_as_text(results, visit, tmp_path):
    assert {type(result).__name__ for result in results.values()} == set(Result.kinds) - {"Means"}
    figures = sum(len(result.figures()) for result in results.values())
    with visit(circuits.report(tmp_path / "report.html", *results.values(), task=circuits.Task([HOSTILE]))) as page:
        expect(page.locator(".js-plotly-plot .cartesianlayer")).to_have_count(figures)
        expect(page.locator("img")).to_have_count(0)
        expect(page.locator("h1").first).to_contain_text(HOSTILE)
        expect(page.locator(".legendtext", has_text=HOSTILE).first).to_be_attached()
        expect(page.get_by_text("How this was made")).to_have_count(len(results))
        buttons = page.locator(".modebar-btn").evaluate_all("all => all.map(button => button.dataset.title)")
        assert buttons and not re.search("share|cloud|studio", " ".join(buttons), re.I)
        legend = page.locator(".js-plotly-plot", has=page.locator(".legendtext", has_text="needed first")).first
        before = legend.locator(".scatterlayer .trace").count()
        legend.locator(".legendtoggle").first.click()
        expect(legend.locator(".scatterlayer .trace")).to_have_count(before - 1)


def test_every_result_shows_itself_in_a_notebook(results, visit, tmp_path):
    shown = [
        *results.values(),
        circuits.Task([HOSTILE]),
        circuits.Labelled([HOSTILE], "a"),
        circuits.Corpus("a", [HOSTILE]),
    ]
    cells = "".join(f"<section>{each._repr_html_()}</section>" for each in shown)
    (tmp_path / "cells.html").write_text(f'<!DOCTYPE html><meta charset="utf-8">{cells}', encoding="utf-8")
    with visit(tmp_path / "cells.html") as page:
        expect(page.locator("section", has=page.locator("tbody td, iframe"))).to_have_count(len(shown))
        expect(page.frame_locator("iframe[title='Circuit explorer']").locator(".edge")).to_have_count(4)


def test_every_column_and_method_is_explained(results):
    for kind, result in results.items():
        assert not words.what_was_run(result.provenance())[0].startswith("The model is"), kind
        for section in (section for section in result.sections() if section.columns is not None):
            assert all(words.meanings([column], section.columns) for column in section.table.columns), kind


def test_a_report_opens_with_the_behaviour_that_it_is_about(toy, visit, tmp_path):
    task = toys.known_task()
    task.about = circuits.tasks.professions(1).about
    scores = circuits.patch(toy("known"), task, positions="last", metric="nie")
    with visit(circuits.report(tmp_path / "report.html", scores), 1200, 500) as page:
        expect(page.locator("h1")).to_contain_text("Gender stereotype")
        expect(page.locator(".finding")).to_contain_text(re.compile("a1.h2 .* So it contributes to gender stereotype"))
        expect(page.get_by_text("{subject} is the profession")).to_be_in_viewport()


@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs poppler's pdftotext")
def test_a_printed_report_has_the_whole_of_each_figure(results, visit, tmp_path):
    with visit(circuits.report(tmp_path / "report.html", results["Scores"], results["Description"]), 1280) as page:
        expect(page.locator(".heatmaplayer image")).to_have_count(1)
        page.pdf(path=tmp_path / "report.pdf", format="A4")
        expect(page.locator(".main-svg").first).to_have_attribute("width", "1200")  # the screen is as it was
    printed = subprocess.check_output(["pdftotext", "-layout", tmp_path / "report.pdf", "-"], text=True)
    assert re.search(r"\b0 +1 +2 +3\s+head\b", printed)
    assert "each pair's own tokens " in printed and "what it feeds" in printed and "transformers" in printed


OVERPRINTED = """figure => {
    const texts = [...figure.querySelectorAll(".main-svg text")].filter(text => text.textContent);
    const upright = texts.filter(text => !/rotate\\((?!0|-90)/.test(text.getAttribute("transform")));
    const boxes = [...upright, ...figure.querySelectorAll(".bars .point")].map(e => [e, e.getBoundingClientRect()]);
    const shared = (a, b, from, to) => Math.min(a[to], b[to]) - Math.max(a[from], b[from]);
    const meet = (a, b) => shared(a, b, "left", "right") > 2 && shared(a, b, "top", "bottom") > 5;
    const covered = boxes.filter(([, box], i) => boxes.slice(i + 1).some(([, other]) => meet(box, other)));
    const areas = [...figure.querySelectorAll(".nsewdrag")].map(area => area.getBoundingClientRect());
    const ticks = boxes.filter(([text]) => /^y\\d*tick$/.test(text.parentNode.getAttribute("class")));
    const intruding = ticks.filter(([, box]) => areas.some(area => meet(box, area)));
    return [...covered, ...intruding].map(([element]) => element.textContent);
}"""


@pytest.mark.parametrize("width", [768, 420])
def test_panels_do_not_overprint_in_a_narrow_window(toy, visit, tmp_path, width):
    model, task = toy("known"), toys.known_task()[::3]
    found = circuits.describe(model, task, "a1.h2"), circuits.sinks(model, task.clean), circuits.logit_lens(model, task)
    with visit(circuits.report(tmp_path / "report.html", *found), width) as page:
        expect(page.locator(".heatmaplayer image").last).to_be_attached()
        for figure in page.locator(".figure", has=page.locator(".subplot.x3y3")).all():
            assert figure.evaluate(OVERPRINTED) == []
            assert figure.evaluate("figure => figure.scrollHeight <= figure.clientHeight")


BEHIND = """() => {
    const boxes = [...document.querySelectorAll(".annotation .bg")].map(box => box.getBoundingClientRect());
    const inside = ({x, y}, box) => x > box.left && x < box.right && y > box.top && y < box.bottom;
    return [...document.querySelectorAll(".scatterlayer .js-line")].map(line => {
        const length = line.getTotalLength(), steps = [...Array(401).keys()];
        const points = steps.map(i => line.getPointAtLength(length * i / 400).matrixTransform(line.getScreenCTM()));
        return boxes.filter(box => points.some(point => inside(point, box))).length;
    });
}"""


def test_in_one_column_an_edge_touches_only_its_own_two_nodes(model, task, visit, tmp_path):
    figure = images.for_paper(circuits.attribute(model, task, "edges").circuit(30).plot(), "column")
    figure.write_html(tmp_path / "figure.html")
    with visit(tmp_path / "figure.html") as page:
        expect(page.locator(".scatterlayer .js-line")).to_have_count(30)
        assert page.evaluate(BEHIND) == [2] * 30


def test_figures_export(results, tmp_path):
    picture = circuits.save_figure(results["Circuit"], tmp_path / "circuit.png", width=500).read_bytes()
    assert picture.startswith(b"\x89PNG") and int.from_bytes(picture[16:20]) == 1000
    drawing = circuits.save_figure(results["Scores"].plot(), tmp_path / "scores.svg").read_text()
    assert drawing.startswith("<svg") and ">layer<" in drawing and "<img" not in drawing


def test_a_figure_for_a_paper_has_the_columns_width_and_text_of_at_least_7_points(results, tmp_path):
    drawing = circuits.save_figure(results["Scores"], tmp_path / "scores.svg", width="column").read_text()
    sizes = set(map(float, re.findall(r"font-size: ([\d.]+)px[^>]*>[^<]", drawing)))
    assert f'width="{3.25 * 96:.0f}"' in drawing[:300] and 7 <= 0.75 * min(sizes) <= 0.75 * max(sizes) < 9
    with pytest.raises(ValueError, match="width='page'"):
        circuits.save_figure(results["Behaviour"], tmp_path / "panels.svg", width="column")


def test_without_chrome_the_error_gives_the_command(results, tmp_path, monkeypatch):
    def missing(*arguments, **options):
        raise ChromeNotFoundError

    monkeypatch.setattr(kaleido, "calc_fig_sync", missing)
    with pytest.raises(ValueError, match=r"plotly_get_chrome -y$"):
        circuits.save_figure(results["Scores"], tmp_path / "scores.png")
