"""Adapts OpenMMLab to today's PyTorch: one file per gap, each saying when it can go."""

from cmt_dense.compat import environment

# Before anything imports mmengine or mmcv, which would fail with a less helpful message.
environment.require_opencv()


def install() -> None:
    """Applies the adaptations that are process-wide. `import cmt_dense` calls this."""
    from cmt_dense.compat import checkpoint, multimodal

    environment.warn_if_two_mmcv()
    environment.silence_idle_warnings()
    checkpoint.install()
    multimodal.install()


def install_for_mmseg() -> None:
    """Those that import mmseg. Importing our heads, or running a segmenter, calls this."""
    from cmt_dense.compat import class_weights, seg_focal_loss

    class_weights.install()
    seg_focal_loss.install()
