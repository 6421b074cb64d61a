"""Starts atheris on the corpus folder that the command line names."""

import logging
import sys
from pathlib import Path

import atheris


def corpus():
    return Path(sys.argv[1])


def fuzz(exercise, mutate, seeds, *options):
    """`seeds` is called if the corpus is empty. The command line overrides `options`."""
    folder = corpus()
    if not any(folder.glob("*")):
        folder.mkdir(parents=True, exist_ok=True)
        for number, content in enumerate(seeds()):
            (folder / f"seed-{number}").write_bytes(content)
    logging.getLogger("tflrun").setLevel(logging.ERROR)
    words = [sys.argv[0], *options, f"-artifact_prefix={folder}-", *sys.argv[1:]]
    atheris.Setup(words, exercise, custom_mutator=mutate)
    atheris.Fuzz()
