#!/usr/bin/env python
"""The same as `cmt-dense train`."""

import sys

from cmt_dense.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
