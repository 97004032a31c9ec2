"""One small interface to a tab of Debian's Chromium or Firefox, with real mouse and keyboard events.

Playwright drives Chromium. It cannot drive a stock Firefox, so that is driven through WebDriver BiDi directly.
"""

import itertools
import json
import shutil
import subprocess
import time
from contextlib import contextmanager, suppress

from support import require_tool

TIMEOUT_S = 30
# The WebDriver code points of the keys that the tests press.
KEY_CODES = {"Tab": "\ue004", "Enter": "\ue007", "Control": "\ue009", "Space": " ", "Backspace": "\ue003"}
# Firefox applies further preferences for automation by itself, which turn off its updates and telemetry.
FIREFOX_PREFERENCES = {
    "network.dns.disabled": True,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "browser.download.folderList": 2,
    "browser.download.alwaysOpenPanel": False,
}


def wait_until(condition):
    """Poll `condition` until its result is true, and return that result."""
    deadline = time.monotonic() + TIMEOUT_S
    while not (result := condition()):
        assert time.monotonic() < deadline, f"the condition was still false after {TIMEOUT_S} s"
        time.sleep(0.02)
    return result


class ChromiumTab:
    def __init__(self, context):
        self.page = context.new_page()

    def navigate(self, url):
        self.page.goto(url)

    def activate(self):
        self.page.bring_to_front()

    def evaluate(self, expression):
        return self.page.evaluate(expression)

    def click_at(self, x, y, click_count):
        self.page.mouse.click(x, y, click_count=click_count)

    def type_text(self, text):
        self.page.keyboard.type(text)

    def press_keys(self, *keys):
        self.page.keyboard.press("+".join(keys))

    def capture_download(self, trigger):
        with self.page.expect_download() as download:
            trigger()
        return download.value.path()


@contextmanager
def launch_chromium(_directory):
    """Yield a function that opens a tab. Playwright's default arguments turn off background networking."""
    require_tool(executable := shutil.which("chromium"), "chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=executable).new_context(offline=True)
        context.on("weberror", (errors := []).append)
        yield lambda: ChromiumTab(context)
        assert not [error.error for error in errors]


class FirefoxTab:
    def __init__(self, send_command, download_directory):
        self._send_command, self._download_directory = send_command, download_directory
        self.context = send_command("browsingContext.create", type="tab")["context"]

    def navigate(self, url):
        self._send_command("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def activate(self):
        self._send_command("browsingContext.activate", context=self.context)

    def evaluate(self, expression):
        expression = f"Promise.resolve({expression}).then((value) => JSON.stringify(value ?? null))"
        reply = self._send_command(
            "script.evaluate", expression=expression, target={"context": self.context}, awaitPromise=True
        )
        assert reply["type"] == "success", reply
        return json.loads(reply["result"]["value"])

    def _perform_actions(self, device, actions):
        source = {"type": device, "id": device, "actions": actions}
        self._send_command("input.performActions", context=self.context, actions=[source])
        self._send_command("input.releaseActions", context=self.context)

    def click_at(self, x, y, click_count):
        click = [{"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        self._perform_actions("pointer", [{"type": "pointerMove", "x": x, "y": y}, *click * click_count])

    def type_text(self, text):
        self._perform_actions("key", [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")])

    def press_keys(self, *keys):
        actions = [{"type": kind, "value": KEY_CODES.get(key, key)} for kind in ("keyDown", "keyUp") for key in keys]
        self._perform_actions("key", actions)

    def capture_download(self, trigger):
        earlier = set(self._download_directory.iterdir())
        trigger()
        return wait_until(
            lambda: [x for x in set(self._download_directory.glob("*.csv")) - earlier if x.stat().st_size]
        )[0]


@contextmanager
def launch_firefox(directory):
    """Yield a function that opens a tab. The profile and the downloads go in `directory`."""
    require_tool(executable := shutil.which("firefox-esr"), "firefox-esr")
    from websockets.sync.client import connect

    (download_directory := directory / "downloads").mkdir()
    preferences = FIREFOX_PREFERENCES | {"browser.download.dir": str(download_directory)}
    lines = [f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in preferences.items()]
    (directory / "user.js").write_text("".join(lines))
    command = [executable, "--headless", "--no-remote", "--profile", directory, "--remote-debugging-port=0"]
    command_ids, errors = itertools.count(), []

    def read_address():
        with suppress(OSError, ValueError):
            return "ws://{ws_host}:{ws_port}/session".format_map(
                json.loads((directory / "WebDriverBiDiServer.json").read_text())
            )

    def send_command(method, **parameters):
        socket.send(json.dumps({"id": (command_id := next(command_ids)), "method": method, "params": parameters}))
        while (message := json.loads(socket.recv(TIMEOUT_S))).get("id") != command_id:
            if message["params"]["type"] == "javascript" and message["params"]["level"] == "error":
                errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            with connect(wait_until(read_address), proxy=None, max_size=None) as socket:
                send_command("session.new", capabilities={})
                send_command("session.subscribe", events=["log.entryAdded"])
                yield lambda: FirefoxTab(send_command, download_directory)
        finally:
            process.terminate()
    assert not errors
