"""One folder for each runtime that `Detector` can drive."""
