"""What `patchpca bench` and `make bench` time, and how."""
