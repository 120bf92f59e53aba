"""A log as arrays, and the batches that are cut from it."""
