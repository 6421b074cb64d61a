"""Opens a file or a pipe as an array, raw bytes, text, a picture, a video or a sound."""
