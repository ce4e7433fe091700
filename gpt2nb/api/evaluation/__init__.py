"""`run.evaluate`: comparing a run's result with the model that it began from."""
