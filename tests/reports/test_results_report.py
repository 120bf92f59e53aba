"""The page that `penchant results --out` writes."""

import json

from penchant.records.feedback import DAY
from penchant.records.history import Event, Impression
from support.browsers import chromium
from support.stores import BlockingStore

NOON = 1_772_366_400_000  # 2026-03-01
MARKUP = "z<b>new"


def write_report(penchant, url):
    """Of five days: the third has no traffic, and the fourth no clicks. One page's clock says 2020."""
    pages, events = [Impression("stray", 1_577_836_800_000, ["a"], model="old", test="t", arm="old")], []
    for day in (0, 1, 3, 4):
        for arm, every in (("old", 5), (MARKUP, 2)):
            for number in range(200):
                user, at = f"{arm}{day}-{number}", NOON + day * DAY
                pages.append(
                    Impression(user, at, ["a"], None, [0.2], model=arm, test="t", arm=arm, predicts="click")
                )
                events += [Event(user, at + 9, "a")] * (day != 3 and number % every == 0)
    with BlockingStore(url) as store:
        store.add(events, pages)
    assert penchant(f"results --store {url} --out report --goal-days 3").code == 0


def test_the_plots_have_dates_gaps_and_periods_without_clicks(penchant, tmp_path):
    write_report(penchant, "sqlite:///shop.db")
    report = json.loads((tmp_path / "report" / "report.json").read_text())
    plots = {
        part["name"]: part for section in report["sections"] for part in section["parts"] if "name" in part
    }
    noons = [(x[:10], y and round(y, 6)) for x, y in plots["calibration"]["series"]["old"] if "T12" in x]
    assert noons == [(f"2026-03-0{day + 1}", ratio) for day, ratio in enumerate((1, 1, None, 0, 1))]
    assert plots["calibration"]["reference"] == 1 and "Mar" in (tmp_path / "report" / "arms.svg").read_text()


def test_a_phone_shows_the_verdict_without_scrolling(penchant, tmp_path):
    write_report(penchant, "sqlite:///shop.db")
    with chromium() as browser:
        page = browser.new_page(viewport={"width": 360, "height": 600})
        page.goto((tmp_path / "report" / "report.html").as_uri())
        answer, box = page.locator("p").first.inner_text(), page.locator("p").first.bounding_box()
        width = page.evaluate("document.documentElement.scrollWidth")
    assert box["y"] + box["height"] < 600 and width <= 360
    for words in (f"{MARKUP} is better than old", "+150", "95%", "1,601 users", "2026-03-01", "2026-03-05"):
        assert words in answer


def test_the_report_gives_its_command_without_the_password(penchant, redis_url, tmp_path):
    write_report(penchant, redis_url.replace("redis://", "redis://default:secret@"))
    command = json.loads((tmp_path / "report" / "report.json").read_text())["command"]
    assert command == f"penchant results --out report --store {redis_url} --goal-days 3.0"
