import contextlib

import pytest
from playwright.sync_api import sync_playwright

from tests.ledger.served import Tenant, command, together
from tests.page.visit import Visit
from tests.support.processes import onceward_serve


# Not for the session: Playwright keeps an event loop running in this thread, which async tests cannot share.
@pytest.fixture(scope="module")
def browser(chromium):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    db = f"sqlite:///{tmp_path_factory.mktemp('page') / 'page.db'}"
    with onceward_serve("--db", db) as server:
        server.db = db
        yield server
        assert command("audit", "--db", db).returncode == 0


@pytest.fixture
def visit(browser, service):
    """`visit(A=500, B=200)` opens the page for a new tenant. It must raise no error, and stay local."""
    with contextlib.ExitStack() as stack:

        def start(*, db=service.db, url=service.url, connect=True, width=1200, **balances):
            (tenant,) = together([lambda: Tenant(db, url, **balances)])  # away from Playwright's loop
            stack.callback(tenant.close)
            context = stack.enter_context(browser.new_context(viewport={"width": width, "height": 900}))
            visit = Visit(context.new_page(), url, tenant)
            stack.callback(visit.assert_well_behaved)
            if connect:
                visit.connect()
            return visit

        yield start
