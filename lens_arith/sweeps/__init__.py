"""Grids of jobs, their store, and Dask."""
