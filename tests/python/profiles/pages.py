"""Reads and works a report's page."""

from selenium.webdriver.common.by import By
from selenium.webdriver.support.wait import WebDriverWait


def texts(page, selector):
    script = "return [...document.querySelectorAll(arguments[0])].map((e) => e.textContent)"
    return page.execute_script(script, selector)


def open_tab(page, key):
    page.find_element(By.NAME, key).click()
    WebDriverWait(page, 60).until(
        lambda _: page.find_element(By.NAME, key).get_attribute("aria-current") == "true"
    )
