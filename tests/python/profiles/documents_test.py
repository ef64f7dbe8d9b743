"""The page in a browser, and the workbook in a reader of its own."""

import json

import openpyxl
import pytest
from pages import open_tab, texts
from reporting import report_of
from selenium.webdriver.common.by import By
from traces import STREAM, gpu_step, span

NAMES = ["=1+1", "<script>document.title='run'</script>", "<img src=x onerror=alert(1)>", "<!--"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    extra = [span("kernel", name, 1800, n + 1, STREAM) for n, name in enumerate(NAMES)]
    extra += [span("cpu_op", f"op {n}", 3000 + n, 0.5) for n in range(300)]
    paths = [folder / "<b>base.json", folder / "other.json"]
    for path, events in zip(paths, (gpu_step(), gpu_step(gemm=70) + extra), strict=True):
        path.write_text(json.dumps(events))
    report_of(folder, "compare", *paths, "--force")
    return folder


@pytest.fixture
def page(browser, folder):
    browser.get(next(folder.glob("*.html")).as_uri())
    yield browser
    assert browser.get_log("browser") == []


def test_the_first_tab_charts_where_the_time_went(page):
    assert texts(page, "#rows tr:first-child td")[:3] == ["total", "605.00 µs", "704.00 µs"]
    attention, matmul, *_ = page.find_elements(By.CSS_SELECTOR, ".track div")
    assert attention.rect["width"] == pytest.approx(2.5 * matmul.rect["width"], abs=3)


def test_tables_sort_and_filter(page):
    open_tab(page, "kernels")
    assert (
        texts(page, "#rows td:first-child")[0] == texts(page, ".label")[0] == "void gemm<8>(float*)"
    )
    total = page.find_element(By.XPATH, "//th/button[text()='total']")
    total.click()
    assert texts(page, "#rows td:nth-child(3)")[:3] == ["150.00 µs", "100.00 µs", "40.00 µs"]
    page.find_element(By.ID, "filter").send_keys("ADD")
    assert texts(page, "#rows td:first-child") == ["void add<2>(int)", "void add<1>(int)"]
    total.click()
    assert texts(page, "#rows td:first-child") == ["void add<1>(int)", "void add<2>(int)"]


def test_a_long_table_is_shown_in_parts(page):
    open_tab(page, "operator_details")
    assert len(texts(page, "#rows tr")) == 200
    page.find_element(By.ID, "more").click()
    assert len(texts(page, "#rows tr")) == 303


def test_names_stay_text_in_the_page(page):
    for tab in page.find_elements(By.CSS_SELECTOR, "nav button")[::-1]:
        open_tab(page, tab.get_attribute("name"))
    open_tab(page, "kernels")
    assert set(NAMES) <= set(texts(page, "#rows td:first-child"))
    assert page.title == "xfer compare"
    assert texts(page, "img, b") == []


def test_the_workbook_has_numbers_and_keeps_names_as_text(folder):
    book = openpyxl.load_workbook(next(folder.glob("*.xlsx")))
    assert next(book["Overall"].iter_rows(2, values_only=True))[:5] == ("total", "us", 605, 704, 99)
    cells = {cell.value: cell.data_type for cell in book["Kernels"]["A"]}
    assert [cells[name] for name in NAMES] == ["s"] * len(NAMES)
    assert book["Operator calls"].max_row == 304
