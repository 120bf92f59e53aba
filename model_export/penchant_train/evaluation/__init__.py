"""How good a model is on events that it has not seen, measured through the code that serves it.

`holdout` parts a log into a past and a future, and `cases` says what to ask about the future. `replay` asks a
model in order of time, and `baselines` answer too. `metrics` and `measuring` judge the answers, `results`
compares them, and `evaluate` is the command.
"""
