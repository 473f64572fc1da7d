"""`cmt-dense configs`: lists the shipped configs and the starting weights."""

import argparse
from typing import Any

from cmt_dense import shipped
from cmt_dense.errors import UserError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    text = "list only those whose name or purpose has each of these"
    parser.add_argument("words", nargs="*", metavar="WORD", help=text)


def run(words: list[str]) -> None:
    """List the shipped configs and weights, with what each is for, its size and its cost."""
    import yaml

    models = yaml.safe_load(shipped.MODEL_INDEX.read_bytes())["Models"]
    models = [
        each
        for each in models
        if all(x.lower() in f"{each['Name']} {each['Metadata']['Purpose']}".lower() for x in words)
    ]
    if not models:
        raise UserError(f"no config or weight file matches {' '.join(words)}")
    width = max(len("Starting weights"), *(len(each["Name"]) for each in models))
    for title, key in (("Config", "Config"), ("Starting weights", "Weights")):
        if rows := [_row(each) for each in models if key in each]:
            for row in [(title, "Params", "GMAC", "At", "What it is for"), *rows]:
                print(f"{row[0]:{width}}  {row[1]:>7}  {row[2]:>6}  {row[3]:9}  {row[4]}")
            print()
    print("GMAC is 10^9 multiply-accumulates for one image. For weights, both count the backbone.")
    if any(each.get("Weights") == shipped.WEIGHTS for each in models):
        file = shipped.weights_file(shipped.WEIGHTS)
        print(f"{file} takes {file.stat().st_size / 1e6:.1f} MB.")


def _row(model: dict[str, Any]) -> tuple[str, ...]:
    facts = model["Metadata"]
    billions = facts["FLOPs"] / 1e9
    cost = f"{billions:.0f}" if billions >= 100 else f"{billions:.3g}"
    parameters = f"{facts['Parameters'] / 1e6:.1f} M"
    return model["Name"], parameters, cost, facts["Image Size"], facts["Purpose"]
