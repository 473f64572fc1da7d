"""Holds trained models against labelled data: `review` and `compare`."""
