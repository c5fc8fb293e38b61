"""Running a network, and turning its layers' outputs into samples of points."""
