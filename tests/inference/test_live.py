"""Cameras and streams, against servers on loopback."""

import json
import shutil
import signal
import ssl
import subprocess
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from cmt_dense import Predictor, UserError
from cmt_dense.media import streams
from cmt_dense.media.header import Moment
from cmt_dense.media.video import VideoWriter, read_frames
from tests.helpers import (
    LIGHT_IMAGES,
    LIGHT_ONNX,
    cli,
    contents,
    free_port,
    read,
    rows_of,
    serving,
    wait_for,
)
from tests.inference.streaming import camera, grey, number_of, rtsp_server


@pytest.fixture(scope="module")
def predictor():
    return Predictor(LIGHT_ONNX)


def lines_of(folder):
    return [json.loads(x) for x in (folder / "predictions.jsonl").read_text().splitlines()]


def test_a_slow_model_gets_the_newest_frame_and_learns_how_many_it_missed(predictor):
    with camera() as server, closing(predictor.predict(server.url)) as results:
        first = next(results)
        stream = first.source.stream
        wait_for(lambda: stream._newest and stream._newest[2] >= first.frame + 20)
        second = next(results)
    assert second.moment.skipped == second.frame - first.frame - 1 >= 19
    assert number_of(second.image) == second.frame % 60


def test_a_stream_that_drops_is_opened_again(predictor, capsys):
    with camera(per_connection=40) as server, closing(predictor.predict(server.url)) as results:
        later = next(result for result in results if result.frame >= 45)
    assert later.source.stream.drops >= 1
    assert "has dropped" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM"])
def test_results_come_at_once_and_a_signal_leaves_whole_files(name):
    photo = np.array(Image.open(min(LIGHT_IMAGES.rglob("*.png"))).convert("RGB"))
    with camera(lambda _: photo) as server:
        address = server.url.replace("//", "//me:hunter2@") + "?key=hunter2"
        command = [sys.executable, "-m", "cmt_dense", "predict", LIGHT_ONNX, address]
        command += ["--format", "csv", "--threshold", "0.05", *["--track"] * (name == "SIGINT")]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
            try:
                wait_for(
                    lambda: any(x.read_text().count("\n") > 9 for x in Path().rglob("counts.csv"))
                )
                process.send_signal(getattr(signal, name))
                printed = process.communicate(timeout=60)[0]
            finally:
                process.kill()
    assert process.returncode == 0, printed
    (folder,) = Path("predictions").iterdir()
    index, lines = read(folder / "index.json"), lines_of(folder)
    assert (index["finished"], index["frames"]) == (True, len(lines))
    assert index["frames"] + index["skipped"] == lines[-1]["frame"] + 1
    assert f"{len(lines)} frame(s) done, and {index['skipped']} skipped".encode() in printed
    assert len(list(read_frames(folder / "pictures.mp4"))) == len(lines)
    assert len(rows_of(folder / "counts.csv")) == len(lines)
    assert len(rows_of(folder / "objects.csv")) == sum(len(x["predictions"]) for x in lines) > 0
    assert not any(b"hunter2" in data for data in [printed, *contents(folder).values()])
    if name == "SIGINT":  # nothing moves, so every object keeps its id
        ids = {row["track_id"] for line in lines for row in line["predictions"]} - {None}
        assert len(rows_of(folder / "tracks.csv")) == sum(index["counts"].values()) == len(ids) > 0
        assert {row["track_id"] for row in lines[-1]["predictions"]} >= ids


def test_each_recording_gets_a_folder_of_its_own(predictor, segmenter):
    with camera() as server:
        first = predictor.save(server.url, out="out", max_time=1, pictures=False)
        second = Predictor(segmenter).save(server.url, out="out", max_time="1s", pictures=False)
    assert first.written != second.written
    assert len(lines_of(first.written[0])) == first.frames > 0
    assert lines_of(second.written[0])[0]["predictions"][0]["segmentation"]["size"] == [48, 64]


def test_an_address_that_has_an_end_gives_every_frame(predictor, tmp_path):
    with closing(VideoWriter(tmp_path / "clip.mp4")) as writer:
        for number in range(12):
            writer.write(Image.fromarray(grey(number)), Moment(number / 25, 1 / 25))
    Image.fromarray(grey(7)).save("photo.jpg")
    with serving(tmp_path) as url:
        assert [number_of(x.image) for x in predictor.predict(f"{url}/clip.mp4")] == [*range(12)]
        assert [number_of(x.image) for x in predictor.predict(f"{url}/photo.jpg")] == [7]


def test_a_playlist_cannot_name_a_local_file(predictor, tmp_path):
    with av.open("secret.ts", "w") as file:
        stream = file.add_stream("mpeg2video", 25)
        for number in [*range(10), None]:
            file.mux(
                stream.encode(number if number is None else av.VideoFrame.from_ndarray(grey(1)))
            )
    for name, address in (("own", "secret.ts"), ("local", f"file:{tmp_path}/secret.ts")):
        lines = ["#EXTM3U", "#EXT-X-TARGETDURATION:1", "#EXTINF:0.4,", address, "#EXT-X-ENDLIST"]
        Path(f"{name}.m3u8").write_text("\n".join(lines))
    with serving(tmp_path) as url:
        own, local = (next(predictor.predict(f"{url}/{name}.m3u8")) for name in ("own", "local"))
    assert own.error is None
    assert "cannot be read" in local.error


@pytest.mark.parametrize(
    ("address", "name"),
    [
        ("rtsp://me:hun@ter2@cam:554/live", "rtsp://cam:554"),
        ("rtsp://cam/user=me_password=hunter2", "rtsp://cam"),
        ("http://me:hun?ter2@cam/live", "http://stream"),
        ("http://cam/live?user=me@home&key=hunter2", "http://stream"),
    ],
)
def test_a_streams_name_holds_no_password(address, name):
    assert streams.Stream(address).name == name


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_an_encrypted_stream_needs_a_trusted_certificate(predictor, monkeypatch):
    words = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key.pem -out cert.pem"
    names = ["-subj", "/CN=localhost", "-addext", "subjectAltName=DNS:localhost"]
    subprocess.run([*words.split(), *names], check=True, capture_output=True)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain("cert.pem", "key.pem")
    with camera(tls=context) as server:
        address = f"https://localhost:{server.server_port}"
        assert "cannot be read" in next(predictor.predict(address)).error
        monkeypatch.setenv("SSL_CERT_FILE", "cert.pem")
        with closing(predictor.predict(address)) as results:
            assert next(results).error is None


def test_a_camera_is_named_by_its_number(predictor, monkeypatch):
    opened = []

    def pattern(name):
        opened.append(name)
        return {"file": "testsrc=size=64x48,realtime", "format": "lavfi"}

    monkeypatch.setattr(streams, "_camera_settings", pattern)
    for given in (0, "1", "/dev/video92", "camera:Front door"):
        with closing(predictor.predict(given)) as results:
            assert next(results).image.shape == (48, 64, 3)
    assert opened == ["0", "1", "92", "Front door"]
    Path("1").mkdir()
    assert not streams.is_stream("1")


def test_bad_sources_fail_at_once_and_write_nothing(predictor, capsys):
    address = f"rtsp://me:hunter2@127.0.0.1:{free_port()}/cam"
    for inputs, message in (
        ([address], ": cannot be read (Connection refused)"),
        ([address, LIGHT_IMAGES], "must be the only input"),
        (["ftp://127.0.0.1/a"], "a stream must be one of rtsp"),
        ([address, "--format", "coco"], "takes neither --track nor a stream"),
        ([address, "--max-time", "soon"], "must be a time such as"),
        ([LIGHT_IMAGES, "--max-time", "1s"], "is for a camera or a stream"),
    ):
        assert cli("predict", LIGHT_ONNX, *inputs) == 2
        errors = capsys.readouterr().err
        assert message in errors
        assert "hunter2" not in errors
    assert not list(Path().iterdir())
    with pytest.raises(UserError, match=r"use Predictor\.predict"):
        predictor(address)


@pytest.mark.skipif(not shutil.which("mediamtx"), reason="needs MediaMTX on the PATH")
def test_rtsp_with_a_password_outlasts_a_restart_of_its_server(predictor):
    port = free_port()
    with rtsp_server(port) as address:
        assert "Unauthorized" in next(predictor.predict(address.replace("hunter2", "no"))).error
        results = predictor.predict(address)
        before = list(islice(results, 10))
    with rtsp_server(port), closing(results):
        after = list(islice(results, 10))
    assert [result.error for result in before + after] == [None] * 20
    assert after[-1].source.stream.drops == 1
    assert len({number_of(result.image) for result in after}) > 5
