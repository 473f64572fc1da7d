"""Run a trained model on images, folders and videos."""

import argparse
import signal
from pathlib import Path
from typing import Any

from cmt_dense.cli.common import add_cfg_options, add_image_size, positive_int
from cmt_dense.data.problems import printable
from cmt_dense.errors import Interrupted, UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work_dir", help="a work directory, a checkpoint in one, or a config")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="an image, folder or video")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("predictions"),
        metavar="DIR",
        help="by default, predictions",
    )
    parser.add_argument("--checkpoint", metavar="FILE", help="by default, the run's last")
    parser.add_argument(
        "--tile",
        nargs="*",
        type=positive_int,
        metavar="SIDE",
        help="cut large images into tiles: of SIDE, of W H or, alone, as the training images were",
    )
    parser.add_argument(
        "--overlap", type=float, default=0.25, metavar="F", help="of tiles; by default, 0.25"
    )
    parser.add_argument(
        "--scale", type=float, metavar="F", help="resizes tiles; by default, as in training"
    )
    parser.add_argument(
        "--threshold",
        type=float,
        metavar="F",
        help="the least score of an object in a picture; by default, the best on validation",
    )
    parser.add_argument("--no-pictures", action="store_true", help="write the results alone")
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="labels to take ids from; by default, the run's"
    )
    add_image_size(parser, help="by default, that of the training")
    parser.add_argument(
        "--max-objects", type=positive_int, metavar="N", help="to keep in an image or a tile"
    )
    parser.add_argument("--device", help="such as cpu or cuda:1; by default, CUDA if there is one")
    add_cfg_options(parser)


def run(
    inputs: list[str],
    out: Path,
    tile: list[int] | None,
    no_pictures: bool,
    data: Path | None,
    **options: Any,
) -> None:
    if tile is not None and len(tile) > 2:
        raise UserError("--tile takes a side, or a width and a height")
    if missing := [given for given in inputs if not Path(given).expanduser().exists()]:
        raise UserError(f"{missing[0]}: no such file or folder")
    # Imported here, so that --help need not load mmdet.
    from cmt_dense.engine.stopping import StopRequest
    from cmt_dense.inference.predictor import Predictor

    predictor = Predictor(tile=tile is not None and (tile or True), **options)
    if tiling := predictor.tiling:
        print("Tiles of {} by {}, scaled by {:.3g}".format(*tiling.size, tiling.scale[0]))
    request = StopRequest()

    def stop() -> None:
        name = signal.Signals(request.signal).name
        raise Interrupted(f"stopped by {name}. To go on, repeat the command", request.signal)

    with request.listening(), request.at_once(stop):
        summary = predictor.save(inputs, out=out, pictures=not no_pictures, data=data)
    if summary.taken_up:
        print(f"{summary.taken_up} input(s) had been done by a prediction that was stopped")
    if predictor.task in ("detection", "instance") and not no_pictures:
        reason = ", which had the best F1 on validation"
        if predictor.validated_threshold is None:
            reason = ", since the run has not found the best threshold"
        reason = reason if options["threshold"] is None else ""
        print(f"Pictures show scores from {predictor.threshold:.2f}{reason}")
    if summary.matched:
        print(f"{summary.matched} image(s) have their ids from {summary.annotations}")
    if summary.images:
        print(f"{len(summary.images)} image(s) done: {', '.join(map(str, summary.written))}")
    if summary.errors:
        first = printable(summary.errors[0])
        raise UserError(f"{len(summary.errors)} input(s) were skipped, such as {first}")
