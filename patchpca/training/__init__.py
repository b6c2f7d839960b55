"""Fitting the adaptive model: clean crops, the optimiser and the loop."""
