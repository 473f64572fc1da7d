"""Writes model-index.yml, which `cmt-dense configs` and `mim search` read.

Run it after adding or changing a config. Each config's first line says what it is for.
"""

from pathlib import Path
from typing import Any

import yaml

from cmt_dense import shipped
from cmt_dense.analysis.cost import Breakdown, config_cost
from cmt_dense.models.variants import title_of
from cmt_dense.models.weights import DEFAULT_WEIGHTS

_CONFIGS = "CMT"
_WEIGHTS = "Starting weights"
_PAPER = {
    "Title": "CMT: Convolutional Neural Networks Meet Vision Transformers",
    "URL": "https://arxiv.org/abs/2107.06263",
}


def purpose_of(name: str) -> str:
    first = Path(shipped.config(name)).read_text(encoding="utf-8").partition("\n")[0]
    if not first.startswith("# "):
        raise ValueError(f"{name}: its first line must be a comment that says what it is for")
    return first.removeprefix("# ").removesuffix(" Pass --data DIR.").removesuffix(".")


def config_entry(name: str) -> dict[str, Any]:
    metadata = _metadata(purpose_of(name), config_cost(name))
    entry = {"Name": name, "In Collection": _CONFIGS, "Config": f"configs/{name}.py"}
    return {**entry, "Metadata": metadata}


def weights_entry(arch: str) -> dict[str, Any]:
    source = DEFAULT_WEIGHTS[arch]
    if source == shipped.WEIGHTS:
        name = shipped.weights_file(source).name
        purpose = f"Our light detector on {title_of(arch)}. It ships with the package"
    else:
        name = source.rpartition("/")[2]
        purpose = f"The authors' {title_of(arch)}, trained on ImageNet. It is downloaded"
    metadata = _metadata(purpose, config_cost(arch))
    return {"Name": name, "In Collection": _WEIGHTS, "Weights": source, "Metadata": metadata}


def _metadata(purpose: str, cost: Breakdown) -> dict[str, Any]:
    return {
        "Purpose": purpose,
        "Parameters": cost.total.parameters,
        "FLOPs": cost.total.macs,  # as in OpenMMLab, a multiply-accumulate counts once
        "Image Size": "{}x{}".format(*cost.image_size),
    }


def main() -> None:
    index = {
        "Collections": [{"Name": _CONFIGS, "Paper": dict(_PAPER)}, {"Name": _WEIGHTS}],
        "Models": [
            *map(config_entry, shipped.config_names()),
            *map(weights_entry, DEFAULT_WEIGHTS),
        ],
    }
    text = yaml.safe_dump(index, sort_keys=False, width=120)
    heading = "# tools/write_model_index.py writes this file.\n"
    shipped.MODEL_INDEX.write_text(heading + text, encoding="utf-8")


if __name__ == "__main__":
    main()
