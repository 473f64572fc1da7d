"""The error for an operator that only a compiled mmcv has."""

from cmt_dense.errors import UserError


class MissingOperatorError(UserError, NotImplementedError):
    def __str__(self) -> str:
        return (
            f"the mmcv operator {self.args[0]!r} is not among those that cmt-dense supplies. "
            "It needs a compiled mmcv 2.1.0 in place of mmcv-lite: see "
            "https://mmcv.readthedocs.io/en/latest/get_started/build.html, and then install "
            "cmt-dense with `pip install --no-deps`."
        )
