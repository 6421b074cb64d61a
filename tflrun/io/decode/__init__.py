"""Opens a file or a pipe as an array, raw bytes, a picture or a sound. Knows no model."""
