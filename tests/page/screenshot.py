"""Retakes docs/page.png: `python -m tests.page.screenshot`."""

import re
import tempfile

from playwright.sync_api import sync_playwright

from tests.page.visit import Visit
from tests.support.processes import onceward_serve
from tests.support.programs import ROOT, find

with (
    tempfile.TemporaryDirectory() as folder,
    onceward_serve("--db", f"sqlite:///{folder}/page.db") as server,
    sync_playwright() as playwright,
):
    browser = playwright.chromium.launch(executable_path=find("chromium"), args=["--disable-lcd-text"])
    user = Visit(browser.new_page(viewport={"width": 1200, "height": 1104}), server.url, tenant=None)
    user.connect(re.search(r"API key: (\S+)", server.output)[1])
    user.press("Compare all four")
    user.page.get_by_role("heading", level=1).click()
    user.page.screenshot(path=ROOT / "docs/page.png")
