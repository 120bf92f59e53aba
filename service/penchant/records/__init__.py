"""What Penchant keeps: events, impressions and items, and the ids, names, times and amounts in them."""
