"""The explorer: from its first paint, by mouse and by keyboard, in a report and in JupyterLab."""

import os
import re
import subprocess
import sys
from xml.etree import ElementTree

import nbformat
import pytest
from playwright.sync_api import expect

import circuits
from tests.support import feature_oracle, toys
from tests.support.results import HOSTILE

pytestmark = pytest.mark.browser


@pytest.fixture
def explorer(results):
    return results["Explorer"]


@pytest.fixture
def page_of(tmp_path):
    return lambda result: circuits.report(tmp_path / "report.html", result)


def node(frame, name):
    return frame.locator(f".node[data-name='{name}']")


def expect_a_spread_out_graph(page):
    """The rows reach from the bottom of the graph's box to its top, and nothing needs scrolling."""
    frame = page.locator("iframe[title='Circuit explorer']").element_handle().content_frame()
    spread_out = """() => {
        const box = document.getElementById("canvas")?.getBoundingClientRect();
        const nodes = [...document.querySelectorAll(".node")].map(node => node.getBoundingClientRect());
        const heights = nodes.map(node => node.top);
        const inside = nodes.every(n => n.left > box.left + 40 && n.right < box.right && n.bottom <= box.bottom);
        const fits = document.documentElement.scrollWidth <= innerWidth;
        return inside && fits && Math.max(...heights) - Math.min(...heights) > Math.max(250, 0.8 * box.height);
    }"""
    frame.wait_for_function(spread_out, polling=50)


def test_the_first_paint_fits_a_small_window(explorer, visit, page_of):
    path = page_of(explorer)
    for _ in range(3):  # whether the frame has a size when its script runs differs from load to load
        with visit(path, 1280, 720) as page:
            expect_a_spread_out_graph(page)
            assert page.locator("iframe").bounding_box()["height"] <= 720 - 60
            assert page.frame_locator("iframe").locator("html").evaluate("page => page.scrollHeight <= innerHeight")


@pytest.mark.parametrize("width", [1280, 400])
def test_a_cell_that_is_shown_later(explorer, visit, tmp_path, width):
    cell = f"<section hidden>{explorer._repr_html_()}</section>"
    (tmp_path / "cell.html").write_text(f'<!DOCTYPE html><meta charset="utf-8">{cell}', encoding="utf-8")
    with visit(tmp_path / "cell.html", width, 720) as page:
        page.locator("section").evaluate("section => section.hidden = false")
        expect_a_spread_out_graph(page)
        assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_the_mouse(explorer, visit, page_of):
    with visit(page_of(explorer)) as page:
        frame = page.frame_locator("iframe")
        for stop, row in reversed(list(explorer.to_frame().iterrows())):
            frame.locator("#size").fill(str(stop))
            readout = f"{row['size']:.0f} edges: faithfulness {row['faithfulness']:.3g}"
            expect(frame.locator("#readout")).to_contain_text(readout)
            drawn = frame.locator(".edge").evaluate_all("edges => edges.map(edge => edge.dataset.name)")
            assert set(drawn) == set(explorer.circuit(int(row["size"])))

        frame.locator("[data-name='a1.h2->logits'] .target").hover(force=True)
        score, low, high = explorer.scores[explorer.names.index("a1.h2->logits")].tolist()
        tip = f"a1.h2->logits estimated change in logit_diff {score:.3g} ({low:.3g} to {high:.3g})"
        expect(frame.locator("#tip")).to_have_text(tip)
        frame.locator("#readout").hover()
        expect(frame.locator("#tip")).to_be_hidden()
        node(frame, "m0").hover()
        page.mouse.move(5, 5)  # out of the frame in one jump
        expect(frame.locator("#tip")).to_be_hidden()
        expect(frame.locator(".hovered")).to_have_count(0)

        node(frame, "a1.h2").click()
        expect(frame.locator("#findings")).to_contain_text("Patching a1.h2 changes logit_diff by -")
        expect(frame.locator("#inputs td").first).to_have_text("m0->a1.h2<v>")
        expect(frame.locator("#outputs td").first).to_have_text("a1.h2->logits")
        opacities = "cells => cells.map(cell => +cell.getAttribute('fill-opacity'))"
        shares = frame.locator("#attention rect").evaluate_all(opacities)
        assert shares[5:10] == [0.5, 0.5, 0, 0, 0] and shares[-5:] == [0.2] * 5  # this head averages its context
        frame.locator("#attention rect").first.hover()
        expect(frame.locator("#tip")).to_contain_text(HOSTILE)

        dashes = frame.locator("#kinds path").evaluate_all("all => all.map(p => p.getAttribute('stroke-dasharray'))")
        assert len(set(dashes)) == len(dashes) > 1
        frame.get_by_label("value").uncheck()
        expect(frame.locator(".edge")).to_have_count(2)
        expect(frame.locator("#shown")).to_contain_text("2 of 4 edges shown")
        expect(frame.locator("#inputs")).to_have_count(0)
        node(frame, "a1.h2").click()
        expect(frame.locator(".selected, .far")).to_have_count(0)
        expect(frame.locator("#edges tr")).to_have_count(2)


def test_the_keyboard_keeps_its_focus_and_values_are_announced(explorer, visit, page_of):
    with visit(page_of(explorer)) as page:
        frame, press = page.frame_locator("iframe"), page.keyboard.press
        expect_a_spread_out_graph(page)
        press("Tab")
        expect(frame.locator("#size")).to_be_focused()  # the focus enters a sandboxed frame a moment later
        press("ArrowRight")
        expect(frame.locator("#size")).to_have_attribute("aria-valuetext", re.compile("^30 edges: faithfulness"))
        press("ArrowLeft")
        for _ in range(3 + frame.locator("#kinds input").count()):
            press("Tab")
        expect(node(frame, "logits")).to_be_focused()
        press("ArrowDown")
        press("Enter")
        expect(frame.get_by_role("status")).to_contain_text("a1.h2 selected. Patching a1.h2")
        page.set_viewport_size({"width": 1000, "height": 700})  # the graph is drawn again
        expect(node(frame, "a1.h2")).to_be_focused()
        expect(node(frame, "a1.h2")).to_have_attribute("aria-pressed", "true")
        frame.locator("#inputs button").first.press("Enter")
        expect(node(frame, "m0")).to_be_focused()
        press("Escape")
        expect(frame.locator(".selected")).to_have_count(0)
        expect(node(frame, "m0")).to_be_focused()


def saved_from(page):
    with page.expect_download() as download:
        page.frame_locator("iframe[title='Circuit explorer']").get_by_text("Save this circuit").click()
    return circuits.read(download.value.path())


def test_after_going_back_it_shows_says_and_saves_one_circuit(explorer, visit, page_of, tmp_path):
    (tmp_path / "other.html").write_text("<!DOCTYPE html><p>Another page")
    with visit(page_of(explorer)) as page:
        frame = page.frame_locator("iframe")
        frame.locator("#size").press("ArrowRight")
        frame.get_by_label("value").uncheck()
        page.wait_for_timeout(2000)  # the browser takes a second to record the controls in its history
        page.goto((tmp_path / "other.html").as_uri())
        page.go_back()
        expect_a_spread_out_graph(page)
        saved = saved_from(page)
        assert len(saved) == explorer.sizes[int(frame.locator("#size").input_value())]
        expect(frame.locator("#readout")).to_contain_text(re.compile(f"^{len(saved)} edges"))
        drawn = frame.locator(".edge").evaluate_all("edges => edges.map(edge => edge.dataset.name)")
        values = frame.get_by_label("value").is_checked()
        assert set(drawn) == {name for name in saved if values or not name.endswith("<v>")}


def test_it_saves_its_picture_with_what_the_scores_are(explorer, visit, page_of):
    with visit(page_of(explorer)) as page, page.expect_download() as download:
        page.frame_locator("iframe").get_by_text("Save as SVG").click()
        picture = ElementTree.fromstring(download.value.path().read_text("utf-8"))
    words = " ".join(picture.itertext())
    assert all(node in words for node in explorer.circuit().nodes) and "4 edges: faithfulness" in words
    assert "estimates from gradients, by attribute on 8 pairs" in words and "nurse" not in words
    lines = picture.findall(".//{*}path[@opacity]")
    assert len(lines) == 4 and all(line.get("fill") == "none" for line in lines)


def test_a_nodes_panel_opens_in_sight_on_a_phone(explorer, visit, page_of):
    with visit(page_of(explorer), 420, 650) as page:
        frame = page.frame_locator("iframe")
        node(frame, "a1.h2").click()
        expect(frame.locator("#findings p").first).to_be_in_viewport(ratio=1)
        chosen, panel = node(frame, "a1.h2").bounding_box(), frame.locator("#details").bounding_box()
        assert 0 < chosen["y"] < chosen["y"] + chosen["height"] < panel["y"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", ["nodes", "spans", "features"])
def test_other_circuits_are_drawn_described_and_saved(toy, visit, page_of, kind):
    model, task = toy("known"), toys.known_task()[:3]
    features = feature_oracle.random_dictionary("r1", model.cfg.d_model, k=3).labelled({0: HOSTILE})
    found, size, name = {
        "nodes": lambda: (circuits.patch(model, task[0], "nodes"), 3, "a0.h1"),
        "spans": lambda: (circuits.attribute(model, task, "edges", positions="spans"), 14, "a1.h2@last"),
        "features": lambda: (circuits.feature_edges(model, task, [*features[:6], features.error]), 7, "r1.f0"),
    }[kind]()
    explorer = circuits.explore(model, task, found, sizes=[size])
    with visit(page_of(explorer)) as page:
        frame = page.frame_locator("iframe")
        node(frame, name).click()
        expect(frame.locator("#findings")).to_contain_text(f"Patching {name.partition('@')[0]} changes")
        assert (frame.locator(".edge").count() > 0) == (kind != "nodes")
        saved = saved_from(page)
    assert "said" not in saved.to_json() and "prompts" not in saved.settings
    assert saved == found.circuit(size) and type(saved) is type(found.circuit(size))


def test_it_works_in_jupyterlab(explorer, browser, tmp_path):
    output = nbformat.v4.new_output("display_data", {"text/html": explorer._repr_html_()})
    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(outputs=[output])], metadata=kernel)
    nbformat.write(notebook, tmp_path / "a.ipynb")
    folders = ("JUPYTER_DATA_DIR", "JUPYTER_CONFIG_DIR", "JUPYTER_RUNTIME_DIR")
    own = {"env": os.environ | dict.fromkeys(folders, str(tmp_path / "jupyter")), "cwd": tmp_path}
    subprocess.run([sys.executable, "-m", "jupyter", "trust", "a.ipynb"], check=True, **own)  # it is then trusted
    quiet = ["--LabApp.news_url=None", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    command = [sys.executable, "-m", "jupyterlab", "--no-browser", "--allow-root", "--ip=127.0.0.1", *quiet]
    command += ["--LabApp.extension_manager=readonly"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **own) as server:
        try:
            address = next(found[0] for line in server.stderr if (found := re.search(r"http://\S+token=\w+", line)))
            page = browser.new_page(viewport={"width": 1280, "height": 720})
            page.goto(address.replace("/lab?", "/lab/tree/a.ipynb?"))
            frame = page.frame_locator("iframe[title='Circuit explorer']")
            node(frame, "a1.h2").click(timeout=90_000)
            expect(frame.locator("#findings")).to_contain_text("Patching a1.h2")
            expect_a_spread_out_graph(page)
            page.keyboard.press("ArrowDown")  # the notebook must not take this key
            expect(node(frame, "m0")).to_be_focused()
            assert saved_from(page) == explorer.circuit()
            page.close()
        finally:
            server.kill()  # its orderly shutdown can hang, and the kernel ends with its parent
