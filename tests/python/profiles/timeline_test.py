"""The map and the timeline of xfer analyze, in a browser."""

import json

import pytest
from jobs import LOADER, on_cpu, usual_work
from pages import open_tab, texts
from reporting import report_of
from selenium.webdriver import ActionChains
from selenium.webdriver.common.by import By
from selenium.webdriver.support.select import Select
from selenium.webdriver.support.wait import WebDriverWait
from traces import span

GUTTER = 72
MARKUP = "<img src=x onerror=alert(1)></script>"
LOADER_COLOUR, WAITING_COLOUR = [139, 92, 246], [229, 72, 77]


def write_job(folder, ranks, steps, work, slow_rank, slow_steps):
    """Steps of 2 ms. In some, one rank's loader takes 1 ms longer."""
    slow_work = [("user_annotation", LOADER, 1000, None), *work]
    traces = []
    for is_slow in (False, True):
        events = []
        for step in range(steps):
            own = slow_work if is_slow and step in slow_steps else work
            # A rank that waits for none does other work, to end with the rest.
            rest = [] if step in slow_steps else [("cpu_op", "aten::zero_", 1000, None)]
            events += on_cpu(own + rest, 2000 * step, 2000 * (step + 1))
            events.append(span("user_annotation", f"ProfilerStep#{step}", 2000 * step, 2000))
        traces.append(json.dumps(events))
    (folder / "job").mkdir()
    for rank in range(ranks):
        (folder / f"job/rank{rank}.json").write_text(traces[rank == slow_rank])
    report_of(folder, "analyze", folder / "job", "--force")
    return next(folder.glob("*.html"))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    work = [*usual_work(outside=0), ("cpu_op", MARKUP, 50, None)]
    return write_job(tmp_path_factory.mktemp("small"), 4, 8, work, 2, {3, 5})


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """It has more activities and steps than a page shows."""
    work = [
        each for n in range(9) for each in [("cpu_op", f"op{n}", 70, None), (None, None, 30, None)]
    ]
    return write_job(tmp_path_factory.mktemp("large"), 256, 300, work, 200, range(300))


@pytest.fixture
def page(browser, request):
    browser.get(request.getfixturevalue(request.param).as_uri())
    yield browser
    assert browser.get_log("browser") == []


def point_at(page, canvas, across, down):
    """At a fraction of the canvas's plot from the left, and at `down` pixels from the top."""
    element = page.find_element(By.ID, canvas)
    page.execute_script("arguments[0].scrollIntoView({block: 'center'})", element)
    width, height = element.rect["width"], element.rect["height"]
    x = GUTTER + across * (width - GUTTER)
    return ActionChains(page, duration=0).move_to_element_with_offset(
        element, round(x - width / 2), round(down - height / 2)
    )


def tooltip_at(page, *place):
    point_at(page, *place).perform()
    return texts(page, "#tooltip")[0]


def pixel_at(page, canvas, across, down):
    script = f"""const canvas = document.getElementById(arguments[0]);
        const x = Math.floor({GUTTER} + arguments[1] * (canvas.width - {GUTTER}));
        const copy = new OffscreenCanvas(1, 1).getContext("2d");
        copy.drawImage(canvas, -x, -arguments[2]);
        return [...copy.getImageData(0, 0, 1, 1).data]"""
    return page.execute_script(script, canvas, across, down)


def wait_for_window(page, text):
    WebDriverWait(page, 60).until(lambda _: texts(page, "#window")[0].startswith(f"Showing {text}"))


@pytest.mark.parametrize("page", ["small"], indirect=True)
def test_the_map_shows_the_slow_steps_and_leads_to_them(page):
    assert "lost to waiting" in texts(page, "#findings p")[0]
    is_dark = [
        [pixel_at(page, "map", (step + 0.5) / 8, 18 * rank + 9)[3] > 128 for step in range(8)]
        for rank in range(4)
    ]
    assert is_dark == [[rank == 2 and step in (3, 5) for step in range(8)] for rank in range(4)]
    cell = ("map", 5.5 / 8, 45)
    assert tooltip_at(page, *cell) == "rank 2, step 5\nbusier than the median rank: 1.00 ms"
    Select(page.find_element(By.ID, "measure")).select_by_visible_text("waiting")
    assert tooltip_at(page, "map", 5.5 / 8, 9) == "rank 0, step 5\nwaiting: 1.00 ms"

    point_at(page, *cell).click().perform()
    wait_for_window(page, "2.00 ms, from 10.00 ms")
    assert pixel_at(page, "tracks", 0.4, 2 * 28 + 3)[:3] == LOADER_COLOUR
    assert pixel_at(page, "tracks", 0.9, 3)[:3] == WAITING_COLOUR
    assert tooltip_at(page, "tracks", 0.4, 70) == "rank 2, step 5\ndata loader: 1.05 ms"
    assert tooltip_at(page, "tracks", 0.9, 9) == "rank 0, step 5\nwaiting, in all_reduce: 1.00 ms"
    assert tooltip_at(page, "tracks", 0.4375, 9) == f"rank 0, step 5\n{MARKUP}: 50.00 µs"
    assert texts(page, "img") == []


@pytest.mark.parametrize("page", ["small"], indirect=True)
def test_the_timeline_zooms_and_moves(page):
    wait_for_window(page, "16.00 ms, from 0.00 µs")
    page.find_element(By.ID, "zoom-in").click()
    wait_for_window(page, "8.00 ms, from 4.00 ms")
    point_at(page, "tracks", 0.1, 20).click_and_hold().move_by_offset(900, 0).release().perform()
    wait_for_window(page, "8.00 ms, from 0.00 µs")
    page.find_element(By.ID, "zoom-all").click()
    wait_for_window(page, "16.00 ms")

    open_tab(page, "causes")
    assert texts(page, "#rows td")[:2] == ["data_loader", "2"]
    assert not page.find_element(By.ID, "timeline").is_displayed()
    open_tab(page, "steps")
    assert len(texts(page, "#rows tr")) == 8


@pytest.mark.parametrize("page", ["large"], indirect=True)
def test_a_large_jobs_page_is_small_and_still_shows_the_rank(page, large):
    assert large.stat().st_size < 20_000_000
    assert "are merged" in texts(page, "#window")[0]
    assert [rank for rank in range(256) if pixel_at(page, "map", 0.5, rank)[3] > 128] == [200]
    assert tooltip_at(page, "tracks", 0.5, 248).startswith("rank 200,")
    page.execute_script("document.getElementById('lanes').scrollTop = 0")
    assert tooltip_at(page, "map", 0.505, 202).startswith("rank 200, steps 150-151")
    point_at(page, "map", 0.505, 202).click().perform()
    wait_for_window(page, "4.00 ms, from 300.00 ms")
    rows = [pixel_at(page, "tracks", 0.2, down)[:3] for down in range(2, 480, 16)]
    assert rows.count(LOADER_COLOUR) == 1
