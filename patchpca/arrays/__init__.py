"""The one pipeline around the kernels, for NumPy, torch and Dask arrays of any type and size.

axes → noise → for each tile: prepare → method → finish
"""
