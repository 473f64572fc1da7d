import os
import shutil
import subprocess
from pathlib import Path

import pytest
from PIL import Image

import cmt_dense
from cmt_dense.viz.pages import rendered
from tests.helpers import cli, contents, edited_copy, rows_of

TASKS = ["detection", "instance", "semantic", "classification"]
BROWSER = shutil.which("chromium") or shutil.which("google-chrome")


@pytest.mark.parametrize("learned", TASKS, indirect=True)
def test_every_image_is_ranked_and_every_suspect_cropped(learned):
    run, data, images = learned
    assert cli("review", run, "--data", data, "--out", "out") == 0
    suspects, ranked = rows_of("out/suspects.csv"), rows_of("out/images.csv")
    assert sorted(Path(row["file_name"]).name for row in ranked) == sorted(
        file.name for file in images.rglob("*") if file.is_file()
    )
    scores = [float(row["score"]) for row in suspects]
    assert scores == sorted(scores, reverse=True)
    assert ranked[0]["file_name"] == suspects[0]["file_name"]
    assert {max(Image.open(f"out/crops/{row['rank']}.jpg").size) for row in suspects} == {224}


@pytest.mark.parametrize("learned", ["detection"], indirect=True)
def test_unlabelled_objects_are_found_and_a_training_split_is_warned_of(
    learned, shapes, detector, capsys
):
    run, data, _ = learned
    emptied = edited_copy(data, "emptied", lambda d: d.update(annotations=d["annotations"][:1]))
    found = cmt_dense.review(run, data=emptied)
    assert (found.folder, found.suspects[0]["kind"]) == (run / "review", "missing")
    assert "was trained on" not in capsys.readouterr().err
    assert len(cmt_dense.review(detector, split="train", out="train").images) == 8
    assert "was trained on 8 of these 8 images" in capsys.readouterr().err


def test_a_second_review_replaces_the_first_unless_someone_has_edited_it(detector, capsys):
    assert cli("review", detector, "--out", "out") == cli("review", detector, "--out", "out") == 0
    with Path("out/suspects.csv").open("a") as file:
        file.write("checked up to here\n")
    before = contents("out")
    assert cli("review", detector, "--out", "out") == 2
    assert "suspects.csv: has changed" in capsys.readouterr().err
    assert contents("out") == before


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_filters_pages_and_keeps_names_text(tmp_path):
    odd = "</script><b id=x>"
    rows = [[f"{n}.jpg", "missing", 0.9, None, "cat"] for n in range(5000)]
    rows += [[f"{odd}.jpg", "class", 0.5, odd, "cat"]]
    kinds = {"missing": "Missing", "class": "Class"}
    page = rendered("review.html.jinja", facts={}, notes=[], rows=rows, kinds=kinds, crops="crops")

    def shown(script=""):
        (file := tmp_path / "page.html").write_bytes(page + f"<script>{script}</script>".encode())
        flags = ["--headless", "--disable-gpu", "--disable-background-networking", "--dump-dom"]
        flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
        words = [BROWSER, *flags, f"--user-data-dir={tmp_path / 'profile'}", file.as_uri()]
        return subprocess.run(words, capture_output=True, text=True, timeout=120).stdout

    second = shown("byId('next').click()")
    assert (second.count("<figure>"), "61 to 120 of 5001" in second) == (60, True)
    filtered = shown("byId('kind').value = 'class'; byId('kind').oninput()")
    assert filtered.count("<figure>") == 1
    assert "<bdi>&lt;/script&gt;&lt;b id=x&gt;</bdi>" in filtered
