"""Times `check` on generated sets: its annotations beside pycocotools' load, and then all of it.

Run it with `python tools/check_benchmark.py`.
"""

import io
import json
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from multiprocessing import get_context
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image
from pycocotools.coco import COCO

from cmt_dense import check
from cmt_dense.analysis.speed.memory import PeakMemory
from cmt_dense.data.cache import reading_once
from cmt_dense.data.checks.images import LEAK, NEAR_COPY
from cmt_dense.data.checks.objects import check_objects, object_tables
from cmt_dense.data.discovery import OBJECTS
from cmt_dense.viz.tables import table

_COCO_IMAGES = 118_000
_COCO_ANNOTATIONS = 860_000
_FRAMES = 10
_POINTS = 24  # of a polygon, which gives about the bytes of COCO's own file


def write_set(folder: Path, share: float) -> None:
    """`share` of COCO's size. The images are empty files, which are found but not read."""
    random = np.random.default_rng(0)
    count = round(share * _COCO_IMAGES)
    (folder / "train").mkdir(parents=True)
    images = [
        {"id": number, "file_name": f"{number:012}.jpg", "width": 640, "height": 480}
        for number in range(count)
    ]
    for image in images:
        (folder / "train" / str(image["file_name"])).touch()
    annotations = []
    for number in range(round(share * _COCO_ANNOTATIONS)):
        corner = random.uniform(0, 240, 2)
        size = random.uniform(4, 240, 2)
        annotations.append(
            {
                "id": number,
                "image_id": int(random.integers(count)),
                "category_id": int(random.integers(80)),
                "bbox": np.round([*corner, *size], 2).tolist(),
                "segmentation": [
                    (corner + size * random.random((_POINTS, 2))).round(2).ravel().tolist()
                ],
                "area": float(size.prod() / 2),
                "iscrowd": 0,
            }
        )
    categories = [{"id": number, "name": f"class {number}"} for number in range(80)]
    (folder / "annotations").mkdir()
    document = {"images": images, "annotations": annotations, "categories": categories}
    (folder / "annotations/train.json").write_text(json.dumps(document))


def measure(is_ours: bool, folder: Path) -> tuple[float, float]:
    """Seconds, and the peak megabytes added."""
    memory = PeakMemory("cpu")
    started = time.perf_counter()
    with reading_once(), redirect_stdout(io.StringIO()):
        if is_ours:
            split = OBJECTS.find(folder)["train"]
            check_objects({"train": split}, images=False)
            object_tables({"train": split.read(masks=True)})
        else:
            _held = COCO(folder / "annotations/train.json")
        return time.perf_counter() - started, memory.extra_megabytes() or float("nan")


def compare(shares: tuple[float, ...] = (0.1, 1), repeats: int = 3) -> str:
    """The two take turns, each time in a new process."""
    rows = [["images", "pycocotools s", "MB", "check s", "MB", "time ratio", "memory ratio"]]
    for share in shares:
        runs: dict[bool, list[tuple[float, float]]] = {False: [], True: []}
        with tempfile.TemporaryDirectory() as temporary:
            write_set(folder := Path(temporary, "data"), share)
            for is_ours in (False, True) * repeats:
                with ProcessPoolExecutor(1, get_context("spawn")) as process:
                    runs[is_ours].append(process.submit(measure, is_ours, folder).result())
        theirs, ours = ([median(x) for x in zip(*found, strict=True)] for found in runs.values())
        figures = (*theirs, *ours, *np.divide(ours, theirs))
        rows.append([f"{round(share * _COCO_IMAGES):,}", *(f"{x:.2f}" for x in figures)])
    return table(rows)


def write_videos(folder: Path, count: int) -> None:
    """Small JPEGs with one box each and no split. Each ten show one scene, under shuffled names."""
    random = np.random.default_rng(0)
    folder.mkdir()
    rows = ["image,class,xmin,ymin,xmax,ymax"]
    for position, number in enumerate(random.permutation(count)):
        if position % _FRAMES == 0:
            cells = random.integers(0, 256, (6, 8, 3), np.uint8)
            scene = np.array(Image.fromarray(cells).resize((160, 120)))
        frame = (scene + random.normal(0, 8, (120, 160, 1))).clip(0, 255).astype(np.uint8)
        Image.fromarray(frame).save(folder / f"{number}.jpg")
        rows.append(f"{number}.jpg,scene {position // _FRAMES % 5},10,10,{20 + position % 99},90")
    (folder / "labels.csv").write_text("\n".join(rows))


def scaling(counts: tuple[int, ...] = (5000, 50_000)) -> str:
    """Times the whole check, with the search for near copies, and counts those that it missed."""
    rows = [["images", "check s", "ms per image", "val images", "of them like one in train"]]
    for count in counts:
        with tempfile.TemporaryDirectory() as temporary:
            write_videos(folder := Path(temporary, "data"), count)
            started = time.perf_counter()
            report = check(folder)
            seconds = time.perf_counter() - started
        leaked = sum(problem.kind in (LEAK, NEAR_COPY) for problem in report.problems)
        figures = f"{seconds:.1f}", f"{1000 * seconds / count:.2f}", str(len(report.files["val"]))
        rows.append([f"{count:,}", *figures, str(leaked)])
    return table(rows)


if __name__ == "__main__":
    print(compare())
    print(scaling())
