"""Finding the hardware, and running functions on it in worker processes."""
