"""The page as a user meets it, in Chromium."""

from playwright.sync_api import expect

PATIENCE_MS = 60_000


class Visit:
    def __init__(self, page, url, tenant):
        self.page, self.url, self.tenant = page, url, tenant
        self.requests, self.errors = [], []
        page.set_default_timeout(PATIENCE_MS)
        page.on("request", lambda request: self.requests.append(request))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda message: self.errors.append(message.text))
        page.goto(url)

    def assert_well_behaved(self):
        """Chromium logs each 4xx, but also each breach of the content security policy."""
        assert [error for error in self.errors if not error.startswith("Failed to load resource")] == []
        assert all(request.url.startswith(f"{self.url}/") for request in self.requests)
        assert not any(self.tenant.api_key in request.url for request in self.requests)

    def wait(self):
        expect(self.page.locator("main")).to_have_attribute("aria-busy", "false", timeout=PATIENCE_MS)

    def press(self, name):
        self.page.get_by_role("button", name=name).click()
        self.wait()

    def connect(self, api_key=None):
        self.page.get_by_label("API key").fill(self.tenant.api_key if api_key is None else api_key)
        self.press("Connect")

    def choose(self, protection):
        self.page.get_by_role("radio", name=protection).check()

    def set_amount(self, amount):
        self.page.get_by_label("Amount").fill(str(amount))

    @property
    def notice(self):
        return "".join(self.page.get_by_role("alert").all_inner_texts())

    @property
    def run(self):
        return self.page.locator(".run[open]")

    @property
    def verdict(self):
        return self.run.locator(".headline").inner_text()

    @property
    def rows(self):
        return [" ".join(row.split()) for row in self.run.locator("li .row").all_inner_texts()]

    @property
    def comparison(self):
        return {
            card.get_by_role("heading", level=3).inner_text(): [
                text[1:] for text in card.locator("strong").all_inner_texts()
            ]
            for card in self.page.get_by_role("article").all()
        }
