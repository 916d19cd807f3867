"""A pruned rollout's mask, in the read routes and in a real Chromium."""

import io
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from playwright.sync_api import expect, sync_playwright

from rollbook.api.app import create_app
from rollbook_core.types import Grid, MediaItem, Pruning
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.service.browsing.test_viewer import QUIET
from tests.support.records import Played, trajectory
from tests.support.showcase import needed, serving


@pytest.fixture
def app(tmp_path):
    """One group on a white picture of two tiles. The third token is the first of line two."""
    with Store(StoreSettings(), tmp_path, create=True) as store, ExitStack() as stack:
        store.backend.prepare()
        played = Played(stack, store, StalenessBudget(1, 0, 9))
        Image.new("RGB", (128, 64), "white").save(png := io.BytesIO(), "PNG")
        picture = MediaItem(played.run.media.put(png.getvalue()), (128, 64), (128, 64), 0)
        mask = Pruning(np.isin(range(8), [2, 5]), (Grid(picture.digest, 4, 2, 2),), "predictor")
        plain = trajectory(pictures=(picture,))
        rollout = replace(plain, rows=(replace(plain.rows[0], pruning=mask),))
        played.sampler.submit({work.lease: [rollout] * 2 for work in played.claim()})
        yield create_app(store)


def test_a_rollouts_mask_is_served_line_by_line(app):
    with TestClient(app, base_url="http://127.0.0.1") as client:
        mask = client.get("/v1/runs/run/trajectories/1").json()["pruning"]
    [grid] = mask["grids"]
    assert (mask["source"], grid["columns"], grid["rows"], grid["kept"]) == (
        "predictor",
        4,
        2,
        [3, 4],
    )


@pytest.mark.cluster
def test_the_viewer_dims_the_picture_except_where_tokens_were_kept(app):
    chromium, faults = needed("chromium"), []
    with serving(app) as address, sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.on("pageerror", faults.append)
        for path, heading in (("trajectories/1", "Trajectory 1"), ("groups/1", "Group 1")):
            page.goto(f"http://{address}/#/runs/run/{path}")
            expect(page.locator("h1")).to_contain_text(heading)
            expect(page.locator("figcaption").first).to_have_text("2 of 8 tokens, by the predictor")
            frame = page.locator(".frame:has(.mask)")
            expect(frame.locator("img")).to_have_js_property("naturalWidth", 128)
            seen = Image.open(io.BytesIO(frame.screenshot())).convert("L").resize((4, 2), 0)
            assert np.flatnonzero(np.array(seen) > 200).tolist() == [3, 4]
    assert faults == []
