"""Checking and timing Penchant on a GPU. Only `serving` needs web packages."""
