"""The report and the explorer in headless Chromium: no errors, no requests, and controls that work."""

import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

import circuits
from circuits.results import Result
from tests.support import toys
from tests.support.results import every_kind

pytestmark = [pytest.mark.browser, pytest.mark.filterwarnings("ignore:Training ended")]
HOSTILE = "</script><img src=x onerror=alert(1)>"
_QUIET = "--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-first-run"


@pytest.fixture(scope="module")
def results(toy, tmp_path_factory):
    return every_kind(toy("known"), toys.save_encoder(tmp_path_factory.mktemp("bert"), "bert"), HOSTILE)


@pytest.fixture(scope="module")
def visit():
    found = next(filter(None, map(shutil.which, ("chromium", "google-chrome", "chromium-browser"))), None)
    assert found, "these tests need chromium or google-chrome on the PATH"
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=found, args=_QUIET)

        @contextmanager
        def visit(path, width=1200, height=900):
            page, trouble = browser.new_page(viewport={"width": width, "height": height}, offline=True), []
            page.on("console", lambda message: message.type in ("error", "warning") and trouble.append(message.text))
            page.on("pageerror", lambda error: trouble.append(error))
            page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
            page.on("request", lambda request: request.url == path.as_uri() or trouble.append(request.url))
            page.goto(path.as_uri())
            yield page
            page.close()
            assert not trouble

        yield visit


def test_a_report_of_every_kind_draws_offline_and_keeps_text_as_text(results, visit, tmp_path):
    assert set(results) == set(Result.kinds) - {"Means"}
    figures = sum(len(result.figures()) for result in results.values())
    with visit(circuits.report(tmp_path / "report.html", *results.values(), task=circuits.Task([HOSTILE]))) as page:
        expect(page.locator(".js-plotly-plot .cartesianlayer")).to_have_count(figures)
        expect(page.locator("img")).to_have_count(0)
        expect(page.locator("h1").first).to_contain_text(HOSTILE)
        expect(page.locator(".legendtext", has_text=HOSTILE).first).to_be_attached()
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


def expect_a_spread_out_graph(page):
    """The rows reach from the bottom of the graph's box to its top, and every node is inside it."""
    frame = page.locator("iframe").element_handle().content_frame()
    spread_out = """() => {
        const box = document.getElementById("graph")?.getBoundingClientRect();
        const nodes = [...document.querySelectorAll(".node")].map(node => node.getBoundingClientRect());
        const heights = nodes.map(node => node.top);
        const inside = nodes.every(node => node.left > box.left + 60 && node.right < box.right && node.top >= box.top);
        return inside && Math.max(...heights) - Math.min(...heights) > 400;
    }"""
    frame.wait_for_function(spread_out, polling=50)


def test_the_explorers_first_paint_untouched(results, visit, tmp_path):
    path = circuits.report(tmp_path / "report.html", results["Explorer"])
    for _ in range(8):  # whether the frame has a size when its script runs differs from load to load
        with visit(path, 1280, 720) as page:
            expect_a_spread_out_graph(page)


@pytest.mark.parametrize("width", [1280, 450])
def test_the_explorer_in_a_cell_that_is_shown_later(results, visit, tmp_path, width):
    cell = f"<section hidden>{results['Explorer']._repr_html_()}</section>"
    (tmp_path / "cell.html").write_text(f'<!DOCTYPE html><meta charset="utf-8">{cell}', encoding="utf-8")
    with visit(tmp_path / "cell.html", width, 720) as page:
        page.locator("section").evaluate("section => section.hidden = false")
        expect_a_spread_out_graph(page)


def test_the_explorers_controls(results, visit, tmp_path):
    explorer = results["Explorer"]
    with visit(circuits.report(tmp_path / "report.html", explorer)) as page:
        frame = page.frame_locator("iframe")
        for stop, row in reversed(list(explorer.to_frame().iterrows())):
            frame.locator("#size").fill(str(stop))
            expect(frame.locator("#readout")).to_contain_text(
                f"{row['size']:.0f} edges: faithfulness {row['faithfulness']:.3g}"
            )
            drawn = frame.locator(".edge").evaluate_all("edges => edges.map(edge => edge.dataset.name)")
            assert set(drawn) == set(explorer.circuit(int(row["size"])))

        frame.locator("[data-name='a1.h2->logits'] .target").hover(force=True)
        score, low, high = explorer.scores[explorer.names.index("a1.h2->logits")].tolist()
        expect(frame.locator("#tip")).to_have_text(f"a1.h2->logits logit_diff {score:.3g} ({low:.3g} to {high:.3g})")

        frame.locator(".node[data-name='a1.h2']").click()
        expect(frame.locator("#inputs td").first).to_have_text("m0->a1.h2<v>")
        expect(frame.locator("#outputs td").first).to_have_text("a1.h2->logits")
        shares = frame.locator("#attention rect").evaluate_all(
            "cells => cells.map(c => +c.getAttribute('fill-opacity'))"
        )
        assert shares[5:10] == [0.5, 0.5, 0, 0, 0] and shares[-5:] == [0.2] * 5  # this head averages its context
        frame.locator("#attention rect").first.hover()
        expect(frame.locator("#tip")).to_contain_text(HOSTILE)

        frame.get_by_label("value").uncheck()
        expect(frame.locator(".edge:not(.hidden)")).to_have_count(2)
        frame.locator(".node[data-name='a1.h2']").click()
        expect(frame.locator("#inputs")).to_have_count(0)


def test_heads_and_single_pairs_are_explored_too(toy, visit, tmp_path):
    model, task = toy("known"), toys.known_task()[0]
    explorer = circuits.explore(model, task, circuits.patch(model, task, "nodes"))
    with visit(circuits.report(tmp_path / "report.html", explorer)) as page:
        frame = page.frame_locator("iframe")
        expect(frame.locator("#readout")).to_contain_text("3 sites: faithfulness 1")
        frame.locator(".node[data-name='a0.h1']").press("Enter")
        expect(frame.locator("#attention")).to_be_visible()


def test_figures_export(results, tmp_path):
    picture = circuits.save_figure(results["Circuit"], tmp_path / "circuit.png", width=500).read_bytes()
    assert picture.startswith(b"\x89PNG") and int.from_bytes(picture[16:20]) == 1000
    drawing = circuits.save_figure(results["Scores"].plot(), tmp_path / "scores.svg").read_text()
    assert drawing.startswith("<svg") and ">layer<" in drawing and "<img" not in drawing
