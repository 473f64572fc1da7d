"""The learning rate of pretraining."""

from typing import Any

from cmt_dense.engine.options.schedule import MAX_WARM_UP_SHARE

_WARM_UP_STEPS = 100


def constant_then_decay(steps: int, decay: float) -> dict[str, Any]:
    """Config options for a warm-up, a constant rate, and a linear fall over a share of the steps.

    Until the fall begins, nothing depends on the run's length. So a run without one can be taken
    further by another, and the fall can be left to the last of them.
    """
    warm_up = min(_WARM_UP_STEPS, int(MAX_WARM_UP_SHARE * steps))
    start_of_decay = max(warm_up, round(steps * (1 - decay)))
    ramps: list[dict[str, Any]] = [
        {"type": "LinearLR", "start_factor": 0.01, "begin": 0, "end": warm_up},
        {"type": "PolyLR", "power": 1.0, "begin": start_of_decay, "end": steps},
    ]
    # A ramp of one step would set its starting factor and never lift it.
    ramps = [ramp | {"by_epoch": False} for ramp in ramps if ramp["end"] - ramp["begin"] >= 2]
    return {
        "param_scheduler": ramps or None,
        "train_cfg.max_iters": steps,
        "train_cfg.val_interval": steps,
    }
