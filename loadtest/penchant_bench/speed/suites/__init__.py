"""Each suite is a function from the fixtures to a section of the report."""
