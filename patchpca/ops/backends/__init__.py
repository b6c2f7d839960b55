"""One module per backend. A backend knows tensors, and nothing of models, borders or gradients."""
