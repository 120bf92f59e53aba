"""Live signals: decayed counts, click rates and ages, defined once for training and serving.

`attribution` joins events to showings, `credits` picks the rows that count, and `counters` sums those.
`measure` turns an item's counters and a user's recent rows into signals, which `network` reads.
The other modules load Numba, so this one holds only their constants.
"""

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000  # in milliseconds, like every time here

ATTRIBUTION_MINUTES = 30.0
EVENT_WINDOW = 512  # a user's signals come from this many of their newest events,
IMPRESSION_WINDOW = 256  # and from this many of the newest items that they were shown
CATEGORIES_OF_ITEM = 4  # further values of a multi-valued category are not counted
# A row counts for its item unless the user has this many like it in the span before. That caps a bot's share.
MOST_REPEATS, REPEAT_SPAN = 3, 7 * DAY
