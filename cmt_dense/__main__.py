"""`python -m cmt_dense`, which is also how torchrun starts the commands."""

import sys

from cmt_dense.cli import main

if __name__ == "__main__":
    sys.exit(main())
