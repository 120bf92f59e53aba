"""Models that were trained elsewhere, turned into a `Scorer` that computes the same function."""
