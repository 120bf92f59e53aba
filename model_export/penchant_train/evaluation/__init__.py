"""How good a model is on events that it has not seen, measured through the code that serves it.

`holdout` parts a log into a past and a future, and `trials` turns the future into questions. `recommenders`
answer them, `metrics` marks the answers, and `findings` lays the marks out.
"""
