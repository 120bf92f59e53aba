"""`Model`, and the steps by which it answers a query."""
