"""Headless Chromium, which can reach no host but this one."""

import json

import pytest

from tests.support.jobs import wait_until
from tests.support.needs import need_tool

_FLAGS = (
    "--headless",
    "--no-sandbox",  # which root needs
    "--enable-unsafe-swiftshader",  # WebGL without a GPU, for speedscope
    "--disable-dev-shm-usage",
    "--disable-background-networking",
    "--disable-component-update",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--window-size=1280,1600",
)


class Browser:
    def __init__(self):
        webdriver = pytest.importorskip("selenium.webdriver")
        options = webdriver.ChromeOptions()
        options.binary_location = need_tool("chromium")
        for flag in _FLAGS:
            options.add_argument(flag)
        options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
        self.driver = webdriver.Chrome(options, webdriver.ChromeService(need_tool("chromedriver")))

    def open(self, url):
        self.driver.get("about:blank")
        self.requests(), self.errors()
        self.driver.get(url)
        # Our own page unpacks its data after it has loaded.
        is_drawn = "return !document.getElementById('data') || 'ready' in document.body.dataset"
        wait_until(lambda: self.driver.execute_script(is_drawn), "the page to be drawn")
        self._await_drawing()

    def one(self, selector):
        return self.driver.find_element("css selector", selector)

    def all(self, selector):
        return self.driver.find_elements("css selector", selector)

    def texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map((node) => node.textContent)"
        return self.driver.execute_script(script, selector)

    def point_at(self, selector, across, y, click=False):
        """`across` is a share of the element's width, and `y` is pixels from its top."""
        self._await_drawing()
        script = "arguments[0].scrollIntoView(); return arguments[0].getBoundingClientRect().toJSON()"
        box = self.driver.execute_script(script, self.one(selector))
        at = {"x": box["left"] + across * box["width"], "y": box["top"] + y}
        self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", {"type": "mouseMoved", **at})
        for kind in ("mousePressed", "mouseReleased") if click else ():
            press = {"type": kind, "button": "left", "clickCount": 1}
            self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", press | at)

    def spot(self, selector, across=0.5, down=0.5):
        """A point of the element, by shares of its size. It is scrolled to only if it is out of sight."""
        script = (
            "arguments[0].scrollIntoView({block: 'nearest'}); return arguments[0].getBoundingClientRect()"
        )
        box = self.driver.execute_script(script, self.one(selector))
        return {"x": box["left"] + across * box["width"], "y": box["top"] + down * box["height"]}

    def mouse(self, kind, at, shift=False):
        """`kind` is Pressed, Moved (with the button down) or Released."""
        event = {"type": f"mouse{kind}", "button": "left", "clickCount": 1, "modifiers": 8 * shift}
        self.driver.execute_cdp_cmd("Input.dispatchMouseEvent", event | at)

    def drag(self, start, end, shift=False):
        for kind, at in (("Pressed", start), ("Moved", end), ("Released", end)):
            self.mouse(kind, at, shift)

    def touch(self, first, *others):
        """A tap, or with more points a swipe."""
        moves = [("touchMove", [at]) for at in others]
        for kind, points in [("touchStart", [first]), *moves, ("touchEnd", [])]:
            self.driver.execute_cdp_cmd("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})
        self._await_drawing()

    def _await_drawing(self):
        """Charts are drawn once they know their width, and then move what lies below them."""
        self.driver.execute_async_script("requestAnimationFrame(() => requestAnimationFrame(arguments[0]))")

    def requests(self):
        """The addresses asked for since the last call."""
        events = (json.loads(entry["message"])["message"] for entry in self.driver.get_log("performance"))
        urls = (e["params"]["request"]["url"] for e in events if e["method"] == "Network.requestWillBeSent")
        return [url for url in urls if not url.startswith("data:")]

    def errors(self):
        return [entry["message"] for entry in self.driver.get_log("browser")]
