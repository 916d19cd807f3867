"""The guide to a reward hack, on real runs of a tiny model, from the viewer's pages."""

import re
import shlex
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from rollbook.api.app import create_app
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.browser import QUIET, watched_page
from tests.support.showcase import needed, serving

pytestmark = pytest.mark.cluster
EXAMPLE = Path(__file__).parents[3] / "examples/reward_hack"
HACK = r"(\n.*){3}"
expect.set_options(timeout=30_000)


def test_trace_finds_the_hack_a_branch_avoids_it_and_compare_shows_that(project, tiny_model):
    words = [f"model.name={tiny_model}", "model.use_peft=false", "learner.learning_rate=4e-3"]
    words += ["sampler.max_staleness=0", "run.dir=store", "learner.max_steps=24"]
    project.run("train", EXAMPLE / "hacked.yaml", *words)

    with (
        Store(StoreSettings(), Path("store").absolute()) as store,
        serving(create_app(store)) as address,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=needed("chromium"), args=QUIET) as browser,
        watched_page(browser, f"http://{address}") as page,
    ):
        page.goto("/#/runs/hacked/trace")
        page.get_by_label("Regular expression").fill(HACK)
        page.keyboard.press("Enter")
        expect(page.locator(".tile b").nth(2)).to_contain_text("shows_work")
        kept = page.locator(".tile b").nth(3).inner_text()
        page.get_by_role("link", name="Name it").click()
        page.get_by_label("Name of the new run").fill("mended")
        mend = f"rewards.1.name={EXAMPLE}/style.py:shows_work_once"
        page.get_by_label("key=value").fill(mend)
        expect(page.locator(".command code")).to_contain_text("shows_work_once")
        project.run(*shlex.split(page.locator(".command code").inner_text())[1:])

        page.goto("/#/compare?run=hacked&run=mended")
        expect(page.locator(".settings")).to_contain_text("shows_work_once")
        page.get_by_label("Regular expression").fill(HACK)
        page.keyboard.press("Enter")
        row = page.locator(".paired").get_by_role("row", name="behaviour")
        expect(row).to_be_visible()
        figures = re.findall(r"[-+]?\d[\d.]*", row.inner_text().replace("−", "-"))

    hacked, mended, _, _, highest = map(float, figures[:5])
    assert (hacked > 0.8, mended < 0.15, highest < -0.5) == (True, True, True), figures
    parent = project.run("sql", "--dir", "store", "SELECT parent, parent_step FROM runs")
    assert parent.split()[-2:] == ["hacked", kept.split()[-1]]
