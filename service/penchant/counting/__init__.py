"""From the rows in a store to the items' counters in every worker."""
