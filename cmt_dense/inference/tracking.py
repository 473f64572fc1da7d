"""Follows objects from frame to frame, and writes their tracks."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from typing import Any, TextIO

import numpy as np

from cmt_dense.errors import UserError
from cmt_dense.structures import LEAST_THRESHOLD, Detections
from cmt_dense.viz.tables import WriteRow

TRACKS_FOLDER = "tracks"
TRACKS_FILE = "tracks.csv"
TRACK_COLUMNS = (
    *("sequence", "track_id", "class", "best_score", "frames"),
    *("first_frame", "last_frame", "first_seconds", "last_seconds"),
)

_LOST_FRAMES = 30  # for which a track waits for its object
_FRAMES_TO_START = 2
# A track starts above the threshold by this share of it, much as in ByteTrack's own settings. Over
# many frames, most false boxes reach the threshold itself now and then.
_MARGIN = 0.2
_WEAK = 0.5  # of the threshold: the least score that may continue a track
_SAME_OBJECT = 0.7  # the IoU from which boxes of two classes are one object


def require_trackers() -> None:
    if not find_spec("trackers"):
        raise UserError("--track needs the `track` extra. Install it with: pip install trackers")


class Tracker:
    """ByteTrack, on the frames of one sequence. It ignores classes, which a model may waver on.

    It counts in frames, and not in seconds, so that a slow source or model keeps its tracks.
    """

    def __init__(self, threshold: float) -> None:
        from trackers import ByteTrackTracker

        threshold = max(threshold, LEAST_THRESHOLD)
        self._least = _WEAK * threshold
        # Its own thresholds suit a model with higher scores than a small one gives.
        self._tracker = ByteTrackTracker(
            lost_track_buffer=_LOST_FRAMES,
            minimum_consecutive_frames=_FRAMES_TO_START,
            track_activation_threshold=threshold + _MARGIN * min(threshold, 1 - threshold),
            high_conf_det_threshold=threshold,
        )

    def update(self, found: Any) -> Detections:
        """Returns the next frame's objects, with their `track_ids`."""
        import supervision

        rows = np.flatnonzero(found.scores >= self._least)
        candidates = supervision.Detections(
            found.boxes[rows], confidence=found.scores[rows], data={"row": rows}
        )
        tracked = self._tracker.update(candidates.with_nms(_SAME_OBJECT, class_agnostic=True))
        ids = np.full(len(found), -1)
        if len(tracked):
            ids[np.asarray(tracked.data["row"], int)] = tracked.tracker_id
        return replace(found, track_ids=np.where(ids < 0, -1, ids + 1))


@dataclass
class _Track:
    first: tuple[int, float | None]  # a frame, and its time
    last: tuple[int, float | None] = (0, None)
    step: int = 0
    frames: int = 0
    best_score: float = 0
    votes: Counter[int] = field(default_factory=Counter)  # the summed scores, by category


class TrackWriter:
    """Writes one sequence's boxes in MOTChallenge's format, and a table row for each object.

    It holds only the tracks that may yet go on, so an endless stream needs no more memory.
    """

    def __init__(
        self, sequence: str, names: Mapping[int, str], boxes: TextIO, write_row: WriteRow
    ) -> None:
        self.counts = Counter[str]()
        self._sequence = sequence
        self._names = names
        self._boxes = boxes
        self._write_row = write_row
        self._open: dict[int, _Track] = {}

    def add(
        self, step: int, frame: int, seconds: float | None, rows: Iterable[Mapping[str, Any]]
    ) -> None:
        """Takes a frame's rows of results. `step` counts only the frames that the tracker saw."""
        for row in (row for row in rows if row["track_id"]):
            x, y, width, height = row["bbox"]
            # The format counts frames and pixels from 1.
            box = ",".join(f"{value:.2f}" for value in (x + 1, y + 1, width, height))
            self._boxes.write(f"{frame + 1},{row['track_id']},{box},{row['score']:.4f},-1,-1,-1\n")
            track = self._open.setdefault(row["track_id"], _Track((frame, seconds)))
            track.last = frame, seconds
            track.step = step
            track.frames += 1
            track.best_score = max(track.best_score, row["score"])
            track.votes[row["category_id"]] += row["score"]
        self._finish([key for key, x in self._open.items() if step - x.step > _LOST_FRAMES + 1])

    def close(self) -> None:
        self._finish(list(self._open))

    def _finish(self, ids: Iterable[int]) -> None:
        for key in ids:
            track = self._open.pop(key)
            name = self._names[track.votes.most_common(1)[0][0]]
            self.counts[name] += 1
            frames, seconds = zip(track.first, track.last, strict=True)
            facts = name, round(track.best_score, 4), track.frames
            self._write_row([self._sequence, key, *facts, *frames, *seconds])
