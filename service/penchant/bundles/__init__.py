"""What training hands to serving, and the folders or buckets that hold its versions."""
