"""Non-maximum suppression, and the post-processing of single-shot detectors."""
