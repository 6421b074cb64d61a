"""LiteRT's Interpreter API, on top of a Model."""
