"""What live traffic says of each model and each A/B test.

`tallies` sums the store's log by page. `traffic` reads the models from that, and `ab_tests` the tests, whose
`arm_users` are judged by `statistics`. `readout` gathers both, and `report` shows them.
"""
