"""The page at /, in Chromium."""

import shutil

import pytest
from parrot import MARKUP, SCRIPTS, SPECULATING
from selenium import webdriver
from selenium.webdriver.common.by import By
from selenium.webdriver.common.keys import Keys
from served import Server, wait_until
from vision_models import file_of, picture, save_vision_model, turn

pytestmark = pytest.mark.full_size


@pytest.fixture(scope="module")
def browser():
    options = webdriver.ChromeOptions()
    for flag in (
        "--headless",
        "--no-sandbox",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
        "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
        "--window-size=1100,700",
    ):
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL"})
    with webdriver.Chrome(
        options, webdriver.ChromeService(shutil.which("chromedriver") or "chromedriver")
    ) as driver:
        yield driver


def find(browser, selector):
    return browser.find_elements(By.CSS_SELECTOR, selector)


def text_of(browser, selector):
    return "".join(each.get_property("textContent") for each in find(browser, selector))


def say(browser, text):
    find(browser, "#prompt")[0].send_keys(text, Keys.ENTER)
    wait_until(lambda: text_of(browser, "#send") == "Send")


def test_chat_colours_and_plots(forerun, parrot, browser):
    with Server(forerun, parrot, *SPECULATING) as server:
        browser.get(server.url)
        wait_until(lambda: text_of(browser, "#speed output") == "0")
        assert "drafter: self+lookup" in text_of(browser, "#model")
        say(browser, "[prose]")
        assert text_of(browser, ".content") == SCRIPTS["[prose]"]
        assert (
            len(SCRIPTS["[prose]"]) / 2
            < len(text_of(browser, ".content .accepted"))
            < len(SCRIPTS["[prose]"])
        )
        assert (
            find(browser, ".content .accepted")[0].value_of_css_property("background-color")
            != "rgba(0, 0, 0, 0)"
        )
        assert "drafts accepted" in text_of(browser, ".counts")
        for plot in find(browser, "polyline"):
            wait_until(
                lambda plot=plot: (
                    len({point.split(",")[1] for point in plot.get_attribute("points").split()}) > 1
                )
            )

        find(browser, "#speculative")[0].click()
        before = server.metrics()["prompt_tokens_total"]
        say(browser, MARKUP + "[markup]")
        assert server.metrics()["prompt_tokens_total"] - before > len(MARKUP + SCRIPTS["[prose]"])
        assert text_of(browser, ".user").endswith(MARKUP + "[markup]")
        assert text_of(browser, "article:last-child .reasoning") == MARKUP + "!"
        assert text_of(browser, "article:last-child .content") == MARKUP + "."
        assert find(browser, "#log img, #log script, #log b, article:last-child .accepted") == []
        assert browser.title == "Forerun" and browser.get_log("browser") == []
        loaded = browser.execute_script(
            "return performance.getEntriesByType('resource').map(each => each.name)"
        )
        assert loaded and all(url.startswith(server.url) for url in loaded)
        browser.get("about:blank")


def test_it_asks_for_the_key_and_keeps_the_message(forerun, parrot, browser):
    with Server(forerun, parrot, "--api-key", "sesame", *SPECULATING) as server:
        browser.get(server.url)
        say(browser, "[prose]")
        assert "API key" in text_of(browser, "#problem")
        find(browser, "#key")[0].send_keys("sesame")
        say(browser, "")
        assert (text_of(browser, ".content"), text_of(browser, "#problem")) == (SCRIPTS["[prose]"], "")
        browser.get("about:blank")


def test_pasted_and_dropped_pictures_reach_the_model(forerun, browser, tmp_path):
    give = """const data = new DataTransfer();
        data.items.add(new File([new Uint8Array(arguments[1])], "a.png", {type: "image/png"}));
        document.dispatchEvent(arguments[0] === "paste"
            ? new ClipboardEvent("paste", {clipboardData: data})
            : new DragEvent("drop", {dataTransfer: data}));"""
    save_vision_model(tmp_path, "smolvlm")
    with Server(forerun, tmp_path, "--max-model-len", 400) as server:
        browser.get(server.url)
        for way, file in [("drop", b"junk"), ("paste", file_of(picture(1))), ("drop", file_of(picture(2)))]:
            browser.execute_script(give, way, list(file))
        wait_until(lambda: len(find(browser, "#pictures img[src]")) == 3)
        say(browser, "Hi")
        assert "image 1 of the last user message" in text_of(browser, "#problem")
        find(browser, "#pictures img")[0].click()
        find(browser, "#limit")[0].clear()
        find(browser, "#limit")[0].send_keys("12")
        say(browser, "")
        body = {"messages": [turn(picture(1), picture(2), "Hi")], "temperature": 0, "max_tokens": 12}
        expected = server.post("/v1/chat/completions", body)["choices"][0]["message"]["content"]
        assert expected and text_of(browser, ".content") == expected
        assert (len(find(browser, ".user img")), find(browser, "#pictures img")) == (2, [])
