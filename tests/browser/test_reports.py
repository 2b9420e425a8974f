"""Reports and image files."""

import re

import kaleido
import pytest
from kaleido.errors import ChromeNotFoundError
from playwright.sync_api import expect

import circuits
from circuits.results import Result
from circuits.views import words
from tests.support.results import HOSTILE

pytestmark = [pytest.mark.browser, pytest.mark.filterwarnings("ignore:Training ended")]


def test_a_report_of_every_kind_draws_offline_and_keeps_text_as_text(results, visit, tmp_path):
    assert set(results) == set(Result.kinds) - {"Means"}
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
        expect(page.frame_locator("iframe").locator(".edge")).to_have_count(4)


def test_every_column_and_method_is_explained(results):
    for kind, result in results.items():
        assert not words.what_was_run(result.provenance())[0].startswith("The model is"), kind
        for section in (section for section in result.sections() if section.columns is not None):
            assert all(words.meanings([column], section.columns) for column in section.table.columns), kind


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
