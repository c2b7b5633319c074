"""Uses the dashboard as a person would. Run by `test_dashboard`, with the folders of a text and a vision model."""

import contextlib
import re
import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from splitfire.gateway.keys.api_keys import ApiKeys, KeyOptions
from splitfire.protocol.messages import WorkerLoad
from splitfire.protocol.request import Event

from support.hosts import is_isolated
from support.pictures import saved, shapes
from support.scripted import scripted
from support.servers import wait_for

KEYS = {"operator": "sésame", "ann": "ann-0123456789abcdef", "scraper": "scraper-0123456789"}
OPTIONS = {"scraper": KeyOptions(metrics_only=True)}
PHONE = {"width": 360, "height": 700}
MARKUP = '<img src="/x" onerror="alert(1)"><b>bold</b>'


@contextlib.contextmanager
def chromium_page():
    chromium = shutil.which("chromium")
    assert chromium and is_isolated(), "needs `chromium`, and only loopback"
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--disable-quic"])
        yield browser.new_page()
        browser.close()


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.keyboard.press("Enter")


def poll(page):
    """Without waiting for the page's own timer."""
    page.evaluate("poll()")


def send(page, prompt):
    page.get_by_label("Try a prompt").fill(prompt)
    page.keyboard.press("Enter")


def check_keys(page, server):
    expect(page.get_by_label("API key")).to_be_visible()
    assert "MODEL" not in page.inner_text("body")
    server.gateway.replace_keys(ApiKeys(KEYS, OPTIONS))
    for key, refusal in (
        ("a\x01b", "That is not a key"),
        ("wrong ☃", "That key is wrong."),
        ("x" * 9000, "That is not a key"),
        (KEYS["scraper"], "may only read /metrics"),
    ):
        sign_in(page, key)
        expect(page.locator("#refusal")).to_contain_text(refusal)
    assert not page.evaluate("sessionStorage.length")
    sign_in(page, KEYS["ann"])
    expect(page.locator("#usage tbody td:first-child")).to_have_text(["ann"])
    expect(page.locator("#workers")).to_be_hidden()
    page.get_by_text("Sign out ann").click()
    sign_in(page, KEYS["ann"])

    # The key is revoked while its answer is still streaming.
    server.script, server.tamper = "§§", lambda events: events[:-1]
    send(page, "A private question")
    expect(page.locator("#answer")).to_contain_text("§")
    server.gateway.replace_keys(ApiKeys({"operator": KEYS["operator"]}))
    poll(page)
    expect(page.locator("#refusal")).to_contain_text("no longer accepts")
    sign_in(page, KEYS["operator"])
    expect(page.get_by_role("status")).to_have_text("Serving")
    assert not page.input_value("#prompt") and "§" not in page.text_content("main")
    wait_for(lambda: not server.gateway.fleet.requests)
    server.gateway.replace_keys(ApiKeys(KEYS))
    server.tamper = lambda events: events


def check_prompts(page, server):
    server.script = MARKUP
    send(page, MARKUP)
    expect(page.locator("#ending")).to_have_text("The model ended its answer.")
    assert "first token" in page.inner_text("#timing")
    assert page.inner_text("#answer") == MARKUP and MARKUP in server.prompt
    server.tamper = lambda events: [Event(events[0].id, finish="error", error=MARKUP)]
    send(page, MARKUP)
    expect(page.locator("#failure")).to_contain_text(MARKUP)
    server.tamper = lambda events: events[:1]
    send(page, MARKUP)
    expect(page.locator("#answer")).not_to_be_empty()
    page.get_by_role("button", name="Stop").click()
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    assert page.inner_text("#ending") == "Stopped by you." and not page.inner_text("#failure")

    server.script = "x\n" * 600
    server.tamper = lambda events: [
        Event(events[0].id, [token for event in events for token in event.tokens], drafts=511, finish="length")
    ]
    send(page, "Go on for ever.")
    expect(page.locator("#ending")).to_contain_text("limit of 512 tokens")
    top, hidden = page.eval_on_selector("#reply", "box => [box.scrollTop, box.scrollHeight - box.clientHeight]")
    assert top > 0 and hidden - top <= 1
    server.tamper = lambda events: events


def check_figures(page, server):
    server.script = "An answer that is long enough to be told from any other."
    question, answer = {"role": "user", "content": "word " * 200}, {"role": "assistant", "content": server.script}
    for system, rest in (("a", []), ("a", []), ("b", [answer, question])):
        server.call("/v1/chat/completions", {"messages": [{"role": "system", "content": system}, question, *rest]})
    server.tamper = lambda events: [Event(events[0].id, [5, 6], drafts=4, finish="length")]
    server.call("/v1/completions", {"prompt": "x"})
    poll(page)
    expect(page.locator("#misses li")).to_contain_text(["messages[0] changed"])
    expect(page.locator("#hits")).to_contain_text(re.compile(r"device \d+%"))
    expect(page.locator("#drafts")).to_contain_text("99%")  # 512 of 515
    expect(page.locator("#requests")).to_contain_text("server error (500): 1")
    for card in ("#first-token", "#gap"):
        expect(page.locator(f"{card} dd")).to_have_text([re.compile(r"[\d.]+ m?s")] * 3)


def check_refusals(page, server):
    server.gateway.replace_keys(ApiKeys(KEYS, {"ann": KeyOptions(concurrent_requests=0)}))
    for key in ("wrong", KEYS["ann"], KEYS["ann"]):
        server.call("/v1/completions", {"prompt": "x"}, {"x-api-key": key})
    poll(page)
    expect(page.locator("#requests")).to_contain_text(re.compile(r"refused3.*\(401\): 1.*\(429\): 2"))
    expect(page.get_by_role("status")).to_contain_text("3 requests refused")
    expect(page.locator("#usage tr", has_text="ann").locator("[data-name=Refused]")).to_have_text("2")
    own = server.call("/dashboard/data", headers={"x-api-key": KEYS["ann"]})[1]["statuses"]
    assert list(own) == ["ann"] and own["ann"]["429"] == 2


def check_fleets(page, server):
    state, rows = page.get_by_role("status"), page.locator("#workers tbody tr")
    server.load, names = WorkerLoad(running=7, tiers_down=["disk"]), [MARKUP, *(f"node-{n}" for n in range(99))]
    for name in names:
        server.run(server.join(name, "decode", tiers={"disk": "here"}))
    expect(rows).to_have_count(101)  # by itself
    expect(rows.filter(has_text=MARKUP)).to_contain_text(re.compile("updecode7.*disk down"))
    expect(state).to_contain_text("1 cache tier down")
    server.run(server.kill(*reversed(names)))
    poll(page)
    expect(state).to_contain_text("Serving, 100 workers lost")
    expect(state).to_have_class("pill warn")
    expect(rows.first).to_contain_text(f"{MARKUP}lost")

    server.gateway.usage_by_key.add_keys([name := "a-long-name-" * 4])
    server.gateway.usage_by_key.totals[name].output_tokens = 123_456_789_012
    page.set_viewport_size(PHONE)
    poll(page)
    expect(page.locator("#usage")).to_contain_text("123,456,789,012")
    scrollers = "[document.documentElement, ...document.querySelectorAll('.scroll')]"
    assert page.evaluate(f"{scrollers}.every(part => part.scrollWidth <= part.clientWidth)")

    server.run(server.kill("worker"))
    send(page, "Anyone?")
    expect(page.locator("#failure")).to_contain_text("No worker is healthy.")
    expect(state).to_have_text("Not serving")
    server.run(server.join("worker", "prefill"))
    poll(page)
    expect(page.locator("#workers h2")).to_contain_text("1 prefill taking requests")
    assert not page.inner_text("#failure") and page.locator("#notice").is_hidden()


def paste(page, **contents):
    """Copy text, HTML or a PNG to the browser's real clipboard, and press the keys that paste it."""
    kinds = {"text": "text/plain", "html": "text/html", "png": "image/png"}
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.locator("#prompt").focus()
    page.evaluate(
        """parts => navigator.clipboard.write([new ClipboardItem(Object.fromEntries(
            parts.map(([type, bytes]) => [type, new Blob([new Uint8Array(bytes)], { type })])))])""",
        [(kinds[kind], list(data)) for kind, data in contents.items()],
    )
    page.keyboard.press("ControlOrMeta+V")


def drop(page, path):
    """Drag a file in from outside the browser, and let it go at the top of the page, which is far from the form."""
    session = page.context.new_cdp_session(page)
    dragged = {"items": [], "files": [str(path)], "dragOperationsMask": 1}
    for event in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": event, "x": 30, "y": 30, "data": dragged})


def choose(page, *paths):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Add image").click()
    chooser.value.set_files(paths)


def check_text_only(page, server):
    server.script = "Hello."
    page.get_by_role("button", name="Add image").click()
    expect(page.locator("#image-problem")).to_contain_text("reads no images")
    send(page, "Hello?")
    expect(page.locator("#ending")).to_contain_text("ended")
    assert not page.inner_text("#image-problem")
    paste(page, png=saved(shapes(20, 20)))
    expect(page.locator("#image-problem")).to_contain_text("reads no images")


def check_images(page, server, folder):
    png, jpeg = saved(shapes(120, 80)), saved(shapes(60, 90), "JPEG")
    marked = "<b>no suffix"
    files = {"a.png": png, marked: jpeg, "c.pdf": b"%PDF", "cut.png": png[:20], "huge.png": png.ljust((20 << 20) + 1)}
    for name, data in files.items():
        (folder / name).write_bytes(data)
    thumbnails, problem = page.locator("#images img"), page.locator("#image-problem")

    def sent_with(prompt):
        server.script = f"An answer to {prompt}"
        send(page, prompt)
        expect(page.locator("#answer")).to_have_text(server.script)
        expect(page.get_by_role("button", name="Send")).to_be_visible()
        return [image.data for image in server.requests[-1].images]

    page.goto(server.url)
    sign_in(page, KEYS["ann"])
    choose(page, *(folder / name for name in ("c.pdf", "a.png", "cut.png", "huge.png")))
    expect(problem).to_contain_text(re.compile("c.pdf is not a PNG.*cut.png is damaged.*huge.png is over .* 20 MiB"))
    drop(page, folder / marked)
    expect(thumbnails).to_have_count(2)
    assert thumbnails.evaluate_all("images => images.map(image => image.naturalWidth)") == [120, 60]
    assert sent_with("chosen and dropped") == [png, jpeg]

    page.get_by_role("button", name="Remove a.png").click()
    assert sent_with("one removed") == [jpeg]
    page.get_by_role("button", name=f"Remove {marked}").click()
    page.fill("#prompt", "")
    paste(page, text=b"a cell", html=b"<td>a cell</td>", png=png)
    expect(page.locator("#prompt")).to_have_value("a cell")
    assert sent_with("both removed") == []
    paste(page, png=png)
    assert len(sent_with("pasted")) == 1
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]

    drop(page, folder)
    expect(problem).to_contain_text("cannot be read")
    page.get_by_text("Sign out ann").click()
    assert not thumbnails.count()


def main(folder, vision_folder):
    with chromium_page() as page:
        asked, complaints = set(), []
        page.on("request", lambda request: asked.add(request.url))
        page.on("pageerror", complaints.append)
        page.on("console", lambda said: "Failed to load resource" in said.text or complaints.append(said.text))
        with scripted(folder, keys={"ann": KEYS["ann"]}) as server:
            response = page.goto(server.url)
            assert page.url == f"{server.url}/dashboard"
            policy = response.headers["content-security-policy"]
            assert policy.startswith("default-src 'none'") and "unsafe" not in policy
            for check in (check_keys, check_text_only, check_prompts, check_figures, check_refusals, check_fleets):
                check(page, server)
        poll(page)
        expect(page.get_by_role("status")).to_have_text("Unreachable")
        expect(page.locator("#notice")).to_contain_text("These figures are from")
        assert not page.locator("img, b").count()
        paths = ("/", "/dashboard", "/dashboard/data", "/v1/chat/completions")
        assert asked == {server.url + path for path in paths}
        with scripted(vision_folder, keys=KEYS, images=True) as server, tempfile.TemporaryDirectory() as files:
            check_images(page, server, Path(files))
        assert not complaints, complaints


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
