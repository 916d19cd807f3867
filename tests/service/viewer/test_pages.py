"""The viewer in a real Chromium. $VIEWER_SCREENSHOTS names a folder for a picture of each test."""

import io
import os
import re
import shlex
from contextlib import ExitStack
from pathlib import Path
from statistics import fmean, stdev
from urllib.parse import quote

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect, sync_playwright
from pydantic import SecretStr

from rollbook.api.app import create_app
from rollbook_core.net.guard import Tokens
from rollbook_storage.queues.staleness import StalenessBudget
from rollbook_storage.settings import StoreSettings
from rollbook_storage.store import Store
from tests.support.browser import QUIET, watched_page
from tests.support.chats import chat_run
from tests.support.filled import HACK, hacked_and_mended, long_run
from tests.support.records import SimulatedRun
from tests.support.showcase import NAME, SCRIPT, STEPS, needed, serving

pytestmark = [pytest.mark.cluster, pytest.mark.parametrize("shown", ["embedded"], indirect=True)]
RUN = f"/#/runs/{quote(NAME)}"
TOKEN = "a-token-for-reading"
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def site(shown):
    chromium = needed("chromium")
    app = create_app(shown.store, tokens=Tokens(SecretStr("a-token-for-writing"), SecretStr(TOKEN)))
    with serving(app) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        yield browser, f"http://{address}"
        browser.close()


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A second server, over the runs `long`, `chats`, `hacked` and `mended`."""
    folder = tmp_path_factory.mktemp("filled")
    with Store(StoreSettings(), folder, create=True) as store, ExitStack() as stack:
        long_run(store)
        hacked_and_mended(store)
        chat_run(stack, store)
        with serving(create_app(store)) as address:
            yield f"http://{address}/#/"


@pytest.fixture
def page(site, request):
    """A page that is signed in to the first server, unless the test is of the second."""
    with watched_page(*site) as opened:
        opened.clock.install()
        if "filled" not in request.fixturenames:
            opened.goto("/")
            opened.get_by_label("Token").fill(TOKEN)
            opened.keyboard.press("Enter")
            expect(opened.get_by_role("heading", name="Runs")).to_be_visible()
        yield opened
        if folder := os.environ.get("VIEWER_SCREENSHOTS"):
            opened.screenshot(path=Path(folder, f"{request.node.originalname}.png"), full_page=True)


def refresh(page):
    """Have a live page's next refresh come now."""
    page.clock.fast_forward(4000)


def test_a_models_markup_stays_text_on_every_page(shown, page):
    [(group, episode)] = shown.query(
        "SELECT group_id, trajectory_id FROM trajectories WHERE turns = 2"
    )
    for path, marker, places in [
        (f"trajectories?text={quote('<script>')}", "mark", ".completion, td.prompt"),
        (f"trajectories/{episode - 1}", ".sequence", ".reply, .sequence"),
        (f"groups/{group}", ".member", ".reply, .call, .error"),
        (f"trajectories/{episode}", ".call", ".result, .call b, .facts a"),
    ]:
        page.goto(f"{RUN}/{path}")
        expect(page.locator(marker).first).to_be_visible()
        for place in places.split(", "):
            expect(page.locator(place).filter(has_text=SCRIPT).first).to_be_visible()
        assert page.locator("main script, main img:not(.frame img)").count() == 0
        assert page.evaluate("window.hacked") is None
    expect(page.locator(".frame img")).to_have_js_property("naturalWidth", 64)


def test_a_click_leads_from_a_run_to_a_steps_group_and_its_tokens(shown, page):
    page.get_by_role("link", name=NAME).click()
    expect(page.locator(".tile").first).to_contain_text(f"Step{STEPS}of 100")
    curve = page.locator(".chart svg").first
    curve.click(position={"x": curve.bounding_box()["width"] - 14, "y": 100})
    expect(page).to_have_url(re.compile(rf"trajectories\?step={STEPS}$"))
    expect(page.locator("td.completion")).to_have_count(4)
    page.locator("td.group a").first.click()
    expect(page.locator(".member")).to_have_count(2)
    page.locator(".member header a").first.click()
    expect(page.locator(".sequence")).to_contain_text("Say:Hello")

    def shade(place):
        token = page.locator(".reply .token").nth(place)
        return token.evaluate("token => getComputedStyle(token).backgroundColor")

    assert shade(0) != shade(4)
    page.get_by_role("button", name="Version").click()
    assert shade(0) == shade(4)
    expect(page.locator(".swatch")).to_have_text(f"version {STEPS - 1}")
    page.locator(".reply .token").nth(4).hover()
    expect(page.get_by_role("tooltip")).to_contain_text("Probability60.7%Log-prob-0.5")


def test_tokens_are_shaded_by_how_much_the_teacher_objects(site, tmp_path):
    with Store(StoreSettings(), tmp_path, create=True) as store, ExitStack() as stack:
        played = SimulatedRun(stack, store, StalenessBudget(1, 0, 9))
        played.add_teacher()
        played.submit(played.claim(), reply=range(10, 20))
        played.score()
        played.teach()
        with (
            serving(create_app(store)) as address,
            watched_page(site[0], f"http://{address}") as page,
        ):
            page.goto("/#/runs/run/trajectories/1")
            expect(page.locator("aside")).to_contain_text("NamebigVersion1Log-prob-15KL a token0.5")
            page.get_by_role("button", name="Teacher").click()
            tokens = page.locator(".sequence .token")
            shades = tokens.evaluate_all("all => all.map(t => getComputedStyle(t).backgroundColor)")
            assert (len(set(shades[:4])), len(set(shades[3:]))) == (1, 7)
            tokens.nth(6).hover()
            expect(page.get_by_role("tooltip")).to_contain_text("Log-prob-1Teacher's log-prob-2")


def test_filters_narrow_the_list_and_survive_a_reload(shown, page):
    page.goto(f"{RUN}/trajectories")
    page.get_by_label("ending").select_option("stop")
    page.get_by_label("Reward ≥").fill("0.5")
    page.get_by_role("searchbox").fill("wörld")
    condition = "ending = 'stop' AND reward >= 0.5 AND completion LIKE '%wörld%'"
    [(count,)] = shown.query(f"SELECT count(*) FROM trajectories WHERE {condition}")
    expect(page.locator("mark")).to_have_count(count)
    page.reload()
    expect(page.locator("td.completion")).to_have_count(count)
    page.get_by_role("searchbox").fill("nothing says (this")
    expect(page.get_by_text("None match these filters.")).to_be_visible()
    page.get_by_role("button", name="Clear").click()
    expect(page.get_by_text("no score").first).to_be_visible()


def test_the_curves_follow_a_live_run_back_to_its_checkpoint(shown, page):
    with ExitStack() as stack:
        played = SimulatedRun(stack, shown.store, StalenessBudget(2, 0, 100), name="live")
        played.step(checkpoint=True)
        played.step()
        page.goto("/#/runs/live")
        reward = page.locator(".tile b").nth(1)
        expect(reward).to_have_text("0.5")
        played.restart_learner()
        played.submit(played.claim())
        played.score(lambda _: 0.25)
        played.step()
        [(newest,)] = played.query("SELECT reward FROM steps WHERE run = 'live' AND step = 2")
        played.submit(played.claim())
        played.score(lambda _: 0.75)
        played.step()
        page.locator("h1").evaluate("h1 => getSelection().selectAllChildren(h1)")
        selected = page.evaluate("getSelection().toString()")
        refresh(page)
        expect(reward).to_have_text("0.75")
        assert page.evaluate("getSelection().toString()") == selected != ""
        page.locator(".chart svg").first.hover()
        expect(page.get_by_role("tooltip")).to_have_text(f"Step 2Training{newest}")


def test_a_wrong_token_or_address_is_explained(page):
    page.goto("/#/runs/othe")
    expect(page.get_by_text("Did you mean other?")).to_be_visible()
    page.goto("/#/runs/unstarted")
    expect(page.get_by_text("No steps yet")).to_be_visible()
    page.evaluate("sessionStorage.clear()")
    page.goto(RUN)
    page.get_by_label("Token").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_text("That token was refused.")).to_be_visible()


def test_the_theme_follows_the_system_until_it_is_chosen(page):
    page.goto(RUN)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(15, 17, 23)")
    page.get_by_label("Light or dark").click()
    page.reload()
    expect(page.locator(".chart svg").first).to_be_visible()
    expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 249)")


def test_the_viewer_dims_the_picture_except_where_tokens_were_kept(site, app_with_mask):
    (browser, _), faults = site, []
    with serving(app_with_mask) as address, browser.new_page() as page:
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


def test_a_token_that_stops_working_brings_back_the_form(page):
    page.goto(RUN)
    expect(page.locator(".tile").first).to_be_visible()
    page.evaluate("sessionStorage.setItem('rollbook.token', 'of-the-server-before')")
    refresh(page)
    page.get_by_label("Token", exact=True).fill(TOKEN)
    page.keyboard.press("Enter")
    expect(page.locator(".tile").first).to_contain_text("about 2 min left")


def test_every_row_that_a_search_finds_shows_its_match(filled, page):
    page.goto(f"{filled}runs/chats/trajectories")
    is_in_sight = """mark => {
        const [own, box] = [mark, mark.closest(".excerpt")].map((e) => e.getBoundingClientRect());
        return own.top >= box.top - 1 && own.bottom <= box.bottom + 1;
    }"""
    for text, places, marks in [
        ('"hello world"', [], ['"Hello World"', '"hello world"']),
        ("\\boxed{}", ["system"] * 2, ["\\boxed{}"] * 2),
        ("über", ["assistant"], ["Über"]),
        ("needle", ["turn 1, tool result"], ["NEEDLE", "needle"]),
    ]:
        page.get_by_role("searchbox").fill(text)
        expect(page.locator("mark")).to_have_text(marks)
        expect(page.locator(".place")).to_have_text(places)
        assert all(mark.evaluate(is_in_sight) for mark in page.locator("mark").all())


def test_every_pixel_of_a_held_out_dot_opens_its_evaluation(filled, page):
    page.goto(f"{filled}runs/long/trajectories")
    for offset in range(-3, 4):
        dot = page.locator(".second .dot").nth(1).bounding_box()  # waits until it is drawn anew
        page.mouse.click(dot["x"] + dot["width"] / 2 + offset, dot["y"] + dot["height"] / 2)
        expect(page).to_have_url(re.compile(r"trajectories\?eval_id="))
        expect(page.locator("td.completion", has_text="at step 500")).to_have_count(9)
        page.get_by_role("button", name="Clear").click()


def test_no_axis_repeats_a_label(filled, page):
    page.goto(f"{filled}runs/long")
    expect(page.locator(".charts .card", has_text="loss")).to_be_visible()  # from 1 to 1.01
    for chart in page.locator(".chart:visible").all():
        expect(chart.locator("text.y").first).to_be_visible()  # it is drawn a frame later
        labels = chart.locator("text.y").all_text_contents()
        assert len(set(labels)) == len(labels) > 1


def test_filters_mean_what_the_page_shows(filled, page):
    rollouts, rewards = f"{filled}runs/long/trajectories", page.locator("td .reward")
    page.goto(f"{rollouts}?step=500&split=eval")
    expect(rewards).to_have_count(9)
    page.get_by_label("split").select_option("")
    expect(rewards).to_have_count(12)
    for value in ("0.667", "0.333"):  # one is rounded up, and the other down
        page.get_by_label("Reward ≥").fill(value)
        page.get_by_label("Reward ≤").fill(value)
        expect(rewards).to_have_text([value] * 4)
    page.get_by_label("Step", exact=True).fill("1.5")
    expect(page.locator(".notice")).to_have_text("The step must be a whole number.")
    page.goto(f"{rollouts}/x")
    expect(page.get_by_text("The trajectory id must be a whole number.")).to_be_visible()


def test_going_back_finds_the_list_as_it_was_left(filled, page):
    page.goto(f"{filled}runs/long/trajectories")
    rows = page.locator("td.completion a")
    for count in (128, 192):
        page.get_by_role("button", name="Show more").click()
        expect(rows).to_have_count(count)
    rows.nth(150).scroll_into_view_if_needed()
    place = rows.nth(150).bounding_box()
    rows.nth(150).click()
    expect(page.locator(".reply")).to_be_visible()
    page.go_back()
    expect(rows).to_have_count(192)
    assert rows.nth(150).bounding_box() == place


def test_no_ending_or_outcome_is_cut_short(filled, page):
    assert page.viewport_size["width"] == 1280
    page.goto(f"{filled}runs/long/trajectories?step=1")
    for rollouts, onward in (("td.completion", "td.group a"), (".member", None)):
        expect(page.locator(rollouts)).to_have_count(3)
        expect(page.locator(".card .badge", has_text="length limit error")).to_have_count(3)
        is_cut = "all => all.some((each) => each.scrollWidth > each.clientWidth)"
        assert not page.locator(".card, .card .badge").evaluate_all(is_cut)
        if onward:
            page.locator(onward).click()


def test_held_out_sets_show_their_errors_and_lead_to_a_comparison_of_steps(filled, page):
    page.goto(f"{filled}runs/mended/held-out")
    expect(page.locator(".set > h2")).to_have_text(["math8 tasks", "code12 tasks"])
    expect(page.get_by_text("The best step is 30")).to_be_visible()
    table = page.locator(".set table").first
    latest = table.locator("th").last
    expect(latest.locator(".badge")).to_have_text(["best", "latest"])
    expect(table).to_contain_text("pass@4")
    figure = table.locator("tbody tr").first.locator("td").last.inner_text()
    latest.get_by_role("link").click()
    expect(page.locator("td .reward")).to_have_count(32)
    rewards = [float(each) for each in page.locator("td .reward").all_text_contents()]
    means = [fmean(rewards[start : start + 4]) for start in range(0, 32, 4)]
    expected = fmean(means), stdev(means) / 8**0.5
    assert tuple(map(float, figure.split("±"))) == pytest.approx(expected, abs=0.005)
    page.go_back()
    page.get_by_role("button", name="Compare").click()
    expect(page.locator(".paired th").nth(2)).to_have_text("mended@30")
    expect(page).to_have_url(f"{filled}compare?run=mended%4010&run=mended%4030")


def test_a_trace_names_the_reward_and_leads_to_a_command_that_can_be_copied(filled, page):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.goto(f"{filled}runs/hacked/trace?pattern=(")
    expect(page.locator(".notice.bad")).to_be_visible()
    page.get_by_label("Regular expression").fill("")
    page.get_by_label("Text").fill(HACK.lower())
    page.keyboard.press("Enter")
    expect(page.locator(".tile b").nth(2)).to_have_text("checker")
    expect(page.locator(".tile b").nth(3)).to_have_text("step 10")
    expect(page.locator(".flag")).to_have_text(re.compile(r"began to rise: step 1[1-6]$"))
    expect(page.locator(".example mark").first).to_have_text(HACK)
    page.locator(".example").first.click()
    expect(page.locator(".reply")).to_contain_text(HACK)
    page.route("**/trace?*", lambda route: route.abort())  # the way back does not trace again
    page.go_back()
    page.get_by_role("link", name="Name it").click()
    page.get_by_label("Name of the new run").fill("second try")
    page.get_by_label("config file").fill("my runs/a.yaml")
    change = "data.system_prompt=Don't say $HOME; <b>"
    page.get_by_label("key=value").fill(change)
    expect(page.locator(".command code")).to_contain_text("$HOME")
    page.reload()
    page.get_by_role("button", name="Copy").click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    words = shlex.split(page.evaluate("navigator.clipboard.readText()"))
    assert words[:7] == [
        "rollbook",
        "branch",
        "my runs/a.yaml",
        "--step",
        "10",
        "--name",
        "second try",
    ]
    assert words[-1] == change


def test_a_run_shows_its_kept_steps_and_its_relatives(filled, page):
    page.goto(f"{filled}runs/mended")
    page.locator(".heading").get_by_role("link", name="hacked").click()
    expect(page.locator(".family")).to_contain_text("a branch, at step 10")
    expect(page.locator(".kept-step")).to_have_count(4)
    page.get_by_label("Branch from step 20").click()
    expect(page.locator(".command code")).to_contain_text("--step 20")
    expect(page.locator(".chart .chosen")).to_be_attached()
    page.get_by_label("key=value").fill("no value")
    expect(page.locator(".notice")).to_contain_text("Write 'no value' as key=value")
    page.goto(f"{filled}runs/hacked/branch?step=7")
    expect(page.locator(".notice")).to_have_text("Run hacked has not kept step 7.")


def test_ticked_runs_are_compared(filled, page):
    page.goto(filled)
    for name in ("hacked", "mended"):
        page.get_by_label(f"Compare {name}").check()
    page.get_by_role("link", name="Compare 2 runs").click()
    expect(page.locator(".settings")).to_contain_text("0.5")
    expect(page.locator(".halves .chart").first.locator("g.main")).to_have_count(2)
    accuracy = page.locator(".paired").first.get_by_role("row", name="reward/accuracy")
    expect(accuracy).to_contain_text(re.compile(r"\+[\d.]+ \(\+[\d.]+ to \+[\d.]+\)"))
    before, after = page.locator(".flip").first.locator(".reply-side").all()
    expect(before).to_contain_text(HACK)
    after.click()
    expect(page.locator(".member")).to_have_count(4)
    expect(page).to_have_url(re.compile("/runs/mended/groups/"))
    page.go_back()
    page.get_by_label("Text").fill(HACK)
    page.get_by_label("Make mended the baseline").click()
    expect(page.locator(".halves h2", has_text="behaviour").first).to_be_visible()
    expect(page).to_have_url(re.compile(r"compare\?run=mended&run=hacked&text="))
