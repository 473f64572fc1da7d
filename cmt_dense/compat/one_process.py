"""Builds a sampler over the whole data set in a distributed run.

OpenMMLab's samplers ask for their rank by themselves. Can go when they take it as an argument.
"""

from typing import Any
from unittest.mock import patch

from mmengine.registry import DATA_SAMPLERS


def whole_sampler(settings: dict[str, Any], dataset: Any, seed: int) -> Any:
    with patch("mmengine.dist.utils.is_distributed", lambda: False):
        return DATA_SAMPLERS.build(settings, default_args={"dataset": dataset, "seed": seed})
