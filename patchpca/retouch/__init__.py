"""What is done to a result after denoising, for every method alike."""
