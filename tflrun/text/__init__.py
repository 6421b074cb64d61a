"""Language models: from a prompt to a stream of text. Only this package needs `tflrun[text]`."""
