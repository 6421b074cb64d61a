"""Decodes the last layers of detectors and pose models. `choice` picks the decoder."""
