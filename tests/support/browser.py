"""Chromium, kept from everything but loopback."""

from contextlib import contextmanager

QUIET = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]


@contextmanager
def watched_page(browser, address):
    """Yield a page on which no script may fail, and nothing may be fetched from elsewhere."""
    faults = []
    with browser.new_page(base_url=address) as page:
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "status of 4" in said.text or faults.append(said.text))
        page.on("request", lambda r: "http://127.0.0.1:" in r.url or faults.append(r.url))
        yield page
    assert faults == []
