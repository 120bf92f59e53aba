"""Processes: the server, its workers, and their logs."""
