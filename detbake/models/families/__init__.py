"""One module or folder for each family of detectors, all listed in `table`."""
