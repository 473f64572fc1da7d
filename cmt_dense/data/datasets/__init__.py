"""The data sets that mmengine loads from."""
