"""Losses that the recipes add to OpenMMLab's."""
