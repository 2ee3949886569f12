"""The page keeps its place, outlasts its server, follows the collection, and says what happens."""

import csv
import re
import zipfile

import numpy as np
import pytest
from playwright.sync_api import expect

from pathembed.web.app import create_app
from tests.support.collections import random_bags
from tests.support.slides import tissue_texture
from tests.web.driving import (
    BOTH_SIZES,
    HITS,
    add,
    button,
    drag,
    enter,
    first_hit_is,
    fits_the_screen,
    is_firefox,
    outlined_place,
    rectangle,
    view,
)
from tests.web.support import TOKEN, Example, encoded, pixels_of, running, tile_of

LOADED = ".picture:not(.loading) img"


def set_diagnosis(example, slide, diagnosis):
    (table := example.folder / "new.csv").write_text(f"slide_id,diagnosis\n{slide},{diagnosis}\n")
    example.command("metadata", table)


def store(example, names):
    (folder := example.folder / names[0]).mkdir()
    for name, bag in random_bags(dict.fromkeys(names, 2), seed=len(names)).items():
        np.save(folder / f"{name}.npy", bag)
    example.command("import", folder, "--no-index")


def test_back_and_reload_return_to_each_query_and_view(open_page, site):
    page = open_page(site)
    add(page, tile_of(2), "first.png")
    page.get_by_label("Wart").first.check()
    page.get_by_label("Cyst, dentigerous").first.check()
    page.get_by_label("What to rank").select_option("slide")
    expect(page.locator(HITS)).to_have_count(4)
    page.reload()
    expect(page.locator(HITS)).to_have_count(4)
    expect(page.locator("#columns input:checked")).to_have_count(2)
    expect(page).to_have_title("Like first.png · atlas · pathembed")

    page.locator(HITS).first.click()
    start, _ = outlined_place(page)
    button(page, "10×").click()
    expect(page.locator(".power")).to_have_text("10×")
    page.locator(".leaflet-container").press("ArrowRight")
    page.wait_for_timeout(800)  # It glides.
    corner, side = outlined_place(page)
    assert np.abs(corner - start).max() > 10

    def view_is_back():
        expect(page.get_by_text("Match 1 of 4")).to_be_visible()
        expect(page).to_have_title("c · atlas · pathembed")
        again, again_side = outlined_place(page)
        np.testing.assert_allclose([*again, again_side], [*corner, side], atol=2)

    page.reload()
    view_is_back()
    button(page, "Search this view").click()
    expect(page.locator("#queries")).to_contain_text("a region of")
    page.reload()
    expect(page.locator(HITS)).to_have_count(7)  # Another patient, so the filters are gone.
    page.go_back()
    view_is_back()
    button(page, "← Back").click()
    expect(page.locator("#queries")).to_contain_text("first.png")
    first_hit_is(page, "c", 672, 448)

    elsewhere = open_page(page.url)
    expect(elsewhere.get_by_role("alert")).to_contain_text("no longer has an image")


def test_the_list_keeps_its_place_and_follows_the_collection(open_page, example, tmp_path):
    names = [f"slide-{at:02}" for at in range(50)]
    atlas = Example(tmp_path, example.repository)
    store(atlas, names)
    with running(create_app(atlas.atlas, token=TOKEN)) as site:
        page = open_page(f"{site}/#slides")
        page.get_by_label("Find slides").fill("slide")
        expect(page).to_have_url(re.compile("find=slide"))
        button(page, "Next →").click()
        expect(page.locator("#slide-list h2").first).to_have_text("slide-24")
        page.evaluate("scrollTo(0, 500)")
        page.wait_for_function("() => history.state.scroll === 500")
        page.reload()
        page.wait_for_function("() => scrollY === 500")
        expect(page).to_have_title("Slides with “slide”, page 2 · atlas · pathembed")
        page.evaluate("document.getElementById('tab-search').click()")
        expect(page.get_by_text("Find similar cases")).to_be_visible()
        page.go_back()
        page.wait_for_function("() => scrollY === 500")
        expect(page.get_by_label("Find slides")).to_have_value("slide")

        atlas.command("remove", *names[3:])
        expect(page.locator("#slide-list h2")).to_have_text(names[:3])
        store(atlas, ["slide-new"])
        expect(page.locator("#slide-list h2")).to_have_text([*names[:3], "slide-new"])


def test_all_that_an_outage_broke_mends_itself(open_page, example, tmp_path):
    with running(example.app()) as site:
        viewer, page = open_page(view(site, "c", at="672,448,224")), open_page(site)
        outlined_place(viewer)
        expect(viewer.locator(".leaflet-tile-loaded").first).to_be_visible()
        page.route("**/api/picture*", lambda route: route.abort())
        add(page, tile_of(2))
        expect(page.locator(HITS).first).to_contain_text("No picture")
        page.unroute("**/api/picture*")
        expect(page.locator(HITS).first.locator(LOADED)).to_be_visible()
        button(page, "Remove query.png").click()
    button(viewer, "5×").click()
    expect(viewer.locator("#viewer-note")).to_contain_text("cannot be reached")
    (photo := tmp_path / "photo.png").write_bytes(encoded(tile_of(3)))
    page.locator("#files").set_input_files(photo)
    expect(page.get_by_text("Kept until the server is back")).to_be_visible()
    photo.rename(tmp_path / "renamed.png")
    with running(example.app(), int(site.rsplit(":")[-1])):
        first_hit_is(page, "d", 672, 448)
        expect(page.locator("#outage")).to_be_empty()
        expect(viewer.locator("#viewer-note")).to_be_empty()
        expect(viewer.locator(".leaflet-tile-loaded").first).to_be_visible()
        expect(viewer.locator(".leaflet-tile:not(.leaflet-tile-loaded)")).to_have_count(0)


def test_new_metadata_reaches_filters_hits_and_the_viewer(open_page, own_example):
    with running(own_example.app()) as site:
        page = open_page(site)
        add(page, tile_of(2))
        page.get_by_label("Cyst, dentigerous").first.check()
        page.get_by_label("Wart").first.check()
        set_diagnosis(own_example, "c", "Wart")
        expect(page.locator("#columns")).not_to_contain_text("Cyst")
        expect(page.get_by_role("checkbox", name="Wart")).to_be_focused()
        expect(page.locator(f"{HITS} h3")).to_have_text(["Wart"] * 3)
        expect(page.locator("#results")).to_contain_text("Nothing has diagnosis=Cyst")
        page.locator(HITS).first.click()
        outlined_place(page)
        set_diagnosis(own_example, "c", "Polyp")
        expect(page.locator("#viewer-title")).to_have_text("Polyp c")
        expect(page.locator("#viewer")).not_to_contain_text("Wart")


def test_a_consult_shows_its_tiles_and_its_doubts(open_page, site):
    page = open_page(site)
    add(page, pixels_of(3)[224:896, 448:1120])
    page.get_by_label("Objective").select_option("20")
    expect(page.locator(".crop-tiles span")).to_have_count(9)
    expect(page.locator(".consult")).to_contain_text("no better than chance")

    add(page, np.full((224, 224, 3), 240, np.uint8), "glass.png")
    expect(page.locator(".consult")).to_contain_text("glass.png shows no tissue. It is left out.")
    button(page, "Remove query.png").click()
    expect(page.locator("#status")).to_have_text("Nothing like this here")
    expect(page.locator(".suggestions, .summary")).to_have_count(0)


def test_filters_leave_the_suggestion_alone_and_end_with_their_case(open_page, example, tmp_path):
    rows = ["path,diagnosis,case_id,sex"]
    for at in range(12):
        dark, diagnosis, sex = ((np.s_[:112], "Wart", "F"), (np.s_[112:], "Cyst", "M"))[at % 2]
        pixels = tissue_texture(224, 224, seed=at).copy()
        pixels[dark] = pixels[dark] // 3 + 40
        (path := tmp_path / f"{at}.png").write_bytes(encoded(pixels))
        rows.append(f"{path},{diagnosis},case-{at},{sex}")
    (tmp_path / "table.csv").write_text("\n".join(rows))
    (own := Example(tmp_path, example.repository)).embed(tmp_path / "table.csv")
    best = own.command("consult", tmp_path / "0.png")["suggestions"][0]
    with running(own.app()) as address:
        page = open_page(address)
        for leave in ("New case", "Remove query.png"):
            add(page, (tmp_path / "0.png").read_bytes())
            expect(page.locator(HITS)).to_have_count(12)
            page.locator("#columns details", has_text="Sex").evaluate("it => (it.open = true)")
            page.locator("""[name='["sex","M"]']""").check()
            expect(page.locator(HITS)).to_have_count(6)
            for text in ("Wart", f"{best['probability']:.0%}"):
                expect(page.locator(".suggestions li").first).to_contain_text(text)
            button(page, leave).click()
            expect(page).to_have_url(f"{address}/#search")


def test_hits_are_saved_as_a_report_a_table_and_shapes(open_page, site):
    page = open_page(site)
    if is_firefox(page):
        pytest.skip("Firefox does not tell Playwright of a blob's download")
    add(page, tile_of(3))

    def saved(name):
        with page.expect_download() as download:
            button(page, name).click()
        return download.value.path()

    assert "For research use only" in saved("Report").read_text()
    rows = list(csv.DictReader(saved("CSV").read_text("utf-8-sig").splitlines()))
    assert [len(rows), rows[0]["slide_id"]] == [7, "d"]
    assert "d.geojson" in zipfile.ZipFile(saved("QuPath")).namelist()


def test_a_slide_file_is_a_query(open_page, site, example):
    page = open_page(site)
    add(page, (example.folder / "3.svs").read_bytes(), "new.svs")
    expect(page.locator(HITS).first).to_contain_text("case-3")
    expect(page.locator("#queries")).to_contain_text(re.compile(r"1600 × 1200 px in \d\d tiles"))


def test_a_range_is_typed_whole_and_nonsense_is_refused(open_page, site):
    page = open_page(site)
    add(page, tile_of(0))
    page.locator("summary", has_text="Age").click()
    for text in ("40-60", "old"):
        enter(page.get_by_label("Age from"), text)
        expect(page.locator(HITS)).to_have_count(2)
    expect(page.get_by_text("“old” is neither")).to_be_in_viewport()
    expect(page.get_by_label("Age from")).to_have_value("40")
    expect(page.get_by_label("Age to")).to_have_value("60")


def test_escape_gives_up_a_drag(open_page, site):
    page = open_page(view(site, "c", at="672,448,224"))
    corner, side = outlined_place(page)
    button(page, "Draw a box to search").click()
    page.mouse.move(*corner.tolist())
    page.mouse.down()
    page.mouse.move(*(corner + side).tolist(), steps=3)
    page.keyboard.press("Escape")
    page.mouse.up()
    expect(button(page, "Cancel drawing")).to_be_visible()
    assert "#view" in page.url


@BOTH_SIZES
def test_the_query_and_bad_news_stay_in_sight(open_page, site, phone):
    page = open_page(site, phone=phone)
    add(page, tile_of(2))
    page.get_by_label("What to rank").select_option("tile")
    expect(page.locator(HITS)).to_have_count(12)
    page.locator(HITS).last.scroll_into_view_if_needed()
    expect(page.locator("#query-strip canvas" if phone else ".crop")).to_be_in_viewport()
    upload = {"name": "x" * 200, "mimeType": "image/png", "buffer": b"text"}
    page.locator("#files").set_input_files(upload)
    expect(page.get_by_text("Not added.")).to_be_in_viewport()
    page.goto(f"{page.url}&column=site&is=%3D&value={'long' * 40}")
    expect(page.locator("#status")).to_have_text("No matches")
    expect(page.get_by_text("No matches").last).to_be_in_viewport()
    assert fits_the_screen(page)


def test_on_a_phone_a_small_box_moves_and_the_viewer_turns_sideways(open_page, site):
    page = open_page(site, phone=True)
    add(page, pixels_of(3)[:1120, :560])
    expect(page.locator(HITS).first).to_be_visible()
    corner, size = rectangle(page, ".crop")
    assert size[0] >= 240
    drag(page, corner + size, corner + 20, phone=True)
    before, small = rectangle(page, ".crop-box")
    assert small.max() < 30
    drag(page, before + small / 2, before + small / 2 + 100, phone=True)
    after, still = rectangle(page, ".crop-box")
    np.testing.assert_allclose([after - before, still], [[100, 100], small], atol=2)

    page.set_viewport_size({"width": 740, "height": 340})
    page.locator(f"{HITS}[href*='at=']").first.click()
    outlined_place(page)
    assert (rectangle(page, "#canvas")[1] > [480, 230]).all()
    for name in ("← Back", "Search this view", "← Previous", "Next →"):
        expect(button(page, name)).to_be_in_viewport(ratio=1)
        assert button(page, name).bounding_box()["height"] < 50


def test_the_locked_page_can_be_read_on_a_phone(open_page, example):
    with running(example.app()) as site:
        page = open_page(site, phone=True, unlocked=False)
        assert page.evaluate("innerWidth") == pytest.approx(390)
