"""What the machine gives: its cores, files that appear whole, compiled kernels and a fast hash table."""
