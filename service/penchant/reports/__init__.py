"""Tables, plots and timings, for every command that writes a report."""
