"""Holds trained models against labelled data: `test`, `review` and `compare`."""
