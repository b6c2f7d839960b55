"""Describing noise, and estimating it from an image."""
