"""The page in a real browser, from a file: it draws, answers the mouse, and neither fails nor fetches."""

import itertools
from dataclasses import replace

import pytest

from parcomp.pictures import Stages, write
from parcomp.pictures.words import amount
from tests.pictures.browser import CHROMIUM, Browser
from tests.pictures.priced import AWKWARD

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs chromium")

BOXES = "[...document.querySelectorAll('.box .shape')].map((x) => x.getBoundingClientRect().toJSON())"


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("profile")) as started:
        yield started


@pytest.fixture
def show(browser, tmp_path):
    path = tmp_path / "page.html"

    def opened(stages, estimate, source, title="a title"):
        write(path, stages, estimate, source, title)
        browser.open(path)
        return browser

    yield opened
    assert browser.errors == []
    assert browser.requests == [path.as_uri()]


def test_every_pass_draws_boxes_that_do_not_overlap(show, llama):
    page = show(*llama)
    assert page.texts("#passes button") == list(llama[0].passes)
    for name, snapshots in llama[0].passes.items():
        page.click("#passes button", name)
        boxes = page.evaluate(BOXES)
        assert len(boxes) == sum(box.kind != "view" for box in snapshots[1].boxes)
        for a, b in itertools.combinations(boxes, 2):
            beside = a["right"] < b["left"] or b["right"] < a["left"]
            assert beside or a["bottom"] < b["top"] or b["bottom"] < a["top"]
    page.click("#views")
    assert len(page.evaluate(BOXES)) == len(snapshots[1].boxes)


def test_colours_follow_layout_or_placement(show, llama):
    page = show(*llama)

    def select(menu, index):
        page.evaluate(f"{menu}.selectedIndex = {index}; {menu}.dispatchEvent(new Event('change'))")

    def colours(*kinds):
        shapes = (f"document.querySelector('.box.{kind} .shape')" for kind in kinds)
        return {page.evaluate(f"getComputedStyle({shape}).fill") for shape in shapes}

    assert len(colours("whole", "split", "rows", "partial")) == 4
    select("byId('colour')", 1)
    assert len(colours("keep", "recompute", "offload")) == 3
    assert page.texts(".box.offload .name") == ["hidden"]
    select("byId('segment')", 2)
    assert page.texts("#details h2") == ["layer_2 after reuse"]
    assert page.texts(".box.offload") == []


def test_a_box_leads_to_its_details_and_its_line_of_code(show, llama):
    page = show(*llama)
    before = page.evaluate(BOXES)[0]
    page.mouse("Wheel", *page.middle(".box", "o_proj = linear"), deltaX=0, deltaY=-200)
    page.click(".box", "o_proj = linear")
    assert page.evaluate(BOXES)[0]["width"] > 1.5 * before["width"]
    (details,) = page.texts("#details")
    for fact in ("model.layers.0.self_attn.o_proj", "partial", "2 × 8 × 64, 4 KiB", "modeling_llama.py"):
        assert fact in details
    page.click("#details a")
    assert page.middle("#listing .chosen", "o_proj = kernels.linear(")
    assert page.texts("#listing > div") == llama[2].splitlines()


def test_streams_and_memory_are_drawn(show, llama):
    page, estimate = show(*llama), llama[1]
    assert page.texts("#summary dd")[:2] == [
        "✓ Fits",
        f"{amount(estimate.memory.peak)} of {amount(estimate.job.cluster.memory_budget)}",
    ]
    page.click("[role=tab]", "Time and memory")
    assert page.evaluate("[...document.querySelectorAll('section:not([hidden])')].map((x) => x.id)") == [
        "time"
    ]

    def painted(canvas):
        pixels = f"byId('{canvas}').getContext('2d').getImageData(0, 0, 1500, 900).data.buffer"
        return {
            "#" + n.to_bytes(4, "little")[:3].hex()
            for n in page.evaluate(f"[...new Set(new Uint32Array({pixels}))]")
        }

    assert {*page.evaluate("[...Object.values(TASK_COLOURS), EXPOSED]")} <= painted("streams")
    assert {*page.evaluate("MEMORY_COLOURS.slice(0, data.categories.length)")} <= painted("memory")
    reduce = next(x for task, x in estimate.timeline.intervals.items() if task.stream == "reduce")
    x = page.evaluate(f"xOf({(reduce.start + reduce.stop) / 2}, plotWidth())")
    page.mouse("Moved", x, page.evaluate("byId('streams').offsetTop + 3.5 * LANE"))
    assert "reduce_scatter of" in page.texts("#tip")[0]


def test_names_stay_text(show, awkward):
    title, spelled = "".join(AWKWARD), "".join(AWKWARD.values())
    page = show(*awkward, title)
    assert page.texts("h1") == [spelled]
    assert page.texts("title") == [f"{spelled} · parcomp"]
    assert page.texts("#summary dd")[0] == "✗ Does not fit"
    modules = page.evaluate("shown.nodes.map((node) => (choose(node), byId('details').textContent))")
    assert all(any(f"{name}.weight" in text for text in modules) for name in AWKWARD.values())
    for tab in ("Time and memory", "Generated code"):
        page.click("[role=tab]", tab)
    assert page.texts("#listing > div") == awkward[2].splitlines()
    assert page.evaluate("[document.scripts.length, document.images.length]") == [2, 0]


def test_without_stages_the_finished_graphs_are_drawn(show, llama):
    page = show(Stages(), *llama[1:])
    assert page.texts("#passes button") == ["final"]
    assert page.texts(".tag.offload") == ["offload"]


@pytest.mark.slow
def test_thousands_of_boxes_with_long_edges_are_drawn(show, llama):
    snapshot = llama[0].passes["fold"][1]
    call = next(box for box in snapshot.boxes if box.kind == "call")
    chain = [replace(call, reads=((i, 0), (i // 2, 0), (0, 0))) for i in range(2000)]
    stages = Stages()
    stages.passes["fold"] = (replace(snapshot, boxes=(snapshot.boxes[0], *chain)),)
    page = show(stages, *llama[1:])
    assert page.evaluate("document.querySelectorAll('.box').length") == 2001
