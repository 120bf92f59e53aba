"""The published experiments, repeated on any log.

`runs` trains each recipe once and remembers it. `ladder`, `models` and `interest` each make a section of the
report from those runs, and `conduct` puts them together.
"""
