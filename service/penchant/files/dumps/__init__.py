"""Write a store's contents to files that read back exactly."""
