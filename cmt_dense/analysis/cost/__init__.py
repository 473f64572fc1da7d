"""Counts a model's parameters and multiply-adds."""

from cmt_dense.analysis.cost.counting import config_cost, model_cost

__all__ = ["config_cost", "model_cost"]
