"""Measures classifiers and detectors on labelled data."""
