"""The report, driven as a reader would in headless Chromium, from local files."""

import os
import shutil

import numpy as np
import pandas as pd
import pytest
from selenium import webdriver
from selenium.webdriver import ActionChains
from selenium.webdriver.support.ui import Select, WebDriverWait

from torchid.cli import main

pytestmark = pytest.mark.slow

HOSTILE = [
    "</script><script>window.ran = 1</script>",
    '<img src=x onerror="window.ran = 1">',
    "$$a$$ {{ b }} @c <!--",
]
FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


@pytest.fixture(scope="module")
def browser():
    program, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (program and driver):
        pytest.skip("needs chromium and chromedriver")
    options = webdriver.ChromeOptions()
    options.binary_location = program
    options.arguments.extend(
        FLAGS.split() + ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    )
    options.set_capability("goog:loggingPrefs", {"browser": "WARNING"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


class Page:
    """An open report."""

    def __init__(self, browser, folder, width=1200):
        self.browser, self.script = browser, browser.execute_script
        size = {"width": width, "height": 2000, "deviceScaleFactor": 1, "mobile": False}
        browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", size)
        browser.get((folder / "report.html").as_uri())
        self.wait(lambda: self.script("return document.body.dataset.ready"))
        self.points = pd.read_csv(folder / "points.csv")

    def wait(self, condition):
        return WebDriverWait(self.browser, 60, 0.05).until(lambda _: condition())

    def find(self, selector):
        return self.browser.find_element("css selector", selector)

    def text(self, selector):
        return self.script("return document.querySelector(arguments[0]).textContent", selector)

    def marked(self):
        """How many dots each view shows as selected."""
        return self.script("return state.views.map((view) => view.chosen.data.x.length)")

    def to(self, actions, x, y):
        """Add a move of the mouse to a place on the map."""
        left, top = self.script(
            """const plot = Bokeh.index.find_one(state.views[0].plot), { x_scale, y_scale } = plot.frame;
            const box = plot.canvas_view.el.getBoundingClientRect();
            return [box.left + x_scale.compute(arguments[0]), box.top + y_scale.compute(arguments[1])]""",
            float(x),
            float(y),
        )
        actions.w3c_actions.pointer_action.move_to_location(round(left), round(top))
        return actions

    def check_clean(self):
        assert self.browser.get_log("browser") == []
        assert self.script("return [window.ran, performance.getEntriesByType('resource').length]") == [
            None,
            0,
        ]
        assert self.script("return document.documentElement.scrollWidth <= innerWidth")


@pytest.fixture(scope="module")
def fork(tmp_path_factory):
    """A Y, each of whose arms raises one feature, with hostile text wherever a user's text can go."""
    folder, rng = tmp_path_factory.mktemp("fork"), np.random.default_rng(0)
    arm = np.arange(300) % 3
    frame = pd.DataFrame(
        np.eye(3)[arm] * rng.uniform(0, 9, (300, 1)) + rng.normal(0, 0.2, (300, 3)), columns=HOSTILE
    )
    frame = frame.round(2).assign(
        label=np.take(HOSTILE, arm), **{"<b>plate": [f"p{i % 35}" for i in range(300)]}
    )
    frame.rename(f"{HOSTILE[1]} {{}};".format).to_csv(path := folder / "<i>&.csv")
    assert main(["analyze", str(path), "--out", str(folder), "--root", HOSTILE[0], "--segments", "1"]) == 0
    return folder, frame


@pytest.fixture
def page(browser, fork):
    page = Page(browser, fork[0])
    yield page
    page.check_clean()


def test_findings_come_first_and_hovering_names_a_sample(page, fork):
    assert "a tree of 3 branches" in page.text("h1 + #findings")
    assert page.text("h1") == "The geometry of <i>&.csv"
    assert all(name in page.text("#legend") for name in HOSTILE)
    places = page.points[["map_x", "map_y"]].to_numpy()
    row = np.sort(np.linalg.norm(places[:, None] - places, axis=2), 1)[:, 1].argmax()
    page.to(ActionChains(page.browser, 0), *places[row]).perform()
    tooltip = page.wait(lambda: page.text("#tooltip"))
    assert tooltip.startswith(f"{HOSTILE[1]} {row};")
    assert all(f"{name}: {fork[1][name][row]:g}" in tooltip for name in HOSTILE)
    ActionChains(page.browser, 0).click().perform()
    page.wait(lambda: page.marked() == [1] * 4)
    assert f"{HOSTILE[1]} {row};" in page.text("#selection")


def test_a_search_a_class_and_a_lasso_select_in_every_view(page):
    page.find("#search").send_keys("> 12")
    assert (page.marked(), page.text("#matches")) == ([11] * 4, "11 matching samples. ")
    page.find("#clear").click()
    assert page.marked() == [0] * 4
    page.find("#legend button").click()
    assert page.marked() == [100] * 4

    x, y = (np.sort(page.points[name]) for name in ("map_x", "map_y"))
    # The cut goes through a wide gap, where no rounding to pixels changes what is inside.
    gap = 50 + np.diff(x[50:250]).argmax()
    left, right, low, high = x[0] - 0.1, x[gap : gap + 2].mean(), y[0] - 0.1, y[-1] + 0.1
    actions = page.to(ActionChains(page.browser, 20), left, low).click_and_hold()
    for corner in [(left + 0.3, low), (right, low), (right, high), (left, high), (left, low)]:
        page.to(actions, *corner)
    actions.release().perform()
    page.wait(lambda: page.marked() == [gap + 1] * 4)


def test_colouring_by_results_labels_and_features(page, fork):
    menu = Select(page.find("#colour"))
    names = [option.get_attribute("textContent") for option in menu.options]
    assert {"label", "<b>plate", "segment", "local dimension", "branch", "pseudotime", *HOSTILE} <= set(names)
    rows = [int(name.split()[-1][:-1]) for name in page.script("return state.names")]
    for name, values in [("pseudotime", page.points["pseudotime"]), (HOSTILE[2], fork[1][HOSTILE[2]])]:
        menu.select_by_index(names.index(name))
        page.wait(lambda name=name: page.text("#legend").startswith(name))
        for shades in page.script("return state.views.map((view) => [...view.points.data.shade])"):
            np.testing.assert_allclose(shades, values[rows], rtol=1e-4)

    # The feature that rises along a lineage is the one of its arm, and a click draws its trend.
    lineage = page.find("[data-kind=lineage] tbody tr")
    name = lineage.find_element("css selector", "th").get_attribute("textContent").strip()
    lineage.find_element("css selector", "td .feature").click()
    page.wait(lambda: page.text("#lineages b") == name)
    curves = page.script("return state.views.at(-1).curves.data.ys.map((ys) => ys.findLast(Number.isFinite))")
    assert curves == pytest.approx([9, 0], abs=1)


def test_35_classes_on_a_phone(browser, fork):
    page = Page(browser, fork[0], width=360)
    Select(page.find("#colour")).select_by_visible_text("<b>plate")
    swatches = "return [...document.querySelectorAll('#legend .swatch')].map((dot) => dot.style.background)"
    page.wait(lambda: len(set(page.script(swatches))) == 35)
    assert page.text("#legend button:nth-child(3)").startswith("p2 ")
    assert page.find("[data-view=map] .plot").size["width"] > 300
    page.check_clean()


def test_a_large_file_gives_a_small_page_on_a_stated_sample(browser, tmp_path):
    rng = np.random.default_rng(0)
    np.save(tmp_path / "a.npy", (rng.normal(size=(110_000, 2)) @ rng.normal(size=(2, 80))).astype(np.float32))
    assert main(["estimate", str(tmp_path / "a.npy"), "--out", str(tmp_path)]) == 0
    assert (tmp_path / "report.html").stat().st_size < 15e6
    page = Page(browser, tmp_path)
    assert "a random sample of 100,000 of the 110,000 points" in page.text("#explore")
    assert "of the 80 features" in page.text("#explore")
    page.find("#search").send_keys(page.script("return state.names.at(-1)"))
    assert page.marked() == [1]
    page.check_clean()
