"""From a module's graphs to fused segments. `pipeline.py` lists every pass."""
