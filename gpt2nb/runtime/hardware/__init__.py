"""Finding the hardware, and choosing what to run on. Importing this package imports no torch."""
