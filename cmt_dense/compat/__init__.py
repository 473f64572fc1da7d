"""Adapts OpenMMLab to today's PyTorch: one file per gap, each saying when it can go."""


def install() -> None:
    """Applies the adaptations that are process-wide, once mmengine is imported."""
    from cmt_dense.compat import checkpoint, multimodal, thin_images
    from cmt_dense.compat.configs import speed_up_bases

    checkpoint.install()
    speed_up_bases()
    multimodal.install()
    thin_images.install()


def install_for_mmseg() -> None:
    """Those that import mmseg. Importing our heads, or running a segmenter, calls this."""
    from cmt_dense.compat.mmseg_patches import patch_accuracy, patch_class_weights, patch_focal_loss

    patch_class_weights()
    patch_accuracy()
    patch_focal_loss()
