"""The networks, which see vectors only, and the `Scorer` that turns ids into those."""
