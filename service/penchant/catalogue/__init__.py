"""The items that a model knows, their live changes, and filters on their attributes."""
