"""The page in a browser."""

import base64
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from pathembed.mil.training import train_mil
from pathembed.slides.images import load_image
from pathembed.web.app import create_app
from tests.support.photos import heic
from tests.support.slides import tissue_texture, write_svs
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
    likeness,
    outlined_place,
    rectangle,
    tab_to,
    view,
)
from tests.web.support import (
    MARKUP,
    ODD_ID,
    ROWS,
    TOKEN,
    encoded,
    pixels_of,
    running,
    tile_of,
)


@BOTH_SIZES
def test_from_an_image_to_its_place_on_a_slide_and_on_to_a_region(open_page, site, phone):
    page = open_page(site, phone=phone)
    expect(page.get_by_text("For research use only. Not for diagnosis.")).to_be_visible()
    add(page, tile_of(2), by="Take a photo" if phone else "Add images")
    first_hit_is(page, "c", 672, 448)
    for text in ("Cyst, dentigerous", "Score 1.000", "20×", "case-2", "jaw", "51"):
        expect(page.locator(HITS).first).to_contain_text(text)
    summary = page.locator(".summary li").all_text_contents()
    assert set(summary) == {
        "Wart2",
        "Fibroma2",
        "Cyst, dentigerous1",
        f"{MARKUP}1",
        "Not recorded1",
    }
    assert fits_the_screen(page)

    page.locator(HITS).first.click()
    corner, side = outlined_place(page)
    expect(page.locator(".leaflet-tile-loaded").first).to_be_visible()
    expect(page.locator(".leaflet-tile:not(.leaflet-tile-loaded)")).to_have_count(0)
    page.wait_for_timeout(300)  # Tiles fade in.
    clip = dict(zip(("x", "y", "width", "height"), (*corner.tolist(), side, side), strict=True))
    assert likeness(page.screenshot(clip=clip), tile_of(2)) > 0.9
    bar_um = int(page.locator(".scale-bar").inner_text().removesuffix(" µm"))
    assert rectangle(page, ".scale-bar")[1][0] / bar_um == pytest.approx(side / 112, rel=0.03)

    button(page, "Draw a box to search").click()
    drag(page, corner, corner + side, phone=phone)
    expect(page.locator("#queries")).to_contain_text(re.compile(r"a region of 11\d µm × 11\d µm"))
    expect(page.locator(HITS)).to_have_count(6)
    page.get_by_label("Include its own case").check()
    first_hit_is(page, "c", 672, 448)


@BOTH_SIZES
def test_the_crop_that_is_drawn_is_the_one_searched(open_page, site, phone):
    page = open_page(site, phone=phone)
    add(page, pixels_of(3)[224:896, 448:1120])
    expect(page.locator(HITS).first).to_be_visible()
    page.locator(".crop").scroll_into_view_if_needed()
    corner, size = rectangle(page, ".crop")
    drag(page, corner + size, corner + size / 3, phone=phone)
    first_hit_is(page, "d", 448, 224)
    drag(page, corner + size / 6, corner + size / 2, phone=phone)
    first_hit_is(page, "d", 672, 448)
    button(page, "Reset crop").click()
    expect(page.locator("#queries")).to_contain_text("Searching 672 × 672 px")


def test_a_phones_heic_photo_shows_its_crop_and_takes_an_objective(open_page, site, example):
    photo = example.folder / "photo.heic"
    photo.write_bytes(heic("eyepiece"))
    page = open_page(site, phone=True)
    add(page, photo.read_bytes(), photo.name)
    expect(page.locator("#queries")).to_contain_text("Eyepiece found")
    page.get_by_label("Objective").select_option("40")
    best = example.command("search", photo, "--objective", 40, "--by", "case")[0]
    expect(page.locator(HITS).first).to_contain_text(f"Score {best['score']:.3f}")


def test_images_are_dropped_pasted_and_removed(open_page, site):
    page = open_page(site)
    expect(button(page, "Add images")).to_be_visible()
    send = """([kind, text]) => {
        const data = new DataTransfer();
        data.items.add(new File([Uint8Array.from(atob(text), (it) => it.charCodeAt())], kind));
        const event = Object.assign(new Event(kind), { dataTransfer: data, clipboardData: data });
        dispatchEvent(event);
    }"""
    for kind, number in (("drop", 2), ("paste", 3)):
        page.evaluate(send, [kind, base64.b64encode(encoded(tile_of(number))).decode()])
    expect(page.locator(".crop")).to_have_count(2)
    page.get_by_label("What to rank").select_option("tile")
    expect(page.locator(HITS).filter(has_text="Score 1.000")).to_have_count(2)
    button(page, "Remove drop").click()
    expect(page.locator(HITS).filter(has_text="Score 1.000")).to_have_count(1)
    first_hit_is(page, "d", 672, 448)
    button(page, "Remove paste").click()
    expect(page.get_by_text("Find similar cases")).to_be_visible()


def test_filters_narrow_the_gallery(open_page, site):
    page = open_page(site)
    add(page, tile_of(0))
    page.get_by_label("Wart").first.check()
    page.get_by_label("Cyst, dentigerous").first.check()
    expect(page.locator(HITS)).to_have_count(3)
    page.locator("summary", has_text="Ki67>20%").click()
    page.get_by_role("checkbox", name="yes").check()
    expect(page.locator(HITS)).to_have_count(2)
    page.locator("summary", has_text="Age").click()
    enter(page.get_by_label("Age from"), "60")
    expect(page.locator(HITS)).to_have_text([re.compile("case-3")])
    button(page, "Remove the filter Diagnosis: Wart").click()
    expect(page.get_by_text("No case meets these filters.")).to_be_visible()
    button(page, "Clear the filters").click()
    expect(page.locator(HITS)).to_have_count(7)
    expect(page.locator("#columns input:checked")).to_have_count(0)


def test_the_whole_job_can_be_done_by_keyboard(open_page, site):
    page = open_page(site)
    if is_firefox(page):
        pytest.skip("Firefox's window has no focus while Playwright drives it")
    press = page.keyboard.press
    expect(button(page, "Add images")).to_be_visible()
    page.mouse.click(5, 400)  # Tabbing starts from the page.
    tab_to(page, "#choose")
    add(page, tile_of(2))
    first_hit_is(page, "c", 672, 448)
    tab_to(page, ".crop-box")
    press("Shift+ArrowLeft")
    expect(page.locator("#queries")).to_contain_text("Searching 220 × 224 px")
    first_hit_is(page, "c", 672, 448)
    tab_to(page, HITS)
    press("Enter")
    expect(page.locator(".leaflet-container")).to_be_focused()
    press("Escape")
    expect(page.locator(HITS).first).to_be_focused()
    expect(page).not_to_have_url(re.compile("#view"))
    press("Enter")
    expect(page.locator(".leaflet-container")).to_be_focused()
    power = page.locator(".power").inner_text()
    press("Minus")
    expect(page.locator(".power")).not_to_have_text(power)
    tab_to(page, "#next-hit")
    press("Enter")
    expect(page.get_by_text("Match 2 of 7")).to_be_visible()
    expect(page.locator("#next-hit")).to_be_focused()
    tab_to(page, "#search-view")
    press("Enter")
    expect(page.locator("#status")).to_have_text("6 similar cases")
    expect(page.locator("#status")).to_be_focused()


def test_ids_and_metadata_stay_text(open_page, site):
    page = open_page(site)
    add(page, tile_of(4), MARKUP)
    first_hit_is(page, ODD_ID, 672, 448)
    page.get_by_role("checkbox", name=MARKUP).check()
    expect(page.locator(f"{HITS} h3")).to_have_text([MARKUP])
    page.locator(HITS).click()
    expect(page.locator("#viewer-title")).to_have_text(f"{MARKUP} {ODD_ID}")
    expect(page.locator(".leaflet-tile-loaded").first).to_be_visible()
    button(page, "← Back").click()
    page.get_by_role("link", name="Slides").click()
    expect(page.locator("#slide-list h2").first).to_have_text(ODD_ID)
    assert page.locator("[onerror]").count() == 0


def test_loading_and_errors_are_shown_and_recovered_from(open_page, site):
    page = open_page(site)
    add(page, b"not an image", "notes.png")
    expect(page.get_by_role("alert")).to_contain_text("notes.png is empty, damaged or not an image")
    held = []
    page.route("**/api/consult", lambda route: held.append(route), times=1)
    with page.expect_request("**/api/consult"):
        add(page, tile_of(2))
    expect(page.locator("#status")).to_have_text("Searching…")
    expect(page.locator("#results .skeleton").first).to_be_visible()
    held[0].fulfill(status=500, body="")
    expect(page.locator("#results").get_by_role("alert")).to_contain_text("The server failed")
    button(page, "Try again").click()
    first_hit_is(page, "c", 672, 448)
    page.goto(view(site, "missing"))
    expect(page.locator("#canvas").get_by_role("alert")).to_contain_text("no slide 'missing'")


@BOTH_SIZES
def test_slides_show_their_tiles_score_and_heatmap(open_page, site, phone):
    page = open_page(f"{site}/#slides", phone=phone)
    expect(page.locator("#slide-list .verdict .bars")).to_have_count(len(ROWS))
    assert fits_the_screen(page)
    page.get_by_label("Find slides").fill("dentigerous")
    expect(page.locator("#slide-list h2")).to_have_text(["c"])
    picture = page.locator("#slide-list .picture:not(.loading) img")
    expect(picture).to_have_attribute("src", re.compile("tiles/picture"))
    page.locator("#shown").select_option("heatmap")
    expect(picture).to_have_attribute("src", re.compile("heatmap/picture"))
    (score,) = page.request.get(f"{site}/api/scores?slide=c").json()
    expect(page.locator(".verdict .bars")).to_contain_text(score["prediction"])

    page.locator("#slide-list a").click()
    heatmap = page.request.get(f"{site}/api/heatmap?slide=c").json()
    strongest = int(np.argmax(heatmap["probabilities"]))
    page.get_by_label("Opacity").fill("1")
    button(page, "Go to tile 1 for malignant").click()
    corner, side = outlined_place(page)
    page.wait_for_timeout(500)  # Tiles fade in.
    left, top = heatmap["coords"][strongest]
    screen = load_image(page.screenshot())
    x, y, edge = *corner.astype(int), int(side)
    assert likeness(encoded(screen[y : y + edge, x : x + edge]), tile_of(2, left, top)) > 0.9
    step = 1 if [left + 224, top] in heatmap["coords"] else -1
    beside = heatmap["colours"][heatmap["coords"].index([left + 224 * step, top])]
    seen = screen[y + edge // 4, x + edge // 2 + int(step * 0.7 * edge)]
    np.testing.assert_allclose(seen, list(bytes.fromhex(beside[1:])), atol=6)
    page.get_by_label("Heatmap", exact=True).uncheck()
    page.get_by_label("Outline the tiles taken").check()
    expect(page.locator(".grid canvas").first).to_be_visible()
    expect(page.locator(".heat canvas")).to_have_count(0)


def test_a_patch_opens_whole_and_is_a_query(open_page, site):
    page = open_page(view(site, "patch"))
    expect(page.locator(".leaflet-image-layer")).to_have_js_property("naturalWidth", 300)
    button(page, "Search with all of it").click()
    expect(page.locator(HITS)).to_have_count(6)


def test_imported_features_without_images_can_still_be_browsed(open_page, imported):
    with running(create_app(imported, token=TOKEN)) as site:
        page = open_page(site)
        expect(page.get_by_text("holds imported features")).to_be_visible()
        page.goto(view(site, "unlinked"))
        expect(page.locator("#viewer-note")).to_contain_text("stored without its image")
        page.goto(view(site, "bare"))
        button(page, "Search with all of it").click()
        expect(page.locator(HITS)).to_have_count(2)
        expect(page.locator(HITS).filter(has_text="unlinked")).to_contain_text("No picture")


def test_an_empty_collection_fills_behind_a_token(open_page, own_example, tmp_path):
    own_example.command("remove", *(row[0] for row in ROWS))
    with running(own_example.app()) as site:
        page = open_page(site, unlocked=False)
        expect(page.get_by_text("carries the token")).to_be_visible()
        page.goto(f"{site}/?token={TOKEN}")
        expect(page.get_by_text("This collection is empty")).to_be_visible()
        pixels = tissue_texture(700, 700, seed=60)
        own_example.embed(write_svs(tmp_path / "new.svs", pixels))
        add(page, pixels[224:448, 224:448])
        first_hit_is(page, "new", 224, 224)


def test_the_api_can_be_tried_from_its_docs_without_the_internet(open_page, site):
    page = open_page(f"{site}/docs")
    page.locator(".opblock-summary", has_text="/api/search").click()
    button(page, "Try it out").click()
    images = page.locator('tr[data-property-name="images"]')
    images.get_by_role("button", name="Add").click()
    upload = {"name": "q.png", "mimeType": "image/png", "buffer": encoded(tile_of(2))}
    images.locator("input[type=file]").last.set_input_files(upload)
    where = page.locator('tr[data-property-name="where"]')
    for condition in ("site=jaw,lip", "age>=50"):
        where.get_by_role("button", name="Add").click()
        expect(where.locator("input[type=text]").last).to_have_value("string")
        enter(where.locator("input[type=text]").last, condition)
    with page.expect_response("**/api/search") as answer:
        button(page, "Execute").click()
    assert answer.value.ok, answer.value.text()
    assert answer.value.json()[0]["slide_id"] == "c"
    assert {hit["slide_id"] for hit in answer.value.json()} <= {"c", "f"}


def test_a_survival_model_shows_its_risk_and_heatmap(open_page, example, model, tmp_path):
    outcome = {"label": "months", "task": "survival", "event": "died"}
    train_mil(model.parent / "cohort", out=tmp_path, folds=2, epochs=1, **outcome)
    (score,) = example.command("mil", "score", tmp_path, "--slide", "c")
    with running(example.app(model=tmp_path)) as site:
        page = open_page(f"{site}/#slides?find=dentigerous")
        expect(page.locator(".verdict")).to_contain_text(
            f"{np.exp(score['risk']):.2f} × the median"
        )
        page.locator("#slide-list a").click()
        expect(page.locator("#viewer-details")).to_contain_text("For higher risk")
        expect(page.locator(".heat canvas").first).to_be_visible()
