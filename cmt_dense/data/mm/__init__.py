"""The data sets and the augmentation that OpenMMLab's loaders use."""
