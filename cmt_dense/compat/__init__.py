"""Patches OpenMMLab and its dependencies where they fall short. Each patch says when it can go."""


def install() -> None:
    """Applies the adaptations that are process-wide, once mmengine is imported."""
    from cmt_dense.compat import checkpoint, multimodal, thin_images
    from cmt_dense.compat.configs import speed_up_bases

    checkpoint.install()
    speed_up_bases()
    multimodal.install()
    thin_images.install()


def install_for_mmseg() -> None:
    """Applies the patches that import mmseg, when our heads are imported or a segmenter runs."""
    from cmt_dense.compat.mmseg_patches import patch_accuracy, patch_class_weights, patch_focal_loss

    patch_class_weights()
    patch_accuracy()
    patch_focal_loss()
