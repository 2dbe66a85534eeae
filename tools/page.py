"""Starts `gesso serve`, and drives its page in Chromium."""

import contextlib
import json
import shutil
import subprocess
from collections.abc import Callable, Iterator
from http.client import HTTPConnection
from pathlib import Path
from typing import Any
from urllib.parse import urlencode, urlsplit

from selenium import webdriver
from selenium.common.exceptions import NoSuchElementException, StaleElementReferenceException
from selenium.webdriver.common.keys import Keys
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait

from tools.programs import GESSO


class Server:
    def __init__(self, root: Path, *flags: str | Path) -> None:
        command = [GESSO, "serve", "--port", "0", "--root", root, *flags]
        self.process = subprocess.Popen([*map(str, command)], stdout=subprocess.PIPE, text=True)
        assert self.process.stdout
        self.address = self.process.stdout.readline().strip()
        self.port, self.token = urlsplit(self.address).port, self.address.split("=")[1]

    def request(
        self, route: str, body: Any = None, headers: dict[str, str] | None = None, **query: Any
    ) -> tuple[int, Any]:
        """With a body, which is bytes or becomes JSON, it is a POST."""
        with contextlib.closing(HTTPConnection("127.0.0.1", self.port, timeout=300)) as connection:
            sent = body if body is None or isinstance(body, bytes) else json.dumps(body, default=str)
            own = {"Authorization": f"Bearer {self.token}"} | (headers or {})
            connection.request("GET" if body is None else "POST", f"{route}?{urlencode(query)}", sent, own)
            response = connection.getresponse()
            is_json = response.getheader("Content-Type") == "application/json"
            return response.status, json.load(response) if is_json else response.read()

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


def find_chromium() -> tuple[str, str] | None:
    browser, driver = shutil.which("chromium"), shutil.which("chromedriver")
    return (browser, driver) if browser and driver else None


class Page:
    def __init__(self, driver: Any) -> None:
        self.driver = driver

    def until(self, condition: Callable[[], Any]) -> Any:
        ignored = (NoSuchElementException, StaleElementReferenceException)
        return WebDriverWait(self.driver, 90, 0.02, ignored).until(lambda _: condition())

    def all(self, selector: str) -> Any:
        return self.driver.find_elements("css selector", selector)

    def find(self, selector: str, words: str = "") -> Any:
        """Waits for an element that shows these words."""
        return self.until(lambda: next((one for one in self.all(selector) if not words or words in one.text), None))

    def press(self, label: str) -> None:
        """By keyboard, once it is enabled."""
        path = f"(//button[not(@disabled)] | //a | //summary)[starts-with(normalize-space(), '{label}')]"
        self.until(lambda: self.driver.find_element("xpath", path).send_keys(Keys.ENTER) or True)

    def fill(self, settings: dict[str, Any]) -> None:
        for key, value in settings.items():
            control = self.find(f"[id='{key}']")
            if not control.is_displayed():
                control.find_element("xpath", "ancestor::details/summary").send_keys(Keys.ENTER)
            if control.tag_name == "select":
                Select(control).select_by_value(value)
            else:
                control.send_keys(Keys.CONTROL, "a", Keys.NULL, str(value))


@contextlib.contextmanager
def open_browser(downloads: Path) -> Iterator[Page]:
    programs = find_chromium()
    if not programs:
        raise FileNotFoundError("Install Debian's chromium and chromium-driver.")
    options = webdriver.ChromeOptions()
    options.binary_location = programs[0]
    for flag in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--window-size=1366,900",
    ):
        options.add_argument(flag)
    options.add_experimental_option("prefs", {"download.default_directory": str(downloads)})
    options.set_capability("goog:loggingPrefs", {"browser": "SEVERE"})
    with webdriver.Chrome(options, webdriver.ChromeService(programs[1])) as driver:
        yield Page(driver)
