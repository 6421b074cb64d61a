"""Runs a model on many samples: in batches, on threads, or on a Dask cluster."""
