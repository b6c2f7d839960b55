"""Fitting the models: crops, simulated noise, the optimiser and the recipe."""

# Here, so that the command line can show them without importing torch.
DEFAULT_STEPS = 2500
SMALLEST_SIDE = 40  # of an image to fit on
