"""Turns files into a model's inputs, and its outputs into files.

An input goes through three stages, in order. `inputs` runs them once, and `samples` for a stream.

1. `decode` opens a file as an array, raw bytes, text, a picture, a video or a sound. It knows
   nothing of models.
2. `binding` decides which input each file feeds.
3. `fit` gives the content that input's layout, size, normalization and type.
"""
