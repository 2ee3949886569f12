"""The address, the view and the collection agree, whatever is clicked or written."""

import random
import re
from contextlib import suppress
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import pytest
from playwright.sync_api import Error, expect

from pathembed.slides.geometry import Box
from pathembed.store.boxes import add_box, delete_box, read_boxes_of
from pathembed.store.collection import Collection
from tests.support.commands import wait_until
from tests.support.slides import tissue_image, write_svs
from tests.web.driving import HITS, add, button, drag, enter, outlined_place, rectangle, view
from tests.web.support import Example, encoded, running, tile_of

TITLE_ID = "#viewer-title > :last-child"


def asked(page):
    return dict(parse_qsl(urlsplit(page.evaluate("location.href")).fragment.partition("?")[2]))


def set_cells(example, column, **cells):
    rows = "".join(f"{slide},{cell}\n" for slide, cell in cells.items())
    (table := example.folder / "new.csv").write_text(f"slide_id,{column}\n{rows}")
    example.command("metadata", table)


def boxes(example, slide="a"):
    return [it.label for it in read_boxes_of(Collection(example.atlas), slide)]


@pytest.fixture
def lab(own_example, model):
    with running(own_example.app(model=model)) as site:
        yield own_example, site


def test_the_address_follows_next_and_the_match_follows_its_slide(open_page, lab):
    example, site = lab
    page = open_page(f"{site}/#search?slide=c&by=slide&column=age&is=>%3D&value=30")
    page.locator(HITS).first.click()
    first = asked(page)["slide"]
    button(page, "10×").click()
    button(page, "Next →").click()
    expect(page.get_by_text("Match 2 of 5")).to_be_visible()
    second = page.locator(TITLE_ID).inner_text()
    assert asked(page)["slide"] == second != first
    set_cells(example, "age", **{first: 1})
    expect(page.get_by_text("Match 1 of 4")).to_be_visible()
    assert (asked(page)["slide"], asked(page)["hit"]) == (second, "1")
    page.goto(view(site, "c"))
    page.get_by_role("checkbox", name="Heatmap").uncheck()
    page.reload()
    expect(page.locator(TITLE_ID)).to_have_text("c")
    expect(page.get_by_role("checkbox", name="Heatmap")).not_to_be_checked()


def test_the_list_follows_flags_failures_and_new_scans(open_page, lab):
    example, site = lab
    scan, torn = (
        write_svs(example.folder / "z.svs", tissue_image(900, 900, 70)),
        example.folder / "torn.svs",
    )
    example.embed(scan)
    page, viewer = open_page(f"{site}/#slides?find=z"), open_page(view(site, "z"))
    card = page.locator("#slide-list .card")
    expect(viewer.locator("#viewer-details")).to_contain_text("The model predicts")
    old = card.locator("img").get_attribute("src")
    example.embed(write_svs(scan, np.full((700, 700, 3), 240, np.uint8)))
    expect(card.locator(".flags")).to_have_text("Empty")
    expect(card.locator("img")).not_to_have_attribute("src", old)
    expect(viewer.locator("#viewer-details")).to_contain_text("700 × 700")
    expect(viewer.locator("#viewer-details")).not_to_contain_text("predicts")
    torn.write_bytes(b"II*\0")
    page.get_by_label("Find slides").fill("torn")
    example.embed(torn, failures=1)
    expect(page.locator("#failures dt")).to_be_visible()
    example.command("remove", "torn")
    expect(page.locator("#failures")).to_be_empty()


def test_boxes_are_kept_deleted_once_undone_and_learnt(open_page, lab):
    example, site = lab
    page = open_page(view(site, "a"))
    page.locator("#class-name").fill("Tissue")
    button(page, "Draw boxes").click()
    corner, size = rectangle(page, "#canvas")
    # Each drag starts on the name of the box before it.
    for at in range(3):
        drag(page, corner + size * 0.3 + 8 * at, corner + size * (0.45, 0.6), phone=False)
        expect(page.locator(".box-name")).to_have_count(at + 1)
        assert page.evaluate("getSelection().isCollapsed")
    button(page, "Delete the box Tissue").first.dblclick(delay=100)
    expect(page.get_by_text("Deleted Tissue.")).to_be_visible()
    assert boxes(example) == ["Tissue"] * 2
    button(page, "Undo").click()
    expect(page.locator(".box-name")).to_have_count(3)
    button(page, "Box this view").click()
    expect(page.locator(".box-name")).to_have_count(4)
    button(page, "Undo").click()
    expect(page.locator(".box-name")).to_have_count(3)

    collection = Collection(example.atlas)
    (slide,) = collection.slides("a")
    for name in ("Unclassified", "stroma"):
        other = add_box(collection, slide, Box(900, 400, 400, 400), name)[-1]
        expect(page.locator(".box-name").last).to_have_text(name)
        example.command("tissue", "train", "--overwrite", "--out", example.folder / "model")
        example.command("tissue", "map", example.folder / "model")
        page.get_by_label("Show the tissue classes").check()
        expect(page.locator(".legend li")).to_contain_text(["Tissue", name])
        delete_box(collection, slide, other.id)
        expect(page.locator(".box-name")).to_have_count(3)


def test_the_map_keeps_its_view_and_its_colours_and_follows_metadata(open_page, lab):
    example, site = lab
    page = open_page(f"{site}/#map")
    wart = page.locator(".legend li", has_text="Wart").locator(".swatch")
    colour = wart.get_attribute("style")

    def zoom_in():
        before = asked(page).get("view")
        button(page, "Zoom in").click()
        wait_until(lambda: asked(page).get("view") != before)
        return asked(page)["view"]

    def scale():
        return round(float(asked(page)["view"].split(",")[2]), 2)

    first, zoom = zoom_in(), scale()
    page.locator("#map-colour").select_option("age")
    expect(page.locator(".legend li > * > :nth-child(2)")).to_have_text(
        ["7", "23", "34", "45", "51", "68", "80"]
    )
    zoom_in()
    page.go_back()
    expect(wart).to_be_visible()
    assert asked(page)["view"] == first
    zoom_in()
    assert scale() == pytest.approx(zoom + 1, abs=0.02)
    page.locator("#map-of").select_option("tiles")
    expect(page.locator("#map-count")).to_contain_text("tiles")
    assert "view" not in asked(page) and wart.get_attribute("style") == colour
    # The column keeps its values and their counts.
    set_cells(example, "diagnosis", patch="Wart", d="Fibroma")
    tiles = sum(it.tiles for it in Collection(example.atlas).slides(["a", "b", "patch"]))
    expect(page.locator(".legend li", has_text="Wart")).to_have_text(f"Wart{tiles}")

    points = page.request.get(f"{site}/api/map?of=tiles").json()["places"]
    page.locator("#plot").scroll_into_view_if_needed()
    corner, size = rectangle(page, "#plot")
    lowest = np.array(max(points, key=lambda place: place[1]))
    page.mouse.move(*(corner + size / 2 + (lowest - 0.5) * size[1] / 1.08).tolist())
    expect(page.locator(".leaflet-tooltip")).to_be_visible()
    top, tip = rectangle(page, ".leaflet-tooltip")
    assert top[1] + tip[1] <= corner[1] + size[1]


def test_a_new_token_and_a_moved_slide_lose_nothing(open_page, example, tmp_path):
    own = Example(tmp_path, example.repository)
    own.embed(scan := write_svs(tmp_path / "z.svs", tissue_image(3000, 3000, 1)))
    with running(own.app()) as site:
        viewer, page = open_page(view(site, "z", view="1500,1500,-1.37")), open_page(site)
        expect(viewer.locator(".leaflet-tile-loaded").first).to_be_visible()
        (tmp_path / "moved").mkdir()
        scan.rename(tmp_path / "moved/z.svs")
        viewer.reload()
        expect(viewer.locator("#viewer-note")).to_contain_text("cannot be shown")
        own.command("relink", tmp_path / "moved")
        expect(viewer.locator(".leaflet-tile-loaded.leaflet-tile[src]").first).to_be_visible()
        expect(viewer.locator("#viewer-note")).to_be_empty()
    outage = viewer.locator("#outage")
    expect(outage).to_contain_text("cannot be reached")
    outage.click(trial=True)
    with running(own.app(token="the-token-after-a-restart"), int(site.rsplit(":")[-1])):
        add(page, encoded(tile_of(2)))
        expect(page.locator("#outage")).to_contain_text("carries the token")
        locked = page.context.new_page()
        locked.goto(site)
        expect(locked.locator(".state")).to_have_css("text-align", "center")
        assert "`" not in locked.content()
        locked.goto(f"{site}/?token=the-token-after-a-restart")
        locked.close()
        expect(page.locator(HITS)).to_have_count(1)


def test_a_corrected_filter_ends_its_complaint(open_page, site):
    page = open_page(f"{site}/#search?slide=c")
    page.locator("summary", has_text="Age").click()
    for text, complaints in (("old", 1), ("older", 1), ("40", 0)):
        enter(page.get_by_label("Age from"), text)
        expect(page.get_by_text("Not filtered.")).to_have_count(complaints)


def test_a_phone_shows_the_id_and_sideways_several_columns(open_page, lab):
    example, site = lab
    set_cells(example, "diagnosis", a="Odontogenic keratocyst " * 5)
    page = open_page(view(site, "a", at="672,448,224"), phone=True)
    outlined_place(page)
    expect(page.locator(TITLE_ID)).to_be_in_viewport(ratio=1)
    page.goto(f"{site}/#search?slide=c")
    for width in (812, 852):
        page.set_viewport_size({"width": width, "height": 390})
        assert len({page.locator(HITS).nth(at).bounding_box()["y"] for at in range(2)}) == 1


def test_the_apis_page_searches_as_it_is_prefilled(open_page, site):
    page = open_page(f"{site}/docs")
    page.get_by_text("/api/search", exact=True).click()
    button(page, "Try it out").click()
    page.locator("[data-property-name=slide] input[type=text]").fill("a")
    page.locator("[data-property-name=condition] button", has_text="Add").click()
    with page.expect_response("**/api/search") as answer:
        button(page, "Execute").click()
    assert answer.value.status == 200, answer.value.text()


def require_agreement(page, example):
    collection = Collection(example.atlas)
    revision, slides = (
        collection.snapshot().revision,
        {it.slide_id: it for it in collection.slides()},
    )
    page.wait_for_function(
        """async (wanted) => {
          const { collection, refreshCollection } = await import("./static/collection.js");
          await refreshCollection();
          return collection.revision === wanted;
        }""",
        arg=str(revision),
    )
    name, given = (
        re.match(r"\w*", urlsplit(page.evaluate("location.href")).fragment)[0],
        asked(page),
    )
    expect(page.locator("#viewer[open]")).to_have_count(int(name == "view"))
    if name == "view":
        slide = slides.get(given["slide"])
        title = [slide.metadata.get("diagnosis"), slide.slide_id] if slide else [given["slide"]]
        expect(page.locator("#viewer-title")).to_have_text(" ".join(filter(None, title)))
        expect(page.locator("#canvas .state")).to_have_count(int(not slide))
        expect(page.locator(".box-name")).to_have_text(boxes(example, given["slide"]))
        assert asked(page)["slide"] == given["slide"]
    elif name == "slides":
        expect(page.locator("#slide-list h2")).to_have_text(list(slides))
        for card, slide in zip(
            page.locator("#slide-list .caption").all(), slides.values(), strict=True
        ):
            expect(card).to_contain_text(slide.metadata.get("diagnosis", ""))
    elif name == "map":
        expect(page.locator("#map-count")).to_have_text(f"{len(slides)} slides")
        shown = page.locator(".legend li > * > :nth-child(2)")
        names = {it.metadata.get("diagnosis", "No value") for it in slides.values()}
        wait_until(lambda: set(shown.all_inner_texts()) == names, 30)
    elif given.get("slide") in slides:
        region = ["--region", given["region"]] if "region" in given else []
        hits = example.command("consult", "--slide", given["slide"], *region, "-k", 12)["hits"]
        expect(page.locator(f"{HITS} h3")).to_have_text(
            [hit["metadata"].get("diagnosis", "Not recorded") for hit in hits]
        )
    else:
        expect(page.locator(HITS)).to_have_count(0)


CONTROLS = (
    "#viewer[open] :is(#viewer-close, #search-view, #zooms button, #next-hit, #previous-hit, "
    ".check):not(:disabled):visible, "
    "body:not(:has(#viewer[open])) :is(.masthead a, a.card):visible"
)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(it, marks=pytest.mark.slow) for it in range(1, 6))]
)
def test_a_random_walk_between_writes(open_page, lab, seed):
    (example, site), dice = lab, random.Random(seed)
    page = open_page(f"{site}/#search?slide=c")

    def write(step):
        collection = Collection(example.atlas)
        known = [it for it in collection.slides() if len(it.slide_id) == 1]
        slide = next(
            (it for it in known if it.slide_id == asked(page).get("slide")), dice.choice(known)
        )
        if (roll := dice.random()) < 0.5:
            set_cells(example, "diagnosis", **{slide.slide_id: f"Finding {step}"})
        elif roll < 0.85 or len(known) < 5:
            add_box(collection, slide, Box(600, 400, 300, 300), f"box {step}")
        else:
            example.command("remove", slide.slide_id)

    for step in range(60):
        if (roll := dice.random()) < 0.25:
            write(step)
        elif roll < 0.3:
            page.reload()
        elif roll < 0.4 and page.evaluate("navigation.canGoBack"):
            page.go_back()
        elif roll < 0.5:
            page.goto(dice.choice([view(site, dice.choice("abcdef")), f"{site}/#map"]))
        else:
            # Some clicks come before the page has settled, and may find their control gone.
            for _ in range(dice.choice([1, 1, 2])):
                with suppress(Error, IndexError):
                    dice.choice(page.locator(CONTROLS).all()).click(timeout=1000)
        require_agreement(page, example)
