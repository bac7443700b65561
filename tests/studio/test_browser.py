"""The studio as a user meets it. All tests share one server and one page of a real Chromium.

Chromium is looked for on PATH, or at CHROMIUM.
"""

import contextlib
import http.client
import os
import re
import shutil
import subprocess
import sys
import time
from importlib.metadata import version
from importlib.util import find_spec as is_installed
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import pytest

from gdsl.studio.workspace import UPLOAD_LIMIT

PATIENCE = 180  # seconds, for a loaded machine with no kernels cached
QUIET = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
MARKUP = "<img src=x onerror=window.marked=1>"
SUM = """\
@gdsl.vertex
def summed(v, x, W):
    return sum(x[e.src] for e in v.in_edges) @ W"""


class Server(NamedTuple):
    process: subprocess.Popen
    link: str
    port: int
    token: str
    folder: Path


@contextlib.contextmanager
def serving(folder):
    if not is_installed("nicegui"):
        pytest.skip("needs the extra `studio`")
    command = [sys.executable, "-m", "gdsl", "studio", "--no-browser", "--port", "0"]
    environment = os.environ | {"TMPDIR": str(folder), "GDSL_NUM_THREADS": "1"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            link = re.search(r"http://\S+", process.stdout.readline())[0]
            yield Server(process, link, urlsplit(link).port, link.partition("?token=")[2], folder)
        finally:
            process.terminate()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(folder := tmp_path_factory.mktemp("studio")) as server:
        yield server
    assert not list(folder.iterdir()), "the server left its files behind"


@pytest.fixture(scope="module")
def expect():
    api = pytest.importorskip("playwright.sync_api", reason="needs the extra `studio-test`")
    api.expect.set_options(timeout=PATIENCE * 1000)
    return api.expect


@pytest.fixture(scope="module")
def browser(expect):
    from playwright.sync_api import sync_playwright

    names = os.environ.get("CHROMIUM", "chromium"), "chromium-browser", "google-chrome"
    if not (path := next(filter(None, map(shutil.which, names)), None)):
        pytest.skip("needs Chromium")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=path, args=QUIET.split())
        yield browser
        browser.close()


class Studio:
    def __init__(self, page, expect):
        self.page, self.expect = page, expect
        self.requested, self.errors = [], []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("request", lambda request: self.requested.append(request.url))
        page.on("websocket", lambda connection: self.requested.append(connection.url))
        page.on("pageerror", lambda error: self.errors.append(str(error)))
        page.on("console", lambda line: line.type == "error" and self.errors.append(line.text))

    def open(self, link):
        self.page.goto(link)
        self.page.wait_for_function("window.did_handshake")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def choose(self, name):
        self.button(name).click()
        self.expect(self.button(name)).to_have_attribute("aria-pressed", "true")

    def shows(self, selector, words):
        self.expect(self.page.locator(selector).first).to_contain_text(words)

    def start_from(self, preset):
        self.choose(preset)
        self.page.get_by_label("epochs").fill("40")

    def write(self, editor, code):
        self.page.locator(f".{editor} .cm-content").fill(code)

    def start(self):
        """Gives the new run's row."""
        rows = self.page.locator(".run:not(.titles)")
        count = rows.count()
        self.button("Train").click()
        self.expect(rows).to_have_count(count + 1)
        return rows.first

    def train(self):
        """Gives the test accuracy, as it is shown."""
        self.expect(row := self.start()).not_to_contain_class("running")
        assert "finished" in row.get_attribute("class"), self.page.inner_text(".results")
        return row.locator(".test").inner_text()


@pytest.fixture(scope="module")
def opened(browser, server, expect):
    page = browser.new_page(viewport={"width": 1280, "height": 720}, reduced_motion="reduce")
    studio = Studio(page, expect)
    studio.open(server.link)
    page.get_by_label("vertices").fill("300")
    page.get_by_label("vertices").blur()
    studio.shows(".facts", re.compile(r"vertices300edges"))
    return studio


@pytest.fixture
def studio(opened, server):
    yield opened
    assert not opened.errors
    urls = [urlsplit(url.removeprefix("blob:")) for url in opened.requested]
    assert {url.netloc for url in urls if url.scheme != "data"} == {f"127.0.0.1:{server.port}"}


def percent(text):
    return float(text.removesuffix("%"))


def has_ended(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] in ("", "Z")


def wait_until_ended(pids):
    deadline = time.monotonic() + PATIENCE
    while not all(map(has_ended, pids)):
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_train_a_preset(studio):
    studio.start_from("SGC")
    assert percent(studio.train()) > 70  # chance is 17
    studio.shows(".results", "epoch 40 of 40")
    studio.shows(".results", re.compile(r"graph [\d.]+ ms.*dense [\d.]+ ms.*memory[\d.]+ k?B"))
    studio.expect(studio.page.locator(".curve canvas, .scatter canvas")).to_have_count(3)
    series = "[...document.querySelectorAll('.curve, .scatter')].map(chart => " + (
        "getElement(chart).chart?.getOption()?.series.at(-1).data.length)"
    )
    studio.page.wait_for_function(f"{series}.join() == '40,40,50'")
    studio.shows(".kernels", "SGC, 32 → 6")


def test_add_a_layer_and_retrain(studio, server):
    studio.start_from("SGC")
    first = studio.train()
    studio.button("Add layer").click()
    studio.page.get_by_text("A dense product").click()
    studio.expect(studio.page.locator(".shape")).to_have_text(["32 → 16", "16 → 6"])
    studio.button("Move down").first.click()
    studio.shows(".layer.wrong", "ends with 16 numbers for each vertex, but the data has 6")
    studio.button("Move up").last.click()
    studio.expect(studio.page.locator(".layer.wrong")).to_have_count(0)
    second = studio.train()
    studio.open(server.link)
    rows = studio.page.locator(".run.finished")
    studio.expect(rows.nth(0)).to_contain_text(re.compile(f"Linear → SGC on .*{second}"))
    studio.expect(rows.nth(1)).to_contain_text(re.compile(rf"\dSGC on .*{first}"))


def test_write_a_custom_layer_and_see_its_kernel(studio):
    studio.start_from("Your own")
    studio.write("forward", SUM.replace("x[e.src]", "x[e.source]"))
    studio.button("Check").click()
    studio.shows(".layer.wrong .message", "Line 3: ")
    studio.shows(".forward .wrong-line", "e.source")

    studio.write("forward", SUM)
    studio.button("Check").click()
    studio.shows(".message.good", "the derived gradient agrees")
    studio.expect(studio.page.locator(".wrong-line")).to_have_count(0)
    studio.button("See the kernel").click()
    studio.shows(".excerpt .marked", "sum(x[e.src] for e in v.in_edges)")
    studio.shows(".generated", "def summed_advance")
    studio.shows(".balance", re.compile("auto.*thread.*warp.*block.*merge_path.*the mean"))
    studio.choose("CUDA source")
    studio.shows(".generated", "gpu.")
    studio.choose("PTX")
    studio.shows(".generated", ".entry" if is_installed("numba_cuda") else "gdsl[cuda-compiler]")
    studio.choose("CPU source")

    for preset in ("GCN", "Your own", "SAGE"):
        studio.choose(preset)
    studio.button("Undo").click()
    studio.shows(".forward", "def summed")


def test_a_wrong_backward_is_rejected(studio):
    studio.start_from("Your own")
    studio.button("Write a backward").click()
    right = studio.page.locator(".backward .cm-content").inner_text()
    studio.write("backward", right.replace("W @ total", "W @ grad[v]"))
    studio.button("Check").click()
    studio.shows(".layer.wrong .message", "Backward, line 2: The gradient for `x` is wrong")
    studio.shows(".backward .wrong-line", "def my_layer_dx")
    studio.expect(studio.start()).to_contain_class("failed")

    studio.write("backward", right)
    studio.button("Check").click()
    studio.shows(".message.good", "your gradient agrees")
    studio.choose("Backward")
    own = studio.page.locator(".excerpt", has_text="your backward")
    studio.expect(own.locator(".marked").first).to_contain_text(re.compile(r"^[345] +(total|for)"))
    studio.shows(".generated .file-name", re.compile("^my_layer_.*advance"))
    studio.choose("Forward")


def test_a_wrong_backward_in_the_first_editor_neither_trains_nor_exports(studio):
    downloads = []
    studio.page.on("download", lambda download: downloads.append(download))
    studio.start_from("Your own")
    rule = '\n@summed.backward("x")\ndef wrong(v, grad, x, W):\n    return W @ grad[v]'
    studio.write("forward", SUM + rule)
    studio.button("Export").click()
    studio.shows(".layer.wrong .message", "Line 5: The gradient for `x` is wrong")
    studio.expect(studio.start()).to_contain_class("failed")
    assert not downloads


def test_the_template_fits_the_layer_and_needs_its_decorator(studio):
    studio.start_from("Your own")
    studio.write("forward", SUM.replace("(v, x, W)", "(v, x, W, K, scale=2)"))
    studio.button("Write a backward").click()
    studio.shows(".backward", "def summed_dx(v, grad, x, W, K, scale=2):")
    template = studio.page.locator(".backward .cm-content").inner_text()
    studio.write("backward", template.partition("\n")[2])
    studio.button("Check").click()
    studio.shows(".layer.wrong .message", "Backward, line 1: The function `summed_dx` is unused")


def test_a_nan_is_named_and_the_verdict_goes_with_the_data(studio):
    studio.start_from("Your own")
    studio.write("forward", "@gdsl.vertex\ndef logs(v, x, W):\n    return np.log(x[v] @ W)")
    studio.button("Check").click()
    studio.shows(".layer.wrong .message", re.compile("Line 3: .*`log` gives NaN"))
    assert "model.py" not in studio.page.inner_text(".layer.wrong .message")
    studio.page.get_by_text("Add hubs").click()
    studio.expect(studio.page.locator(".layer.wrong")).to_have_count(0)
    studio.page.get_by_text("Add hubs").click()


def test_a_verdict_goes_with_an_earlier_width(studio):
    studio.start_from("Your own")
    studio.button("Add layer").click()
    studio.page.get_by_text("Write a layer in plain Python", exact=True).click()
    studio.expect(studio.button("Check")).to_have_count(2)
    studio.button("Check").last.click()
    studio.shows(".message.good", "agrees")
    studio.page.get_by_label("width").first.fill("8")
    studio.expect(studio.page.locator(".message.good")).to_have_count(0)
    studio.shows(".kernels", "from before your last change")


def test_a_layer_that_replaces_the_last_goes_last(studio):
    studio.start_from("GCN")
    studio.button("Remove").last.click()
    studio.shows(".layer.wrong", "add a layer after it")
    studio.button("Add layer").click()
    studio.page.get_by_text("A dense product").click()
    studio.expect(studio.page.locator(".shape")).to_have_text(["32 → 16", "16", "16", "16 → 6"])


def test_rows_show_how_they_differ_and_the_baseline(studio):
    studio.start_from("SGC")
    for rate in ("0.3", "0.125"):
        studio.page.get_by_label("learning rate").fill(rate)
        studio.train()
    rows = studio.page.locator(".run.finished")
    studio.expect(rows.nth(0).locator(".differences")).to_contain_text("learning rate 0.125")
    studio.expect(rows.nth(1).locator(".differences")).to_contain_text("learning rate 0.3")
    assert "seed" not in rows.first.inner_text()
    assert 5 < percent(rows.first.locator(".baseline").last.inner_text()) < 30  # of six classes


def test_pyg_is_timed_at_each_librarys_best_thread_count(studio):
    pytest.importorskip("torch_geometric")
    studio.start_from("SGC")
    studio.train()
    studio.button("Time it in PyG").click()
    studio.shows(".versus", re.compile(r"gdsl.* ms on \d+ threads?PyG.* ms on \d+ thread"))


def test_stop_an_endless_loop(studio):
    studio.start_from("Your own")
    code = (
        "import itertools, os, subprocess\n"
        "print('started', os.getpid(), subprocess.Popen(['sleep', '600']).pid)\n"
        "sum(itertools.repeat(0))\n"  # it never lets go of the interpreter's lock
    )
    studio.write("forward", code + SUM)
    row = studio.start()
    studio.shows(".output", re.compile(r"started \d+ \d+\n"))
    pids = studio.page.inner_text(".output").split()[1:]
    assert not any(map(has_ended, pids))
    studio.button("Stop").click()
    studio.expect(row).to_contain_class("stopped")
    wait_until_ended(pids)

    studio.start_from("SGC")
    assert percent(studio.train()) > 70


def test_export_the_script_and_run_it(studio, tmp_path):
    studio.start_from("Your own")
    accuracy = studio.train()
    loss = re.search(r"epoch 40 of 40 · loss (\S+)", studio.page.inner_text(".results"))[1]
    with studio.page.expect_download() as download:
        studio.button("Export").click()
    download.value.save_as(path := tmp_path / download.value.suggested_filename)
    printed = subprocess.check_output([sys.executable, path], text=True)
    assert f"epoch 40: loss {loss}," in printed and printed.endswith(f"test {accuracy}\n")


def test_uploads_train_and_their_names_stay_text(studio):
    pytest.importorskip("pyarrow")
    studio.start_from("SGC")
    studio.choose("Files")
    tables = {
        "edges": "from,to\n" + "".join(f"{n},{(n + 6) % 120}\n" for n in range(120)),
        "labels": "id,label\n" + "".join(f"{n},{MARKUP}{n % 6}\n" for n in range(120)),
    }
    for role, table in tables.items():
        file = {"name": f"{MARKUP}.csv", "mimeType": "text/csv", "buffer": table.encode()}
        studio.page.locator(f".file.{role} input").set_input_files(file)
        studio.shows(f".file.{role} > .clipped", MARKUP)
    studio.shows(".facts", "vertices120edges240")
    assert percent(studio.train()) > 70
    studio.shows(".run.chosen", MARKUP)
    studio.shows(".results", f"{MARKUP}5")

    studio.start_from("Your own")
    studio.write("forward", f"print('{MARKUP}')\nraise ValueError('{MARKUP}')\n{SUM}")
    studio.button("Check").click()
    studio.shows(".layer.wrong .message", f"Line 2: ValueError: {MARKUP}")
    studio.shows(".output", MARKUP)
    assert studio.page.evaluate("document.images.length + ('marked' in window)") == 0
    studio.choose("Generated")


def test_faults_in_uploads_are_told_by_the_users_own_names(studio, server):
    pytest.importorskip("pyarrow")

    def upload(role, name, table):
        if (old := studio.button(f"Remove the {role}")).count():
            old.click()
        file = {"name": name, "mimeType": "text/csv", "buffer": table.encode()}
        studio.page.locator(f".file.{role} input").set_input_files(file)
        studio.shows(f".file.{role} > .clipped", name)

    studio.choose("Files")
    upload("edges", "ragged.csv", "from,to\n1,2\n2,3,4,5\n3,1\n")
    studio.shows(".left .message", "ragged.csv")
    assert str(server.folder) not in studio.page.inner_text(".left")
    upload("edges", "ring.csv", "from,to\n" + "".join(f"{n},{(n + 1) % 60}\n" for n in range(60)))
    upload("labels", "same.csv", "id,label\n" + "".join(f"{n},yes\n" for n in range(60)))
    studio.shows(".left .message", "one class")
    assert str(server.folder) not in studio.page.inner_text(".left")
    studio.choose("Generated")


def test_the_page_is_refused_without_the_token(browser, server):
    page = browser.new_page()
    for query in ("", "?token=", f"?token={server.token[:-1]}"):
        assert page.goto(f"http://127.0.0.1:{server.port}/{query}").status == 403
        assert "Open the link" in page.inner_text("body")
    page.close()


def status(server, path, method="GET", **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", server.port)) as connection:
        named = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method, path, headers=named)
        return connection.getresponse().status


def test_every_route_needs_the_token_and_its_own_host_and_origin(server):
    websocket = {
        "Connection": "Upgrade",
        "Upgrade": "websocket",
        "Sec_WebSocket_Version": "13",
        "Sec_WebSocket_Key": "dGhlIHNhbXBsZSBub25jZQ==",
    }
    routes = [
        ("/", "GET", {}, 200),
        (f"/_nicegui/{version('nicegui')}/static/nicegui.css", "GET", {}, 200),
        ("/_nicegui_ws/socket.io/?EIO=4&transport=polling", "GET", {}, 200),
        ("/_nicegui_ws/socket.io/?EIO=4&transport=websocket", "GET", websocket, 101),
        ("/_nicegui/client/gone/upload/1", "POST", {}, 404),
    ]
    own, other = f"127.0.0.1:{server.port}", "elsewhere.invalid"
    for path, method, headers, allowed in routes:
        full = f"/{server.token}{path}"
        assert status(server, full, method, **headers, Origin=f"http://{own}") == allowed
        for wrong in (path, f"/{'0' * len(server.token)}{path}", f"/%C3%A9{path}"):
            assert status(server, wrong, method, **headers) == 403
        assert status(server, full, method, **headers, Host=f"{other}:{server.port}") == 403
        for origin in (f"http://{other}", "http://127.0.0.1", f"http://{own}.{other}", "null"):
            assert status(server, full, method, **headers, Origin=origin) == 403


def test_the_server_enforces_the_upload_limit(server):
    path = f"/{server.token}/_nicegui/client/gone/upload/1"
    assert status(server, path, "POST", Content_Length=str(UPLOAD_LIMIT + 10**5)) == 413
    assert status(server, path, "POST", Transfer_Encoding="chunked") == 411


def test_it_listens_on_loopback_only(server):
    if not (table := Path("/proc/net/tcp")).exists():
        pytest.skip("needs Linux's table of sockets")
    rows = [line.split() for line in table.read_text().splitlines()[1:]]
    own = [row[1] for row in rows if row[3] == "0A" and row[1].endswith(f":{server.port:04X}")]
    assert own == [f"0100007F:{server.port:04X}"]
