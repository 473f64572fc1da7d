#!/usr/bin/env python
"""The same as `cmt-dense test`."""

import sys

from cmt_dense.cli import main

if __name__ == "__main__":
    sys.exit(main(["test", *sys.argv[1:]]))
