"""Read a user's files as they come."""
