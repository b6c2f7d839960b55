"""The denoisers as `nn.Module`s, with their fitting and their files."""
