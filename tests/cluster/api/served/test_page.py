"""The live page, in a real browser."""

import contextlib
import itertools
import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.api import LocalServer, wait_until
from tests.support.models import CHAT_TEMPLATE, EOS, prompt_of
from tests.support.requirements import require

KEY = "open-sesame"
MARKUP = "<img src=x><b>bold</b>&amp;"
# The model reasons only when it is asked to.
TEMPLATE = CHAT_TEMPLATE + "{# </think> #}{{ '<think>' if messages[-1].content == 'Think' }}"
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--disable-quic",
    "--no-first-run",
]
HASTE = "{ const later = setTimeout; setTimeout = (work, ms) => later(work, ms / 5); }"
BOXES = "(panels) => panels.map((panel) => panel.getBoundingClientRect().toJSON())"
GIVE_UP_MS = 120_000
expect.set_options(timeout=GIVE_UP_MS)


@pytest.fixture(scope="module")
def browser():
    require(chromium := shutil.which("chromium"), "chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture(scope="module")
def server(tiny):
    model = tiny("neo-24")
    config = {"served_model_name": MARKUP, "chat_template": TEMPLATE}
    with contextlib.closing(LocalServer(model, config, host_cache_gib=0.01)) as server:
        yield server


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    """It has a key and a draft model, and no chat template."""
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("plain") / "model")
    (folder / "chat_template.jinja").unlink()
    server = LocalServer(str(folder), {"api_key": KEY}, draft_model=str(folder))
    with contextlib.closing(server):
        yield server


class Tab:
    """`statuses` are the failed calls that a test expects, which the browser itself logs."""

    def __init__(self, page):
        self.page, self.urls, self.errors, self.statuses = page, [], [], ()
        page.set_default_timeout(GIVE_UP_MS)
        page.add_init_script(HASTE)  # so that no test sits out the second between polls
        page.on("request", lambda request: self.urls.append(request.url))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))

    def visit(self, url, *statuses):
        self.url, self.statuses = url, statuses
        self.page.goto(url)
        return self.page

    def check(self):
        failed_call = f"Failed to load resource: .*({'|'.join(map(str, self.statuses))})"
        assert [e for e in self.errors if not (self.statuses and re.match(failed_call, e))] == []
        assert [url for url in self.urls if not url.startswith(self.url) or KEY in url] == []


@pytest.fixture
def tab(browser):
    with browser.new_context() as context:
        yield (tab := Tab(context.new_page()))
        tab.check()


@pytest.fixture
def page(tab, api):
    return tab.visit(api.url + "/", 400)


def ask(page, text, **fields):
    """The fields are added on the way, to steer a random model. Gives the answer and bodies."""
    bodies = []

    def steer(route):
        bodies.append(route.request.post_data_json)
        route.continue_(post_data=bodies[-1] | fields)

    page.unroute("**/v1/**")
    page.route("**/v1/**", steer)
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    return page.locator(".answer").last, bodies


def saying(letter, times):
    return {"logit_bias": {ord(letter): 100}, "max_tokens": times}


def test_it_shows_pools_links_and_a_requests_timeline(tab, api):
    api.complete(prompt_of(70), {"X-Request-ID": MARKUP}, max_tokens=3)
    api.wait_until_clean()
    page = tab.visit(api.url + "/")
    for worker in api.workers():
        card = page.locator(f".{worker['role']} .worker", has_text=worker["id"])
        names = ["full attention", "window 24", "host full attention", "host window 24"]
        expect(card.locator(".pools > span:not(.use)")).to_have_text(names)
        for bar, pool in zip(card.locator(".bar").all(), worker["pools"], strict=False):
            assert pool["cached"] > 0
            for state in ("free", "cached", "held", "pinned"):
                expect(bar.locator(f".{state}")).to_have_css("flex-grow", str(pool[state]))
    expect(page.locator(".worker .load")).to_have_text(["0 tokens queued", "0 sequences"])
    [link] = api.workers("prefill")[0]["links"]
    expect(page.locator(".decode .link")).to_have_text(re.compile(f"{link['path']}.* .?B/s"))
    expect(page.locator("#wires path")).to_have_count(1)

    row = page.locator("#requests li").first
    expect(row.locator("bdi")).to_have_text(MARKUP)
    expect(row).to_contain_text("70 in (0 cached), 3 out")
    stages = [re.compile(stage) for stage in ("queue", "prefill", "transfer", "decode")]
    expect(row.locator(".bar i")).to_have_class(stages)
    expect(page.locator("#model")).to_have_text(MARKUP)
    expect(page.locator("img")).to_have_count(0)


def test_wide_workers_and_slow_links_are_marked_and_fit_any_screen(tab, api):
    api.complete(prompt_of(70), {"X-Request-ID": "w" * 100}, max_tokens=3)
    api.wait_until_clean()
    prefill, decode = api.workers("prefill") + api.workers("decode")
    prefill["links"][0] |= {"path": "tcp", "bytes": 5e8, "seconds": 4}
    decode["ranks"] = [11, 12]
    status = api.call("/status")[1] | {"workers": [prefill, decode]}
    tab.page.route("**/status", lambda route: route.fulfill(json=status))
    page = tab.visit(api.url + "/")
    expect(page.locator(".decode .link")).to_have_text("tcp (slow) 125 MB/s")
    expect(page.locator(".decode .width")).to_have_text("2 ranks")
    expect(page.locator(".prefill .width")).to_have_count(0)

    for width in (1400, 800, 360):
        page.set_viewport_size({"width": width, "height": 900})
        boxes = page.locator("main .panel").evaluate_all(BOXES)
        assert len(boxes) == 7
        assert all(box["width"] > 150 and box["right"] <= width for box in boxes)
        for a, b in itertools.combinations(boxes, 2):
            assert a["right"] < b["left"] or a["bottom"] < b["top"]
    page.unroute_all(behavior="ignoreErrors")


def test_a_conversation(page):
    expect(page.get_by_role("status")).to_have_text("Live")
    no_thinking = {ord("t"): -100}  # the grammar would let "<" go on as "<think>"
    answer, _ = ask(page, MARKUP, structured_outputs={"choice": [MARKUP]}, logit_bias=no_thinking)
    expect(answer).to_contain_text(re.compile(r"decode [\d.]+ m?s.* \d+ out"))
    expect(page.locator(".question, .answer .text")).to_have_text([MARKUP, MARKUP])
    expect(page.locator("img")).to_have_count(0)
    expect(page.get_by_role("button", name="Send")).to_be_visible()

    answer, _ = ask(page, "long " * 200)
    expect(answer.locator(".error")).to_contain_text("512")

    answer, bodies = ask(page, "Think", **saying("z", 4))
    expect(answer.locator("details p")).to_have_text("zzzz")
    expect(answer.locator("details")).to_be_visible()
    assert [message["content"] for message in bodies[0]["messages"]] == [MARKUP, MARKUP, "Think"]


def test_stopping_an_answer_ends_its_request(page, api):
    with api.pause:
        answer, _ = ask(page, "Go on", logit_bias={EOS: -100})
        expect(page.locator("#load")).to_contain_text(re.compile("1 (running|waiting)"))
        page.get_by_role("button", name="Stop").click()
        expect(answer).to_contain_text("Stopped.")
        wait_until(lambda: api.call("/status")[1]["requests"][0]["outcome"] == "abort")
    expect(page.locator("#requests li").first).to_contain_text("aborted")


def test_it_asks_for_the_key_and_completes_without_a_template(tab, guarded):
    page = tab.visit(guarded.url + "/", 400, 401)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong\n")
    expect(page.get_by_role("alert")).to_have_text("The server refused that key.")
    page.keyboard.type(KEY + "\n")
    expect(page.locator(".decode .pools")).to_contain_text("draft full")

    answer, bodies = ask(page, "Once", **saying("z", 3))
    expect(answer.locator(".text")).to_have_text("zzz")
    expect(answer).to_contain_text("no chat template")
    assert bodies[-1]["prompt"] == "Once"


def test_under_a_prefix_it_says_when_the_server_is_unreachable_and_recovers(tab, api):
    is_up = True

    def proxy(route):
        if not is_up:
            return route.fulfill(status=502, body="<h1>Bad gateway</h1>")
        return route.fulfill(response=route.fetch(url=route.request.url.replace("/prefix/", "/")))

    tab.page.route("**/prefix/**", proxy)
    page = tab.visit(api.url + "/prefix/", 502)
    expect(page.locator(".worker")).to_have_count(2)
    is_up = False
    expect(page.get_by_role("status")).to_contain_text("unreachable")
    is_up = True
    expect(page.get_by_role("status")).to_have_text("Live")
    page.unroute_all(behavior="ignoreErrors")


RATES = """async (polls) => {
  const { History, quantile } = await import("./page/history.js");
  const history = new History();
  polls.forEach((ingresses, second) => history.add(second, ingresses));
  const rates = polls.map((_, second) => history.ratesAt(second));
  const median = quantile(0.5, rates.at(-1).first_token, history.bounds.first_token);
  return [rates.slice(1).map(({ tokens }) => tokens[0]), median];
}"""


def test_charts_are_right_when_an_ingress_is_missing_or_restarts(page):
    def ingress(id, tokens):
        latency = {"bounds": [1, 3], "counts": [tokens // 5, 4 * tokens // 5, 0]}
        return {
            "id": id,
            "counts": {"generated_tokens": tokens, "prompt_tokens": 0, "cached_tokens": 0},
            "latencies": {"first_token": latency, "between_tokens": latency},
        }

    for polls, rates in [
        ([{"a": 9000, "b": 0}, {"b": 10}, {"a": 9200, "b": 20}], [110, 110]),
        ([{"a": 9000}, {"a": 9100}, {"b": 0}, {"b": 200}], [100, 50, 100]),
        ([{"a": 9000}, {"a": 9100}, {"a": 0}, {"a": 200}], [100, 50, 100]),
        ([{"a": 0}, {"a": 10, "late": 9000}, {"a": 20, "late": 9100}], [10, 60]),
    ]:
        polls = [[ingress(*counter) for counter in poll.items()] for poll in polls]
        assert page.evaluate(RATES, polls) == [pytest.approx(rates), pytest.approx(1.75)]


def test_its_policy_allows_nothing_from_outside(api):
    with contextlib.closing(api.open("/")) as connection:
        policy = connection.getresponse().getheader("content-security-policy")
    sources = dict(directive.split(" ", 1) for directive in policy.split("; "))
    assert sources["default-src"] == "'none'"
    assert set(sources.values()) == {"'none'", "'self'", "data:", "'script'"}
