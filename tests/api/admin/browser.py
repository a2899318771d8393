"""A headless Chromium that reaches nothing but loopback, and the status page as a user meets it there."""

import os
import shutil
from contextlib import contextmanager

import pytest
from selenium import webdriver
from selenium.common import StaleElementReferenceException
from selenium.webdriver.common.by import By
from selenium.webdriver.support.expected_conditions import staleness_of

from tests.server import wait_until

WIDTHS = [390, 1280]
_HEIGHT = 800
_PATIENCE_S = 60

# A chart's axes are drawn on a canvas, so this keeps the texts of each canvas's latest drawing.
_RECORD_CANVAS_TEXT = """
const context = CanvasRenderingContext2D.prototype;
const { clearRect, fillText } = context;
context.clearRect = function (...all) { this.canvas.texts = []; clearRect.apply(this, all); };
context.fillText = function (text, ...rest) { this.canvas.texts?.push(text); fillText.call(this, text, ...rest); };
"""
_OVERFLOWING = """
const isOutside = (element) => {
  const box = element.getBoundingClientRect();
  const card = element.parentElement.closest("section, dialog, body").getBoundingClientRect();
  return box.width && (box.left < card.left - 1 || box.right > Math.min(card.right, innerWidth) + 1);
};
return [...document.querySelectorAll("body *")].filter(isOutside).map((element) => element.outerHTML.slice(0, 80));
"""


@contextmanager
def chromium():
    binary, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (binary and driver):
        pytest.skip("needs chromium and chromedriver on PATH")
    options = webdriver.ChromeOptions()
    options.binary_location = binary
    quiet = "headless disable-gpu disable-quic no-first-run disable-background-networking disable-component-update"
    for flag in [*quiet.split(), "disable-sync", "host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]:
        options.add_argument(f"--{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        browser.execute_cdp_cmd("Page.addScriptToEvaluateOnNewDocument", {"source": _RECORD_CANVAS_TEXT})
        yield browser


class Page:
    def __init__(self, browser, url):
        self.browser = browser
        self.url = url
        self.run = browser.execute_script

    def resize(self, width):
        metrics = {"width": width, "height": _HEIGHT, "deviceScaleFactor": 1, "mobile": False}
        self.browser.execute_cdp_cmd("Emulation.setDeviceMetricsOverride", metrics)

    def open(self, key, view="runs"):
        """Loads the page afresh, in a tab that remembers nothing but this key."""
        self.browser.get(f"{self.url}/page/page.css")
        self.run("sessionStorage.clear(); if (arguments[0]) sessionStorage.setItem('key', arguments[0])", key)
        self.browser.get(f"{self.url}/#{view}")

    def until(self, condition):
        return wait_until(condition, _PATIENCE_S)

    def shown(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].filter((each) => each.checkVisibility())"
        return self.run(script, selector)

    def find(self, selector):
        return self.until(lambda: self.shown(selector))[0]

    def texts(self, selector):
        """Returns the text of each such element that is shown."""
        script = """return [...document.querySelectorAll(arguments[0])]
            .filter((each) => each.checkVisibility()).map((each) => each.textContent)"""
        return self.run(script, selector)

    def text(self, selector):
        return "".join(self.texts(selector))

    def column(self, table, title):
        return self.texts(f'{table} td[data-title="{title}"]')

    def click(self, selector):
        def has_clicked():
            try:
                element = self.find(selector)
                self.run("arguments[0].scrollIntoView({block: 'center'})", element)
                element.click()
            except StaleElementReferenceException:
                return False
            return True

        self.until(has_clicked)

    def confirm(self, selector):
        self.click(selector)
        self.browser.switch_to.alert.accept()

    def type(self, selector, text):
        field = self.find(selector)
        field.clear()
        field.send_keys(text)

    def choose(self, selector, value):
        self.find(selector).find_element(By.XPATH, f"option[@value='{value}' or text()='{value}']").click()

    def sign_in(self, key):
        field = self.find("#key")
        field.send_keys(key + "\n")
        self.until(lambda: staleness_of(field)(self.browser))

    def legend(self):
        """Returns the value that the chart of runs shows for each curve, and for "Step"."""
        script = """return [...document.querySelectorAll("#curves .u-series")]
            .map((row) => [...row.cells].map((cell) => cell.textContent))"""
        return dict(self.run(script))

    def axis_labels(self, chart):
        return self.run("return document.querySelector(arguments[0] + ' canvas')?.texts?.filter(Boolean) ?? []", chart)

    def box(self, selector):
        return self.run("return arguments[0].getBoundingClientRect().toJSON()", self.find(selector))

    def is_in_view(self, selector):
        box = self.box(selector)
        return box["top"] >= 0 and box["bottom"] <= _HEIGHT

    def has_focus(self, selector):
        return self.run("return document.activeElement.matches(arguments[0])", selector)

    def overflowing(self):
        """Returns the elements that stick out of their card or of the window."""
        return self.run(_OVERFLOWING)

    def script_errors(self):
        """Returns what the console has had since the last call, but for failed requests, which tests bring about."""
        return [entry["message"] for entry in self.browser.get_log("browser") if entry["source"] != "network"]
