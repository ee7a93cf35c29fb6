"""One reader for each kind of file, and the files that plans are kept in."""
