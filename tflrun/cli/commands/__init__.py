"""One file per command, found by its name and imported only when it runs.

Each has a function `command`, whose docstring is its help, and a string `EXAMPLES`. A parameter
whose type is a NamedTuple stands for that group of options, except any that the module lists in
`WITHOUT`. Raise a `tflrun.Error` to fail, or return an exit status. Annotations are read at run
time, so they must not be strings.
"""
