"""Defines the interface of a task. Code outside this package never branches on the task."""

import re
from abc import abstractmethod
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.config import Config

from cmt_dense.errors import UserError
from cmt_dense.media.header import Size
from cmt_dense.postprocessing import Arrays, Found, Postprocessing
from cmt_dense.runs.config_tree import dicts_in
from cmt_dense.runs.record import RunRecord, Setup
from cmt_dense.tasks.image_size import resize_step, scale_pipelines

WEAK = 0.25  # of the best possible score
_NEVER = 0.02

Axes = Mapping[str, Mapping[int, str]]  # each tensor's name, and the names of its free axes
Step = dict[str, Any]  # of a pipeline


class Figure(NamedTuple):
    """A headline metric, and how it is shown."""

    key: str  # in metrics.json
    title: str  # in the report
    said: str = ""  # its label on the console. Only figures that have one are printed and plotted
    digits: int = 2

    def text(self, metrics: Mapping[str, Any]) -> str:
        return f"{metrics[self.key]:.{self.digits}f}"


class Task(Postprocessing[Found]):
    noun: str  # one of its models, in a message
    scope: str  # the OpenMMLab library that its models come from
    dataset: str  # the registered data set that reads its labels
    metric: str  # the registered metric that scores its predictions
    recipe: str  # the shipped config that `train` uses by default, from scratch
    pretrained_recipe: str  # the same, from pretrained weights
    pickler = "mmengine.DumpResults"  # the metric that writes `test --out`
    adamw = (1e-4, 0.05)  # the rate and the weight decay of a transformer, at a batch of 16
    headlines: Sequence[Sequence[Figure]]  # a sequence per line. The first scored picks best.pth
    outputs: Axes  # of an exported file
    unit: str  # what `agreement` counts

    @abstractmethod
    def claims(self, cfg: Config, model: Any) -> bool:
        """Whether a config is for this task. `model` is its model, without the --tta wrapper."""

    def require_library(self, source: object) -> None:
        """Raises if what a config of this task needs is not installed."""

    def patch_library(self) -> None:
        """Applies the patches that the task's library needs. It runs before a model is built."""

    def obstacle_on_mps(self, cfg: Config) -> str | None:
        """Returns why the model cannot run on Apple's `mps` device, or None if it can."""
        parts = dicts_in(cfg.model)
        if self.scope == "mmdet" or any(str(p.get("type")).startswith("mmdet.") for p in parts):
            return "mmdet cannot index its results on mps"
        return None

    def restore(self, setup: Setup, record: RunRecord) -> None:
        """Repeats the changes that `TaskData.fit_to_data` made in the run that `record` is from."""

    # Command-line options.

    def image_size(self, cfg: Config) -> tuple[int, ...] | None:
        """Returns the config's image size as --image-size would give it, or None if it has none."""
        return tuple(resize["scale"]) if (resize := resize_step(cfg)) else None

    def set_image_size(self, cfg: Config, size: Sequence[int]) -> None:
        scale_pipelines(cfg, size)

    def set_max_objects(self, cfg: Config, count: int) -> None:
        raise UserError("--max-objects needs a detector with max_per_img in its test_cfg")

    def require_any_size(self, option: str) -> None:
        """Raises if the model cannot take images of any size, as `option` (say --tile) needs."""

    def scale_with_backbone(self, cfg: Config, size: Size, ratio: float) -> None:
        """Scales the image size with the backbone's native size, unless the data decides it."""

    @abstractmethod
    def flip_tta(self, cfg: Config, steps: list[Step], pack: Step) -> tuple[Step, list[Step]]:
        """Returns the --tta model that merges two views, and the steps that follow the flip."""

    # Evaluation.

    def evaluator(self, max_objects: int | None) -> dict[str, Any]:
        """Returns the evaluator's config for a model file, which stores none."""
        return {"type": self.metric}

    def figures_in(self, metrics: Mapping[str, Any]) -> list[Figure]:
        return [figure for line in self.headlines for figure in line if figure.key in metrics]

    def summary(self, metrics: Mapping[str, Any]) -> list[str]:
        said = ([f for f in line if f.said and f.key in metrics] for line in self.headlines)
        return [", ".join(f"{f.said} {f.text(metrics)}" for f in line) for line in said if line]

    def is_weak(self, metrics: Mapping[str, Any]) -> bool:
        """Whether the headline figure is low, or some class is all but never found."""
        if not (figures := self.figures_in(metrics)):
            return False
        best = 1 if figures[0].digits > 2 else 100  # the others are percentages
        by_class = [x for key, x in metrics.items() if re.search(r"(AP|IoU|class)/.", key)]
        return metrics[figures[0].key] < WEAK * best or min(by_class, default=best) < _NEVER * best

    def output_files(self, out: str, images: Sequence[Path]) -> tuple[Path, list[str]]:
        """Returns the folder that `test --out` writes into, and the names of its files."""
        if not out.endswith((".pkl", ".pickle")):
            raise UserError(f"--out {out}: must end in .pkl or .pickle")
        return Path(out).parent, [Path(out).name]

    def keep_output(self, cfg: Config, out: str, folder: Path) -> None:
        """Sets up the test evaluator to write the files of `test --out` into `folder`."""
        holder = cfg
        key = "test_evaluator"
        if "metrics" in cfg.test_evaluator:
            holder = cfg.test_evaluator
            key = "metrics"
        metrics = holder[key] if isinstance(holder[key], list | tuple) else [holder[key]]
        pickler = {"type": self.pickler, "out_file_path": str(folder / Path(out).name)}
        holder[key] = [*metrics, pickler]

    def pictures_folder(self, log_dir: str, show_dir: str) -> Path:
        """Returns where the stock scripts put the pictures of --show-dir."""
        return Path(log_dir, show_dir)

    @abstractmethod
    def show_with(self, runner: Any, hook: Any, folder: Path | None) -> None:
        """Turns on a Runner's stock visualization hook, which then saves into `folder`."""

    # Prediction.

    def predicted_classes(self, cfg: Config, trained_on: Sequence[str]) -> Sequence[str]:
        return trained_on

    def limit_memory(self, cfg: Config, classes: int, packed: dict[str, Any]) -> None:
        """May lower the output size for a huge image, to save memory. `read` scales it back up."""

    def predict_all(
        self, cfg: Config, model: Any, predict: Callable[[], list[Found]], threshold: float
    ) -> list[Found]:
        """Calls `predict`, and again with higher limits if those may have cut its results short."""
        return predict()

    def batch_key(self, packed: dict[str, Any]) -> Hashable:
        """Returns a key that is equal for images that may share a batch.

        Images of different sizes may not, since padding would change what attention sees.
        """
        return packed["inputs"].shape

    @abstractmethod
    def read(
        self, sample: Any, size: Size, classes: Sequence[str], model: Any, is_tile: bool
    ) -> Found:
        """Converts the model's output for an image of this size into a prediction."""

    def labelled_sample(self, record: dict[str, Any], size: Size) -> Any:
        """Returns the data sample of a data set's record, without loading or resizing its image."""
        raise NotImplementedError

    @abstractmethod
    def fill(self, sample: Any, found: Found) -> None:
        """Puts a prediction into a data sample, where the metrics look for the model's."""

    @abstractmethod
    def classes_to_label(self, classes: Sequence[str], form: str) -> list[str]:
        """Returns the classes that `predict --format` writes, or raises if it cannot."""

    # Export.

    @abstractmethod
    def agreement(self, found: Arrays, sample: Any) -> tuple[int, int]:
        """Returns how many of an ONNX file's results match PyTorch's, and how many there are."""


AnyTask = Task[Any]
