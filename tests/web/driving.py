"""Using the page as a person would."""

from urllib.parse import urlencode

import numpy as np
import pytest
from playwright.sync_api import expect

from pathembed.slides.images import load_image
from pathembed.slides.resampling import resize
from tests.web.support import encoded

HITS = "#results a.card"
BOTH_SIZES = pytest.mark.parametrize("phone", [False, True], ids=["desktop", "phone"])


def is_firefox(page):
    return page.context.browser.browser_type.name == "firefox"


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def add(page, content, name="query.png", by="Add images"):
    content = content if isinstance(content, bytes) else encoded(content)
    upload = {"name": name, "mimeType": "image/png", "buffer": content}
    if is_firefox(page):  # Its file dialog would stay open, and keep the focus.
        expect(button(page, by)).to_be_visible()
        return page.locator("#files").set_input_files(upload)
    with page.expect_file_chooser() as chooser:
        button(page, by).press("Enter")
    return chooser.value.set_files(upload)


def enter(field, text):
    """Key by key, as Firefox takes a filled field for an unchanged one."""
    field.select_text()
    field.press_sequentially(text)
    field.press("Enter")


def view(site, slide, **place):
    return f"{site}/#view?{urlencode({'slide': slide, **place})}"


def first_hit_is(page, slide, x, y):
    address = urlencode({"slide": slide, "at": f"{x},{y},224", "hit": 1})
    expect(page.locator(HITS).first).to_have_attribute("href", f"#view?{address}")


def drag(page, start, end, *, phone):
    if phone:
        session = page.context.new_cdp_session(page)
        points = [[{"x": x, "y": y}] for x, y in np.linspace(start, end, 5).tolist()]
        kinds = ["touchStart", *["touchMove"] * 4, "touchEnd"]
        for kind, touching in zip(kinds, [*points, []], strict=True):
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": touching})
    else:
        page.mouse.move(*map(float, start))
        page.mouse.down()
        page.mouse.move(*map(float, end), steps=4)
        page.mouse.up()


def rectangle(page, selector):
    """The corner and the size of an element on the screen."""
    box = page.locator(selector).bounding_box()
    return np.array([box["x"], box["y"]]), np.array([box["width"], box["height"]])


def outlined_place(page):
    expect(page.locator("path.place")).to_be_visible()
    box = page.locator("path.place").evaluate("path => path.getBoundingClientRect().toJSON()")
    return np.array([box["x"], box["y"]]), box["width"]


def likeness(screenshot, pixels):
    """The correlation of two pictures, seen coarsely and without their edges."""
    pair = [resize(it, 32, 32)[2:-2, 2:-2].ravel() for it in (load_image(screenshot), pixels)]
    return np.corrcoef(pair)[0, 1]


def fits_the_screen(page):
    return page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def tab_to(page, selector):
    for _ in range(60):
        page.keyboard.press("Tab")
        if page.evaluate("selector => document.activeElement.matches(selector)", selector):
            return
    pytest.fail(f"Tab does not reach {selector}")
