"""Evaluates trained models on labelled data, for `test`, `review` and `compare`."""
