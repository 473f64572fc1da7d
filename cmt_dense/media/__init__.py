"""Turns files of images, masks and video into arrays."""
