"""Exports a trained model as a .safetensors or an .onnx file, by the output's suffix."""

from dataclasses import dataclass
from pathlib import Path

from cmt_dense.compat.environment import require_onnx
from cmt_dense.console import LibraryWarnings
from cmt_dense.errors import UserError
from cmt_dense.files import OutputFolder
from cmt_dense.inference.model import TrainedModel
from cmt_dense.options.commands import ExportOptions
from cmt_dense.options.wording import takes
from cmt_dense.runs.model_file import is_model_file, model_file_bytes
from cmt_dense.runs.run import Run

_MOST_FEATURE_ERROR = 1e-3  # of the features' norm
_MOST_INT8_ERROR = 0.25
_LEAST_AGREEMENT = 0.98  # near-equal scores may fall either way
_MOST_GREY_LEVELS = 0.5  # on average; the libraries round their resizing differently


@dataclass(frozen=True)
class Agreement:
    """How closely an ONNX file's outputs match PyTorch's."""

    sizes: list[tuple[int, int]]
    grey_levels: float | None  # None for a file that does not resize
    feature_error: float
    agreed: int
    compared: int
    unit: str
    int8_error: float | None = None  # the int8 model's `feature_error`; other fields are float32's

    @property
    def holds(self) -> bool:
        return (
            (self.grey_levels or 0) <= _MOST_GREY_LEVELS
            and self.feature_error <= _MOST_FEATURE_ERROR
            and (self.int8_error or 0) <= _MOST_INT8_ERROR
            and self.agreed >= _LEAST_AGREEMENT * self.compared
        )

    def __str__(self) -> str:
        answers = f"{self.agreed:,} of {self.compared:,} {self.unit} agree"
        sizes = ", ".join(f"{width} by {height}" for width, height in self.sizes)
        features = "features differ"
        if self.grey_levels is not None:
            features = f"resized pixels differ by {self.grey_levels:.2f} grey levels, features"
        text = f"at {sizes}: {features} by {self.feature_error:.0e}, and "
        text += answers if self.compared else "neither finds objects"
        if self.int8_error is not None:
            text += f". In int8, features differ by {self.int8_error:.1%}"
        return text


@dataclass(frozen=True)
class Exported:
    """A file that `export` wrote. Pass it wherever a model's path is taken."""

    path: Path
    agreement: Agreement | None  # with PyTorch; None for a .safetensors file

    def __fspath__(self) -> str:
        return str(self.path)


@takes(ExportOptions)
def export(options: ExportOptions) -> Exported:
    """Writes a trained model as one file, as `cmt-dense export` does.

    `model` is what `train` returned, a work directory, a checkpoint in one, a .safetensors file,
    or a config that `checkpoint` fits. `out` ends in .safetensors, for cmt-dense itself, or in
    .onnx, for other runtimes. The keywords are the command's flags.
    """
    out = Path(options.out)
    if out.is_dir() or not (out.suffix == ".onnx" or is_model_file(out)):
        raise UserError(f"--out {out}: must be a file whose name ends in .onnx or .safetensors")
    if options.batch_size and not options.portable:
        raise UserError("--batch-size needs --portable, since other files take one image")
    output = OutputFolder(out.parent)
    output.require_replaceable(out.name)
    with LibraryWarnings():
        if is_model_file(out):
            output.write(out.name, _model_file(options, out))
            return Exported(out, None)
        require_onnx("export to ONNX", writes=True)
        from cmt_dense.inference.export.as_onnx import write_onnx
        from cmt_dense.inference.export.portable import write_portable

        return Exported(out, (write_portable if options.portable else write_onnx)(options))


def _model_file(options: ExportOptions, out: Path) -> bytes:
    if options.int8 or options.images or not options.resize:
        raise UserError(f"{out}: --int8, --images and --no-resize are for an .onnx file")
    if options.portable or options.standard_ops:
        raise UserError(f"{out}: --portable and --standard-ops are for an .onnx file")
    trained = TrainedModel(Run.open(options.model, options.checkpoint), options, "cpu")
    state = trained.model.state_dict()
    return model_file_bytes(trained.cfg, state, trained.exported_facts(), trained.threshold)
