"""Drives the dashboard in headless Chromium or Firefox. TANDEM_SCREENSHOTS may name a folder for pictures."""

import base64
import os
import shutil
from pathlib import Path

from selenium import webdriver
from selenium.webdriver import Keys

from support.servers.server import eventually

os.environ.update(SE_OFFLINE="true", SE_AVOID_STATS="true")  # Selenium Manager would otherwise call its servers.


def program(*names):
    path = next(filter(None, map(shutil.which, names)), None)
    assert path, f"install {names[0]}"
    return path


def chromium():
    options = webdriver.ChromeOptions()
    options.binary_location, options.enable_bidi = program("chromium"), True
    options.add_argument("--headless")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1, EXCLUDE localhost")
    for flag in ("quic", "background-networking", "component-update", "sync"):
        options.add_argument(f"--disable-{flag}")
    if os.geteuid() == 0:
        options.add_argument("--no-sandbox")
    return webdriver.Chrome(options, webdriver.ChromeService(program("chromedriver")))


def firefox():
    options = webdriver.FirefoxOptions()
    options.binary_location, options.enable_bidi = program("firefox-esr", "firefox"), True
    options.add_argument("--headless")
    options.set_preference("network.dns.disabled", True)  # Firefox then reaches none of its makers' servers.
    for service in ("network.captive-portal-service", "network.connectivity-service", "toolkit.telemetry"):
        options.set_preference(f"{service}.enabled", False)
    return webdriver.Firefox(options, webdriver.FirefoxService(program("geckodriver")))


class Page:
    def __init__(self, driver):
        self.driver = driver

    def resize(self, width, height):
        size = {"width": width, "height": height}
        self.driver.browsing_context.set_viewport(context=self.driver.current_window_handle, viewport=size)

    def open(self, server, width=1280, height=900):
        self.resize(width, height)
        self.driver.get(f"{server.url}/dashboard")
        eventually(lambda: self.texts("#models tr"), 60)

    def run(self, script, *arguments):
        return self.driver.execute_script(script, *arguments)

    def find(self, selector):
        return self.driver.find_element("css selector", selector)

    def texts(self, selector):
        return self.run("return [...document.querySelectorAll(arguments[0])].map(each => each.textContent)", selector)

    def shows(self, selector, text):
        eventually(lambda: any(text in each for each in self.texts(selector)), 60)

    @property
    def draft(self):
        return self.find("#message").get_property("value")

    def send(self, text):
        eventually(lambda: self.texts("#send") == ["Send"], 60)
        self.find("#message").send_keys(text, Keys.ENTER)

    def is_in_view(self, selector):
        """Whether a click on the middle of the last match would reach it."""
        script = """const node = [...document.querySelectorAll(arguments[0])].at(-1);
            const box = [...node.getClientRects()].at(-1);
            return node.contains(document.elementFromPoint(box.x + box.width / 2, box.y + box.height / 2))"""
        return self.run(script, selector)

    def paste(self, file, kind):
        """A headless browser's clipboard holds no files, so the event is made here."""
        script = """const data = new DataTransfer();
            const octets = Uint8Array.from(atob(arguments[0]), (each) => each.charCodeAt(0));
            data.items.add(new File([octets], "pasted", {type: arguments[1]}));
            const event = Object.defineProperty(new ClipboardEvent("paste"), "clipboardData", {value: data});
            document.getElementById("message").dispatchEvent(event)"""
        self.run(script, base64.b64encode(file).decode(), kind)

    def photograph(self, name):
        if folder := os.environ.get("TANDEM_SCREENSHOTS"):
            self.driver.save_screenshot(Path(folder, f"{self.driver.name}-{name}.png"))
