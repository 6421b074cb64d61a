"""Turns a model's outputs into classes, detections and masks. `postprocessor` chooses which."""
