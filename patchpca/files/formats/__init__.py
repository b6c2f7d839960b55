"""One module for each format, with `read(…) -> Document` and `write(path, document)`."""
