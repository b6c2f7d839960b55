"""Every kernel against the float64 reference: what `patchpca validate` and the tests both run."""
