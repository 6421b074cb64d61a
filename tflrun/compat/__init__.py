"""LiteRT's Interpreter and CompiledModel, on top of a Model."""
