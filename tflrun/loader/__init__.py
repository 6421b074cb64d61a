"""From a .tflite file to a `Module`. The only reader of flatbuffers; no code per operator."""
