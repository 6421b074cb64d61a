"""LiteRT's quantized arithmetic, bit for bit. Nothing here declares an operator."""
