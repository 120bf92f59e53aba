"""The console, in headless Chromium."""

import re
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import numpy as np
import pytest
from playwright.sync_api import expect

from penchant import Model
from support.browsers import chromium
from support.servers import PENCHANT, Server, eventually

PATIENCE_MS = 60_000
MARKUP = '<img src=x onerror="document.title=1"><b>&amp;'
ODD_USER = "../" + MARKUP
WRITE = re.compile("/v1/(events|impressions)")
PHONE = {"viewport": {"width": 390, "height": 780}, "has_touch": True, "is_mobile": True}

expect.set_options(timeout=PATIENCE_MS)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    with Server(None, tmp_path_factory.mktemp("demo"), command=(*PENCHANT, "demo")) as server:
        yield server


@pytest.fixture(scope="module")
def live(models, tmp_path_factory):
    """A server with keys, whose work limit lets R-TCN rank the catalogue, but not DIEN."""
    dien = Model.load(models / "dien", engine="onnx")
    limit = dien.work(dien.rule.length, None) - 1
    keys = {"PENCHANT_API_KEYS": "full", "PENCHANT_SCORING_KEYS": "scoring"}
    with Server(
        models,
        tmp_path_factory.mktemp("live"),
        env=keys,
        max_rank_work=limit,
        shortlist=0,
        poll_interval=0.05,
    ) as server:
        server.http.headers["Authorization"] = "Bearer full"
        server.post("/v1/items", items=[{"item_id": MARKUP, "title": f"A {MARKUP}", "category": MARKUP}])
        events = [{"user_id": user, "item_id": MARKUP, "behavior": MARKUP} for user in ("..", ODD_USER, "u1")]
        server.post("/v1/events", events=events)
        eventually(
            lambda: all(model["items"] == 201 for model in server.http.get("/v1/models").json()["models"])
        )
        yield server


@contextmanager
def console(browser, server, key=None, **options):
    """The page, which must raise no error, break no rule of its policy and ask nothing of another server."""
    with browser.new_context(**options) as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE_MS)
        page.on("pageerror", lambda error: faults.append(error))
        page.on("console", lambda message: "Failed to load" in message.text or faults.append(message.text))
        page.on("request", lambda request: request.url.startswith(server.url) or faults.append(request.url))
        page.goto(server.url)
        if key:
            unlock(page, key)
        yield page
        assert faults == []


def unlock(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def pick(page, user):
    expect(page.locator("#console")).to_have_attribute("aria-busy", "false")
    page.get_by_label("User", exact=True).fill(user)
    page.keyboard.press("Enter")
    expect(page.locator("#console")).to_have_attribute("aria-busy", "false")


def card(page, model):
    return page.get_by_role("region", name=model, exact=True)


def titles(server, item_ids):
    return [item["title"] for item in server.post("/console/labels", item_ids=item_ids)["items"]]


def stored(server, user):
    return [event["item_id"] for event in server.post("/console/history", user_id=user)["events"]]


def weights_shown(page):
    rows = page.locator("#events li").evaluate_all(
        "rows => rows.map(r => [r.children[1].innerText, r.lastChild.innerText])"
    )
    return sorted((title, float(weight)) for title, weight in rows if weight)


def weights_of(server, reply, place):
    """They drift a little between requests, as the events age."""
    weights = zip(titles(server, reply["history"]), reply["contributions"][place]["history"], strict=True)
    return [(title, pytest.approx(weight, abs=0.01)) for title, weight in sorted(weights)]


def centre(locator):
    locator.scroll_into_view_if_needed()
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def writes_from(page):
    writes = []
    page.on("request", lambda request: WRITE.search(request.url) and writes.append(request))
    return writes


def hold(page, path):
    """Requests to this path get no reply until the test continues them."""
    held = []
    page.route(f"**/{path}", lambda route: held.append(route))
    return held


def test_it_shows_the_history_and_what_each_model_answers(browser, demo):
    with console(browser, demo) as page:
        history = stored(demo, "shopper-01")
        expect(page.locator("#events .name")).to_have_text(titles(demo, history[::-1]))
        for model in ("rtcn", "dien"):
            reply = demo.post("/v1/rank", user_id="shopper-01", model=model, explain=True)
            expect(card(page, model).locator(".name")).to_have_text(titles(demo, reply["items"]))
            expect(card(page, model).locator("dt")).to_have_text(
                ["queue", "history", "encode", "score", "total ms"]
            )
            assert float(card(page, model).locator("dd").last.inner_text()) > 0

            second, weights = card(page, model).locator("li").nth(1), reply["contributions"][1]["history"]
            cells = second.locator(".cell")
            heats = cells.evaluate_all("cells => cells.map(c => +c.style.getPropertyValue('--heat'))")
            assert np.argmax(heats) == np.argmax(np.abs(weights))
            second.hover()
            expect(page.locator("#history")).to_contain_text("Log-odds added to")
            assert weights_shown(page) == weights_of(demo, reply, 1)


def test_the_panel_leads_with_the_reasons_and_labels_estimates(browser, demo):
    reply = demo.post("/v1/rank", user_id="shopper-16", model="dien", k=1, explain=True)
    [reasons] = reply["contributions"]
    strongest = [reply["history"][step] for step in np.argsort(reasons["history"])[:-4:-1]]
    with console(browser, demo) as page:
        pick(page, "shopper-16")
        card(page, "dien").get_by_role("button", name="Inspect").first.click()
        expect(page.locator(".raised .name")).to_have_text(titles(demo, strongest))
        assert float(page.locator(".parts dd").first.inner_text()) == pytest.approx(
            max(reasons["parts"].values()), abs=0.01
        )
        expect(page.get_by_title("user_rate", exact=True).locator("dt")).to_have_text("click rate, estimated")


def test_in_the_demo_a_click_is_recorded_and_ranked_again_by_keyboard_too(browser, demo):
    with console(browser, demo) as page:
        pick(page, "newcomer")
        expect(page.locator("#events")).to_contain_text("No events yet")
        page.locator(".offer").first.click()
        expect(page.locator("#events .name")).to_have_count(1)
        best = card(page, "dien").locator(".item").first
        title = best.locator(".name").inner_text()
        page.locator("#events").focus()
        page.keyboard.press("Tab")
        page.keyboard.press("Enter")
        expect(page.get_by_role("status")).to_contain_text(f"Recorded {title}")
        expect(best).to_be_focused()
        expect(best.locator(".name")).not_to_have_text(title)
        assert titles(demo, stored(demo, "newcomer"))[1:] == [title]
        page.get_by_role("button", name="Next user").click()
        expect(page.get_by_label("User", exact=True)).to_have_value("shopper-01")


def test_a_filter_narrows_every_ranking_and_a_wrong_one_is_explained(browser, demo):
    demo.post(
        "/v1/items",
        items=[{"item_id": item, "size": size} for item, size in (("classic-tent", 0), ("vintage-easel", 9))],
    )
    eventually(
        lambda: all(
            demo.http.post(
                "/v1/rank", json={"user_id": "u", "model": model, "filter": {"size": 9}}
            ).is_success
            for model in ("dien", "rtcn")
        )
    )
    with console(browser, demo) as page:
        pick(page, "filterer")

        def apply(attribute, values):
            page.get_by_label("Filter by attribute").fill(attribute)
            page.get_by_label("Filter values").fill(values)
            page.keyboard.press("Enter")

        apply("category", "Coffee|Games")
        expect(page.locator(".item .detail")).to_have_text([re.compile("Coffee|Games")] * 20)
        apply("size", "..0")
        expect(page.locator(".item .name")).to_have_text(["Classic Tent"] * 2)
        apply("size", "3..4")
        page.reload()
        expect(card(page, "dien")).to_contain_text("No item is left that matches the filter size = 3..4")
        expect(page.get_by_label("Filter values")).to_have_value("3..4")
        apply("colour", "red")
        expect(card(page, "dien")).to_contain_text("filter.colour: no item has")
        apply("colour", "")
        expect(page.locator(".item")).to_have_count(20)


@pytest.mark.parametrize(("user", "options"), [("shopper-09", {}), ("shopper-10", PHONE)])
def test_an_item_shows_its_signals_and_companions_and_falls_when_passed_over(browser, demo, user, options):
    ranking = demo.post("/v1/rank", user_id=user, k=1)
    similar = demo.post("/v1/similar", item_ids=ranking["items"], k=6)["items"]
    with console(browser, demo, **options) as page:
        pick(page, user)
        inspector, writes = page.locator("#inspector"), writes_from(page)
        card(page, "dien").get_by_role("button", name="Inspect").first.click()
        expect(inspector.locator("h2")).to_be_in_viewport()
        expect(inspector.locator(".offer")).to_have_text(titles(demo, similar))
        for times in ("1", "2"):
            page.get_by_role("button", name="Record an impression").press("Enter")
            expect(inspector.get_by_title("pair_shown", exact=True).locator("dd")).to_have_text(times)
        scores = list(map(float, re.findall(r"0\.\d+", inspector.locator(".trail").inner_text())))
        assert (
            scores[0] == pytest.approx(ranking["scores"][0], abs=1e-3) and scores[0] > scores[1] > scores[2]
        )
        assert len(writes) == 2 and page.evaluate("document.documentElement.scrollWidth <= innerWidth")
        pick(page, "another")
        expect(inspector).to_be_hidden()


def test_weights_a_cap_and_diversity_arrange_the_page_and_each_goal_is_shown(browser, demo):
    rules = {"weights": {"click": 0.5, "buy": "price"}, "cap": {"category": 3}, "diversity": 0.2}
    plain, arranged = (demo.post("/v1/rank", user_id="shopper-17", **more) for more in ({}, rules))
    assert plain["items"] != arranged["items"]
    with console(browser, demo) as page:
        pick(page, "shopper-17")
        dien = card(page, "dien")
        for label, text in (
            ("Weights", "click=0.5, buy = price"),
            ("Cap", "category=3"),
            ("Diversity", "0.2"),
        ):
            page.get_by_label(label).fill(text)
        page.keyboard.press("Enter")
        page.reload()
        expect(dien.locator(".name")).to_have_text(titles(demo, arranged["items"]))
        shown = dict(text.split() for text in dien.locator("li").first.locator(".goal").all_inner_texts())
        expected = {"worth": arranged["values"][0], "buy": arranged["goals"]["buy"][0]}
        assert {name: float(text) for name, text in shown.items()} == pytest.approx(expected, rel=0.05)
        page.get_by_label("Weights").fill("like=2")
        page.keyboard.press("Enter")
        expect(dien).to_contain_text("weights.like: dien predicts only click, buy")


def test_models_stand_side_by_side_or_stacked_and_follow_the_colour_scheme(browser, demo):
    with console(browser, demo) as page:
        for width, side_by_side in ((1280, True), (960, True), (340, False)):
            page.set_viewport_size({"width": width, "height": 800})
            dien, rtcn = (card(page, model).bounding_box() for model in ("dien", "rtcn"))
            assert (dien["y"] == rtcn["y"]) == side_by_side
            assert page.evaluate("document.documentElement.scrollWidth") <= width
        light = page.locator("html").evaluate("root => getComputedStyle(root).backgroundColor")
        page.emulate_media(color_scheme="dark")
        expect(page.locator("html")).not_to_have_css("background-color", light)


def test_it_needs_a_key_that_may_read_histories(browser, live):
    with console(browser, live) as page:
        for key, problem in (("wrong", "This key was not accepted"), ("scoring", "may only score")):
            unlock(page, key)
            expect(page.locator("#unlock").get_by_role("alert")).to_contain_text(problem)
            expect(page.get_by_role("alert")).to_have_count(1)
            expect(page.locator("#console")).to_be_hidden()
        unlock(page, "full")
        expect(card(page, "rtcn").locator(".item")).to_have_count(10)
        assert page.evaluate("localStorage.length + sessionStorage.length + document.cookie.length") == 0


@pytest.mark.parametrize(("key", "status"), [("", 401), ("Bearer scoring", 403)])
def test_its_data_routes_need_a_full_key(live, key, status):
    with live.client(headers={"Authorization": key}) as http:
        assert http.get("/console/start").status_code == status
        assert http.post("/console/history", json={"user_id": "u1"}).status_code == status
        assert http.post("/console/labels", json={"item_ids": ["i1"]}).status_code == status
        assert "default-src 'none'" in http.get("/").headers["content-security-policy"]
        assert http.get("/console/static/..%2F__init__.py").status_code == 404


def test_a_real_server_is_written_to_only_after_confirming(browser, live):
    with console(browser, live, "full") as page:
        pick(page, "careful")
        first = card(page, "rtcn").locator(".item").first
        first.click()
        page.keyboard.press("Enter")  # Cancel has the focus
        first.click()
        page.get_by_role("button", name="Record the event").press("Enter")
        expect(page.locator("#events .name")).to_have_count(1)
        first.click()
        page.keyboard.press("Escape")
        pick(page, "careful")
        assert len(stored(live, "careful")) == 1


# Some phones' browsers report each tap of a double-tap as a first click.
@pytest.mark.parametrize("second_count", [2, 1])
def test_a_double_click_does_not_confirm(browser, live, second_count):
    with console(browser, live, "full", viewport={"width": 390, "height": 1000}) as page:
        pick(page, "hasty")
        writes, dialog = writes_from(page), page.get_by_role("dialog")
        item = card(page, "rtcn").locator(".item").first
        item.press("Enter")
        x, y = centre(page.get_by_role("button", name="Record the event"))
        page.keyboard.press("Escape")
        page.evaluate("down => document.body.style.marginTop = `${down}px`", y - centre(item)[1])
        page.mouse.click(x, y)
        page.mouse.down(click_count=second_count)
        page.mouse.up(click_count=second_count)
        assert dialog.is_visible() and not writes

        page.wait_for_timeout(600)
        page.mouse.click(x, y)
        expect(page.locator("#events .name")).to_have_count(1)


def test_in_the_demo_a_double_click_records_one_item(browser, demo):
    with console(browser, demo) as page:
        pick(page, "doubler")
        writes = writes_from(page)
        card(page, "rtcn").locator(".item").first.click()
        expect(page.get_by_role("status")).to_contain_text("ranked again")
        page.mouse.down(click_count=2)
        page.mouse.up(click_count=2)
        pick(page, "doubler")
        assert len(writes) == len(stored(demo, "doubler")) == 1


@pytest.mark.parametrize("show", ["not pressed", "slow", "failing"])
def test_nothing_is_written_to_the_earlier_user(browser, demo, show):
    with console(browser, demo) as page:
        pick(page, "earlier")
        writes = writes_from(page)
        page.route("**/console/history", lambda route: show == "failing" and route.abort())
        page.get_by_label("User", exact=True).fill("later")
        if show != "not pressed":
            page.keyboard.press("Enter")
        if show == "failing":
            expect(page.get_by_role("alert")).to_contain_text("Could not show later")
        card(page, "rtcn").locator(".item").first.click()
        expect(page.get_by_role("alert")).to_contain_text("Nothing was recorded")
        expect(page.get_by_role("region", name="History of earlier")).to_be_visible()
        assert not writes


def test_reload_and_back_keep_the_user(browser, demo):
    with console(browser, demo) as page:
        for user in (ODD_USER, " shopper-03\t"):
            pick(page, user)
        page.reload()
        expect(page.get_by_label("User", exact=True)).to_have_value("shopper-03")
        expect(page.locator("#events .name")).to_have_text(titles(demo, stored(demo, "shopper-03")[::-1]))
        page.go_back()
        expect(page.locator("#history-title")).to_have_text(f"History of {ODD_USER}")
        expect(page.get_by_label("User", exact=True)).to_have_value(ODD_USER)


def test_a_save_whose_reply_is_lost_is_reported_in_view_and_stored_once(browser, demo):
    with console(browser, demo, **PHONE) as page:
        pick(page, "unsure")
        page.route("**/v1/events", lambda route: route.fetch() and route.abort(), times=1)
        offer = page.locator(".offer").last
        offer.tap()
        expect(page.get_by_role("alert")).to_contain_text("may not have been recorded")
        expect(page.get_by_role("alert")).to_be_in_viewport(ratio=1)
        page.get_by_role("button", name="Try again").press("Enter")
        expect(page.get_by_role("status")).to_contain_text("ranked again")
        assert len(stored(demo, "unsure")) == 1
        offer.press("Enter")
        expect(page.locator("#events .name")).to_have_count(2)


def test_an_item_that_is_chosen_again_after_a_failed_save_gets_a_new_time(browser, demo):
    with console(browser, demo) as page:
        pick(page, "returner")
        page.route("**/v1/events", lambda route: route.abort(), times=1)
        offers = page.locator(".offer")
        offers.first.press("Enter")
        page.get_by_role("button", name="Dismiss").press("Enter")
        for count, place in enumerate((1, 0), 1):
            offers.nth(place).press("Enter")
            expect(page.locator("#events .name")).to_have_count(count)
        expect(page.locator("#events .name").first).to_have_text(offers.first.inner_text())


def test_a_double_tap_on_close_and_a_held_key_write_no_more_than_was_meant(browser, demo):
    with console(browser, demo, **PHONE) as page:
        pick(page, "clumsy")
        writes = writes_from(page)
        card(page, "rtcn").get_by_role("button", name="Inspect").first.tap()
        x, y = centre(page.get_by_role("button", name="Close"))
        # Wherever the page settles after Close, an item lies under the finger.
        page.locator("#offers .offer").first.evaluate(
            """offer => document.addEventListener("click", () => {
                Object.assign(offer.style, {position: "fixed", inset: 0, maxWidth: "none", zIndex: 9})
            }, {once: true})"""
        )
        page.touchscreen.tap(x, y)
        page.touchscreen.tap(x, y)
        expect(page.locator("#inspector")).to_be_hidden()
        assert not writes

        card(page, "rtcn").locator(".item").first.focus()
        page.keyboard.down("Enter")
        expect(page.get_by_role("status")).to_contain_text("ranked again")
        page.keyboard.down("Enter")  # as the keyboard repeats it
        page.keyboard.up("Enter")
        pick(page, "clumsy")
        assert len(writes) == 1


def test_an_impression_goes_only_to_the_user_shown_and_is_stored_once(browser, demo):
    with console(browser, demo) as page:
        pick(page, "shopper-13")
        writes, record = writes_from(page), page.get_by_role("button", name="Record an impression")
        card(page, "dien").get_by_role("button", name="Inspect").first.click()
        page.get_by_label("User", exact=True).fill("shopper-14")
        record.press("Enter")
        expect(page.get_by_role("alert")).to_contain_text("Nothing was recorded")
        assert not writes

        page.get_by_label("User", exact=True).fill("shopper-13")
        page.route("**/v1/impressions", lambda route: route.fetch() and route.abort(), times=1)
        record.press("Enter")
        page.get_by_role("button", name="Try again").press("Enter")
        expect(page.get_by_title("pair_shown", exact=True).locator("dd")).to_have_text("1")


def test_a_click_while_a_ranking_loads_is_recorded(browser, demo):
    with console(browser, demo) as page:
        pick(page, "eager")
        hold(page, "console/history")
        for place in (0, 1):
            with page.expect_request("**/console/history", timeout=10_000):
                page.locator(".offer").nth(place).press("Enter")
        assert len(stored(demo, "eager")) == 2


def test_the_history_shows_the_inspected_items_weights_until_escape_closes_the_panel(browser, demo):
    reply = demo.post("/v1/rank", user_id="shopper-15", model="dien", explain=True)
    with console(browser, demo, viewport={"width": 1280, "height": 600}) as page:
        pick(page, "shopper-15")
        opener = card(page, "dien").get_by_role("button", name="Inspect").nth(1)
        opener.click()
        expect(page.locator("#inspector")).to_be_focused()
        card(page, "dien").locator("li").nth(7).hover()
        assert weights_shown(page) == weights_of(demo, reply, 1)
        page.keyboard.press("Escape")
        expect(page.locator("#inspector")).to_be_hidden()
        expect(opener).to_be_focused()


def test_the_api_page_fits_a_phone(browser, demo):
    with browser.new_context(**PHONE) as context:
        page = context.new_page()
        page.goto(f"{demo.url}/docs")
        assert page.evaluate("document.documentElement.clientWidth") == PHONE["viewport"]["width"]


def test_an_event_is_timed_by_the_servers_clock(browser, demo):
    with console(browser, demo) as page:
        page.clock.set_system_time("2001-01-01")
        pick(page, "shopper-04")
        page.locator(".offer").first.click()
        expect(page.get_by_role("status")).to_contain_text("Recorded")
        assert titles(demo, stored(demo, "shopper-04"))[-1] == page.locator(".offer").first.inner_text()


@pytest.mark.parametrize("path", ["v1/rank", "console/labels"])
def test_it_does_not_claim_a_ranking_that_failed(browser, demo, path):
    with console(browser, demo) as page:
        pick(page, path)
        page.route(f"**/{path}", lambda route: route.fulfill(status=503, json={"error": "at capacity"}))
        page.locator(".offer").first.click()
        expect(page.locator("main")).to_contain_text(
            re.compile("Recorded .*, but (ranking failed|could not)")
        )
        assert "ranked again" not in page.locator("main").inner_text()
        page.unroute_all()
        page.get_by_role("button", name=re.compile("(Rank|Try) again")).first.press("Enter")
        expect(page.get_by_role("status")).to_contain_text(re.compile("Click any item|ranked again"))
        assert len(stored(demo, path)) == 1


def test_tapping_a_strip_shows_its_weights_and_writes_nothing(browser, demo):
    reply = demo.post("/v1/rank", user_id="shopper-05", model="dien", explain=True)
    with console(browser, demo, **PHONE) as page:
        pick(page, "shopper-05")
        writes = writes_from(page)
        expect(page.locator("#history")).to_contain_text("tap a strip")
        for place in (1, 8):
            card(page, "dien").locator(".strip").nth(place).tap()
            assert weights_shown(page) == weights_of(demo, reply, place)
            expect(page.locator("#events")).to_be_in_viewport(ratio=0.9)
        assert not writes


def test_a_slow_reply_shows_loading_and_leaves_typing_alone(browser, demo):
    with console(browser, demo) as page:
        pick(page, "shopper-06")
        held = hold(page, "console/history")
        with page.expect_request("**/console/history"):
            page.get_by_role("button", name="Next user").click()
        expect(page.get_by_role("status")).to_contain_text("Loading")
        page.get_by_label("User", exact=True).fill("half-typ")
        held[0].continue_()
        expect(page.locator("#console")).to_have_attribute("aria-busy", "false")
        expect(page.get_by_label("User", exact=True)).to_have_value("half-typ")


def test_a_request_that_hangs_times_out_and_can_be_tried_again(browser, demo):
    with console(browser, demo) as page:
        pick(page, "shopper-06")
        page.clock.install()
        hold(page, "console/history")
        page.get_by_label("User", exact=True).fill("shopper-07")
        page.keyboard.press("Enter")
        page.clock.fast_forward(16_000)
        expect(page.get_by_role("alert")).to_contain_text("within 15 seconds")
        page.unroute_all()
        page.get_by_role("button", name="Try again").click()
        expect(page.locator("#history-title")).to_have_text("History of shopper-07")


def test_a_model_that_cannot_rank_the_catalogue_says_so_and_takes_candidates(browser, live):
    with console(browser, live, "full") as page:
        expect(card(page, "dien")).to_contain_text("cannot rank the whole catalogue of 201 items")
        page.get_by_role("button", name="Take them from rtcn").click()
        expect(card(page, "dien").locator(".item")).to_have_count(10)
        page.get_by_text("Rank given candidates").click()
        expect(card(page, "dien")).to_contain_text("cannot rank the whole catalogue")


def test_ids_and_titles_stay_text(browser, live):
    with console(browser, live, "full", viewport={"width": 340, "height": 800}) as page:
        for user in ("..", ODD_USER):
            pick(page, user)
            expect(page.locator("#events .name")).to_have_text([f"A {MARKUP}"])
        page.get_by_text("Rank given candidates").click()
        page.locator("#candidates").fill(f" {MARKUP} \n{MARKUP * 2}")
        page.get_by_role("button", name="Rank", exact=True).click()
        expect(card(page, "dien")).to_contain_text(MARKUP * 2)
        expect(card(page, "dien")).to_contain_text(f"A {MARKUP}")  # its id was pasted with spaces
        assert page.evaluate("document.documentElement.scrollWidth") <= 340
        card(page, "dien").get_by_role("button", name=f"Inspect A {MARKUP}").click()
        expect(page.locator("#inspector h2")).to_have_text(f"A {MARKUP}")
        expect(page.get_by_role("button", name="Record an impression")).to_have_count(0)
        card(page, "dien").locator(".item").first.click()
        expect(page.get_by_role("dialog")).to_contain_text(ODD_USER)
        assert page.locator("main img, main b, dialog img, dialog b").count() == 0


def test_it_says_when_the_server_is_gone(browser, demo):
    with console(browser, demo) as page:
        pick(page, "shopper-02")
        page.context.set_offline(True)
        page.get_by_role("button", name="Show").click()
        expect(page.get_by_role("alert")).to_contain_text("did not answer")


def test_a_foreign_page_cannot_infer_by_sending_no_content_type(browser, demo, tmp_path):
    refusals = demo.metric("penchant_refusals_total", reason="foreign_origin")
    listing = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), listing) as foreign, browser.new_context() as context:
        Thread(target=foreign.serve_forever, daemon=True).start()
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{foreign.server_port}/")
        send = "url => fetch(url, {method: 'POST', mode: 'no-cors', body: new Blob(['{}'])}).catch(String)"
        page.evaluate(send, f"{demo.url}/v2/models/dien/infer")
        foreign.shutdown()
    assert demo.metric("penchant_refusals_total", reason="foreign_origin") == refusals + 1
