"""The intermediate representation: graphs, expressions and kernels, for any device."""
