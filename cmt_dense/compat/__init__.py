"""Adapts OpenMMLab to today's PyTorch: one file per gap, each saying when it can go."""


def install() -> None:
    """Applies the adaptations that are process-wide, once mmengine is imported."""
    from cmt_dense.compat import checkpoint, config_bases, multimodal, thin_images

    checkpoint.install()
    config_bases.install()
    multimodal.install()
    thin_images.install()


def install_for_mmseg() -> None:
    """Those that import mmseg. Importing our heads, or running a segmenter, calls this."""
    from cmt_dense.compat import class_weights, seg_accuracy, seg_focal_loss

    class_weights.install()
    seg_accuracy.install()
    seg_focal_loss.install()
