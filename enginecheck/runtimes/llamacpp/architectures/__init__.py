"""One file for each architecture, named as in `families/architectures/`: its CONVERTERS, and its LOADING if any."""
