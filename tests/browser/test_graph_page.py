"""The page of an attribution graph. What it shares with the explorer is tested there."""

from xml.etree import ElementTree

import pytest
from playwright.sync_api import expect

from tests.support.dense_graphs import random_graph
from tests.support.results import HOSTILE

pytestmark = pytest.mark.browser

BOXES = "all => all.map(node => [node.dataset.name, node.querySelector('rect').getBoundingClientRect().toJSON()])"


@pytest.fixture
def cell_of(tmp_path):
    def cell_of(graph):
        (tmp_path / "cell.html").write_text(f'<!DOCTYPE html><meta charset="utf-8">{graph._repr_html_()}', "utf-8")
        return tmp_path / "cell.html"

    return cell_of


def expect_tokens_across_and_layers_up(frame, graph):
    """No two nodes overlap. Returns the names of the features that are drawn."""
    boxes = {graph.index(name): box for name, box in frame.locator(".node").evaluate_all(BOXES)}
    layer, position = graph.layer.tolist(), graph.position.tolist()
    for a, first in boxes.items():
        for b, second in boxes.items():
            above, left = first["bottom"] <= second["top"], first["right"] <= second["left"]
            assert above or layer[a] <= layer[b]
            assert left or position[a] >= position[b] or max(layer[a], layer[b]) == max(layer)
            assert a == b or above or left or second["bottom"] <= first["top"] or second["right"] <= first["left"]
    return {graph.names[node] for node in boxes if ".f" in graph.names[node]}


def test_the_slider_prunes_and_a_click_opens_a_nodes_panel(visit, cell_of):
    graph = random_graph(tokens=("The", HOSTILE, " said"), width=8, word=HOSTILE)
    with visit(cell_of(graph)) as page:
        frame = page.frame_locator("iframe")
        for stop, size in (6, 60), (1, 10):
            frame.locator("#size").fill(str(stop))
            pruned = graph.prune(size=size)
            expect(frame.locator("#readout")).to_contain_text(f"replacement {pruned.replacement:.2f}")
            assert expect_tokens_across_and_layers_up(frame, graph) == set(pruned.top(size))
        expect(frame.locator("#prompt")).to_have_text(graph.prompt)

        name = next(name for name in pruned.top() if not name.startswith("m0"))
        frame.locator(f".node[data-name='{name}']").click()
        inputs, outputs = (graph.edges().query(f"{end} == {name!r}") for end in ("target", "source"))
        expect(frame.locator("#inputs tr").nth(1)).to_contain_text(inputs["source"].iloc[0])
        expect(frame.locator("#inputs tr").nth(1).locator("td").nth(1)).to_have_text(f"{inputs['weight'].iloc[0]:.3g}")
        expect(frame.locator("#outputs tr").nth(1)).to_contain_text(outputs["target"].iloc[0])
        expect(frame.locator("#promoted span")).to_have_text([HOSTILE, " her"])
        expect(frame.locator("img")).to_have_count(0)

        links = frame.locator("#details [data-node]").all_text_contents()
        hidden = next(each for each in links if each not in pruned.names)
        frame.get_by_role("button", name=hidden, exact=True).click()  # a pruned node joins the picture
        expect(frame.locator(".node.selected")).to_have_attribute("data-name", hidden)
        page.keyboard.press("Escape")

        frame.locator("#size").fill("4")
        frame.get_by_label("supernodes").check()
        group, members = next(iter(graph.prune(size=30).supernodes().items()))
        frame.get_by_role("button", name=group).click()
        expect(frame.locator("#members button")).to_have_text(list(members))
        with page.expect_download() as download:
            frame.get_by_text("Save as SVG").click()
        assert "said" in ElementTree.fromstring(download.value.path().read_text("utf-8")).itertext()


def test_a_long_prompt_shows_only_the_tokens_that_matter_and_starts_at_its_end(visit, cell_of):
    graph = random_graph(tokens=[f" word{at}" for at in range(150)], layers=2, width=1)
    with visit(cell_of(graph), 800) as page:
        frame = page.frame_locator("iframe")
        expect(frame.locator(".node", has_text="she 60%")).to_be_in_viewport()
        expect(frame.get_by_text("layer 1", exact=True)).to_be_in_viewport()
        assert len(expect_tokens_across_and_layers_up(frame, graph)) > 5
        assert frame.locator(".node[data-name^='input']").count() < 75
        expect(frame.locator("#prompt span")).to_have_count(150)
