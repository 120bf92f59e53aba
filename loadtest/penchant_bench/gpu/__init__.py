"""Checking and timing Penchant on a GPU. None of it needs a web package."""
