"""Teaches a backbone to give the feature maps of a trained model."""
