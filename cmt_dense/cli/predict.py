"""The `predict` command."""

import argparse
import signal
from pathlib import Path
from typing import Any

from cmt_dense.cli.commands import MODEL_HELP
from cmt_dense.data.problems import printable
from cmt_dense.errors import Interrupted, UserError
from cmt_dense.options.commands import PREDICTION_FORMATS, PredictorOptions, TrackOptions
from cmt_dense.options.declaring import add_flags

_NAMED = 3  # how many of the most uncertain images are named


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("work_dir", help=MODEL_HELP)
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="INPUT",
        help="an image, folder or video; or one stream, such as rtsp://…, or a camera, such as 0",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("predictions"),
        metavar="DIR",
        help="by default, predictions",
    )
    parser.add_argument("--no-pictures", action="store_true", help="write the results alone")
    parser.add_argument(
        "--data", type=Path, metavar="DIR", help="labels to take ids from; by default, the run's"
    )
    parser.add_argument(
        "--format",
        choices=PREDICTION_FORMATS,
        help="write a data set to correct, in place of the usual files; or, with csv, add tables",
    )
    add_flags(parser, TrackOptions)
    parser.add_argument(
        "--max-time",
        metavar="TIME",
        help="end a stream after a time such as 90s; by default, never",
    )
    add_flags(parser, PredictorOptions)


def run(
    inputs: list[str],
    out: Path,
    no_pictures: bool,
    data: Path | None,
    format: str | None,
    max_time: str | None,
    **options: Any,
) -> None:
    """Run a trained model on images, folders, videos, streams and cameras."""
    # Imported here, so that --help need not load NumPy.
    from cmt_dense.console import StopRequest
    from cmt_dense.inference.predictor import Predictor
    from cmt_dense.media.streams import is_stream

    if missing := [x for x in inputs if not (is_stream(x) or Path(x).expanduser().exists())]:
        raise UserError(f"{missing[0]}: no such file or folder")
    predictor = Predictor(**options)
    if tiling := predictor.tiling:
        print("Tiles of {} by {}, scaled by {:.3g}".format(*tiling.size, tiling.scale[0]))
    request = StopRequest()

    def stop() -> None:
        name = signal.Signals(request.signal).name
        raise Interrupted(f"stopped by {name}. To go on, repeat the command", request.signal)

    with request.listening(), request.at_once(stop):
        summary = predictor.save(
            inputs, out=out, pictures=not no_pictures, data=data, format=format, max_time=max_time
        )
    if summary.taken_up:
        print(f"{summary.taken_up} input(s) had been done by a prediction that was stopped")
    if predictor.trained.threshold is not None and (format or not no_pictures):
        reason = ", which had the best F1 on validation"
        if predictor.validated_threshold is None:
            reason = ", since the run has not found the best threshold"
        reason = reason if options["threshold"] is None else ""
        subject = "The objects have" if format else "Pictures show"
        print(f"{subject} scores from {predictor.threshold:.2f}{reason}")
    if summary.matched:
        print(f"{summary.matched} image(s) have their ids from {summary.annotations}")
    if summary.images:
        print(f"{len(summary.images)} image(s) done: {', '.join(map(str, summary.written))}")
    if summary.frames:
        from cmt_dense.inference.live import describe_frames

        print(f"{describe_frames(summary)}: {summary.written[0]}")
    if summary.counts is not None:
        counts = ", ".join(f"{count:,} {name}" for name, count in sorted(summary.counts.items()))
        print(f"Objects tracked, each counted once: {printable(counts) or 'none'}")
    for what, count in summary.lost.items():
        print(f"{what} ({count})")
    if len(unsure := list(dict.fromkeys(row["file_name"] for row in summary.to_label))) > _NAMED:
        first = printable(", ".join(unsure[:_NAMED]))
        ranking = "to_label.csv" if format else "index.json"
        print(f"The model is least sure of {first}. {ranking} ranks them all, for labelling")
    if summary.unused:
        listed = ", which index.json lists" if format in (None, "csv") else ""
        print(f"{len(summary.unused)} other file(s) were passed over{listed}")
    if summary.errors:
        first = printable(summary.errors[0])
        raise UserError(f"{len(summary.errors)} input(s) were skipped, such as {first}")
