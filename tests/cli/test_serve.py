"""`cmt-dense serve`, as a process on loopback."""

import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from io import BytesIO
from pathlib import Path

import httpx
import numpy as np
import onnx
import pytest
from fastapi.testclient import TestClient
from PIL import Image
from pycocotools import mask as rle

from cmt_dense import Predictor
from cmt_dense.options.commands import ServeOptions
from cmt_dense.serving import app as routes
from tests.helpers import LIGHT_IMAGES, LIGHT_ONNX, cli, read, wait_for
from tests.inference.test_small_install import ABSENT

PHOTO = min(LIGHT_IMAGES.rglob("*.png"))
TOKEN = "0123456789abcdef"
ODD = "<img src=x onerror=alert(1)></td>"
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@contextmanager
def running(model, *flags, token=""):
    """Yields the server's process and a client. It has only the small install's packages."""
    script = f"import sys; sys.modules.update(dict.fromkeys({ABSENT.split()}))\n"
    script += "from cmt_dense.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", script, "serve", model, "--port", "0", *map(str, flags)]
    environment = os.environ | {"CMT_DENSE_TOKEN": token}
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as process:
        try:
            url = process.stdout.readline().split()[2].rstrip(".")
            with httpx.Client(base_url=url, trust_env=False, timeout=60) as client:
                yield process, client
        finally:
            process.kill()


@pytest.fixture(scope="module")
def client():
    limits = ("--max-bytes", 200_000, "--max-pixels", 250_000, "--max-waiting", 2)
    with running(LIGHT_ONNX, *limits) as (_, client):
        yield client


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """It needs a token, and each of its classes has a name that looks like markup."""
    model = onnx.load(LIGHT_ONNX)
    facts = {each.key: each.value for each in model.metadata_props}
    card = json.loads(facts["cmt_dense"])
    card["metainfo"]["classes"] = [f"{ODD}{n}" for n in range(len(json.loads(facts["classes"])))]
    onnx.helper.set_model_props(model, facts | {"cmt_dense": json.dumps(card)})
    onnx.save(model, path := tmp_path_factory.mktemp("served") / "model.onnx")
    with running(path, "--threshold", 0.05, token=TOKEN) as (_, client):
        yield client


def stack():
    page = Image.new("RGB", (8, 8))
    page.save(file := BytesIO(), "TIFF", save_all=True, append_images=[page])
    return file.getvalue()


def begun(client, headers, body=b""):
    """Returns a connection on which a request has started."""
    connection = socket.create_connection((client.base_url.host, client.base_url.port), 60)
    connection.sendall(
        f"POST /predict HTTP/1.1\r\nHost: localhost\r\n{headers}\r\n\r\n".encode() + body
    )
    return connection


def test_a_body_and_a_form_get_the_json_of_predict(client):
    assert cli("predict", LIGHT_ONNX, PHOTO, "--no-pictures") == 0
    written = read("predictions/predictions.json")
    assert len(written) > 0
    assert (
        client.post("/predict", files={"any": (PHOTO.name, PHOTO.read_bytes())}).json() == written
    )
    as_curl = {"Content-Type": "application/x-www-form-urlencoded"}
    answer = client.post("/predict", content=PHOTO.read_bytes(), headers=as_curl)
    assert answer.json() == [row | {"file_name": "image"} for row in written]
    facts, index = client.get("/model").json(), read("predictions/index.json")
    assert all(facts[key] == index[key] for key in ("task", "categories", "threshold"))
    assert client.get("/health").json() == {"status": "ok"}


def test_the_other_tasks(segmenter, classifier):
    for run in (segmenter, classifier):
        predictor = Predictor(run)
        with TestClient(routes.create_app(predictor, ServeOptions()), "http://localhost") as client:
            rows = client.post("/predict", content=PHOTO.read_bytes()).json()
            assert client.post("/picture", content=PHOTO.read_bytes()).json()["tally"]
        if run == classifier:
            assert rows[0]["name"] == predictor(PHOTO).name
        else:
            labels = sum(row["category_id"] * rle.decode(row["segmentation"]) for row in rows)
            np.testing.assert_array_equal(labels, predictor(PHOTO).labels)


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        (dict(content=b""), "the body is empty"),
        (
            dict(content=PHOTO.read_bytes()[:300]),
            "image: not a readable image (image file is trunc",
        ),
        (dict(content=stack()), "has 2 pages"),
        (dict(content=str(PHOTO)), "image: not a readable image"),
        (dict(files={"file": (str(PHOTO), b"")}), "not a readable image"),
        (dict(files={"file": (None, str(PHOTO))}), "the form holds no file"),
        (dict(files=[("a", ("a", b"1")), ("b", ("b", b"2"))]), "Too many files"),
        (dict(content=b"--", headers={"Content-Type": "multipart/form-data"}), "boundary"),
    ],
)
def test_what_is_no_image_gets_400_and_no_named_path_is_opened(client, sent, cause):
    answer = client.post("/predict", **sent)
    assert (answer.status_code, cause in answer.json()["detail"]) == (400, True), answer.text


def test_no_named_url_is_fetched(client):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/a.png"
        for sent in (dict(content=url), dict(json={"url": url}), dict(files={"file": (url, url)})):
            assert client.post("/predict", params={"url": url}, **sent).status_code == 400
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def test_too_many_bytes_or_pixels_get_413_before_the_rest_is_read(client):
    with begun(client, "Content-Length: 200001") as connection:
        assert b" 413 " in connection.recv(100)
    with begun(
        client, "Transfer-Encoding: chunked", b"%x\r\n" % 300_000 + bytes(200_001)
    ) as connection:
        assert b" 413 " in connection.recv(100)
    for size, status in (((500, 500), 200), ((501, 500), 413), ((20_000, 20_000), 413)):
        Image.new("1", size).save(file := BytesIO(), "PNG")
        answer = client.post("/predict", content=file.getvalue())
        assert answer.status_code == status
        assert status == 200 or "over the limit of" in answer.json()["detail"]


def test_a_full_queue_gets_503_and_recovers(client):
    def status():
        return client.post("/predict", content=b"").status_code

    with ExitStack() as held:
        for _ in range(3):
            held.enter_context(begun(client, "Content-Length: 9"))
        wait_for(lambda: status() == 503)
        assert client.post("/predict", content=b"").headers["Retry-After"] == "1"
        assert client.get("/health").status_code == 200
    wait_for(lambda: status() == 400)


def test_bodies_that_come_slowly_or_fill_the_memory_are_refused(monkeypatch):
    app = routes.create_app(Predictor(LIGHT_ONNX), ServeOptions(max_bytes=100))
    with TestClient(app, "http://localhost") as client:
        monkeypatch.setattr(routes, "_HELD_BODIES", 0.5)
        assert [client.post("/predict", content=bytes(n)).status_code for n in (60, 40)] == [
            503,
            400,
        ]
        monkeypatch.setattr(routes, "_SECONDS_FOR_BODY", 0.01)
        monkeypatch.setattr(routes._Queue, "_receive", lambda *_: routes.asyncio.sleep(60))
        assert client.post("/predict", content=b"1").status_code == 408


def test_without_a_token_another_sites_page_gets_nothing(client):
    for headers in (
        {"Host": "rebound.example"},
        {"Origin": "http://other.example"},
        {"Origin": "null"},
    ):
        assert client.get("/model", headers=headers).status_code == 403
        assert (
            client.post("/predict", content=PHOTO.read_bytes(), headers=headers).status_code == 403
        )
    assert client.get(
        "/model", headers={"Host": "[::1]:80", "Origin": "http://[::1]:80"}
    ).is_success


def test_a_token_guards_the_model(guarded):
    for given, status in (
        (None, 401),
        (f"Bearer {TOKEN}x", 401),
        (b"Bearer \xe9", 401),
        (f"Bearer {TOKEN}", 200),
    ):
        headers = {"Host": "proxy.example"} | ({"Authorization": given} if given else {})
        assert guarded.get("/model", headers=headers).status_code == status
        for route in ("/predict", "/picture"):
            assert (
                guarded.post(route, content=PHOTO.read_bytes(), headers=headers).status_code
                == status
            )
    assert guarded.get("/health").status_code == 200


def test_it_refuses_to_start_unsafely(client, monkeypatch, capsys):
    monkeypatch.delenv("CMT_DENSE_TOKEN", raising=False)
    assert cli("serve", LIGHT_ONNX, "--host", "0.0.0.0") == 2
    assert "so it needs a token" in capsys.readouterr().err
    assert cli("serve", LIGHT_ONNX, "--port", client.base_url.port) == 2
    assert "cannot listen there (Address already in use)" in capsys.readouterr().err
    monkeypatch.setenv("CMT_DENSE_TOKEN", "short")
    assert cli("serve", LIGHT_ONNX) == 2
    assert "16 or more" in capsys.readouterr().err


def test_sigterm_finishes_the_request_under_way():
    body = PHOTO.read_bytes()
    headers = f"Content-Length: {len(body)}\r\nExpect: 100-continue"
    with running(LIGHT_ONNX) as (process, client), begun(client, headers) as connection:
        assert b" 100 " in connection.recv(100)  # so the server has taken it on
        process.send_signal(signal.SIGTERM)

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex((client.base_url.host, client.base_url.port))

        wait_for(is_closed)
        connection.sendall(body)
        head, _, answer = connection.makefile("rb").read().partition(b"\r\n\r\n")
        assert b" 200 " in head
        assert json.loads(answer)[0]["bbox"]
        assert process.wait(60) == 0


def test_the_api_keeps_to_its_description(guarded):
    import schemathesis

    url, auth = str(guarded.base_url), {"Authorization": f"Bearer {TOKEN}"}
    # Random bytes are valid by the schema, and rightly refused as no image.
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{url}/openapi.json", "--seed=0"]
    command += ["--max-examples=15", "--exclude-checks=positive_data_acceptance"]
    done = subprocess.run(
        [*command, "-H", f"Authorization: Bearer {TOKEN}"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "Tested: 4" in done.stdout
    schema = schemathesis.openapi.from_dict(guarded.get("/openapi.json").json())
    for route in ("/predict", "/picture"):
        answer = guarded.post(route, content=PHOTO.read_bytes(), headers=auth)
        assert answer.is_success
        schema[route]["POST"].validate_response(answer)


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_in_a_browser(guarded):
    from playwright.sync_api import expect, sync_playwright

    with sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=BROWSER).new_page()
        problems = []
        page.on("dialog", problems.append)
        page.on("pageerror", problems.append)
        page.goto(str(guarded.base_url))
        page.fill("#token", TOKEN)
        page.press("#token", "Tab")
        expect(page.locator("#about")).to_contain_text(f"Classes: {ODD}0")

        script = """bytes => {
            const held = new DataTransfer();
            held.items.add(new File([new Uint8Array(bytes)], "a.png"));
            return held;
        }"""
        dropped = page.evaluate_handle(script, list(PHOTO.read_bytes()))
        page.dispatch_event("#drop", "drop", {"dataTransfer": dropped})
        expect(page.locator("#tally td").first).to_contain_text(ODD)
        expect(page.locator("#picture")).to_have_js_property("naturalWidth", 1024)
        assert page.locator("img").count() == 1

        Path("<b>notes.txt").write_text("no image")
        page.set_input_files("#file", "<b>notes.txt")
        expect(page.locator("#status")).to_contain_text("<b>notes.txt: not a readable image")
        expect(page.locator("#result")).to_be_hidden()
    assert problems == []
