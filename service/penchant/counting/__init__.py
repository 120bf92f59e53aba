"""From the rows in a store to the items' counters in every worker.

A write only stores, and marks its user. An `owner` reads each marked user's rows, once `users` has applied
merges and deletions. `tally` finds what differs from that user's counted state, and the owner commits the
difference. In every worker, a `follower` adds it to the counters that models read.
`snapshots` saves those now and then, and `Counting` in `pipeline` runs it all.
"""
