"""Live signals: decayed counts, click rates and ages, defined once for training and serving.

`attribution` joins events to showings, `credits` picks the rows that count, and `counters` sums those.
`audience` sums the users' `tastes` in order of time. `outcomes` picks the behaviours that a model reads.
`measure` turns all that and a user's `window` into the signals that `units` names.
`replay` does the same for a whole log, and `curves` is how a network reads them.
The other modules load Numba, so this one holds only their constants.
"""

from penchant.records.feedback import DAY

EVENT_WINDOW = 512  # a user's signals come from this many of their newest events,
IMPRESSION_WINDOW = 256  # and from this many of the newest items that they were shown
NEWEST_ITEMS = 10_000  # of those with an audience, which are searched for new ones that a list would miss
CATEGORIES_OF_ITEM = 4  # further values of a multi-valued category are not counted
# A row counts for its item unless the user has this many like it in the span before. That caps a bot's share.
MOST_REPEATS, REPEAT_SPAN = 3, 7 * DAY
