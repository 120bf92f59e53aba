"""A made-up shop whose shoppers' interests drift: data for the demo, the tests and the benchmarks.

    shop = Shop(users=1000, items=240, seed=0)
    write("items.csv", shop.catalogue())
    write("events.parquet", shop.events(40_000))

There are three things for a model to learn. A shopper stays in one category for a few events, then moves
on to the next one or returns to a favourite, which itself changes now and then. An item is often followed
by its companion. And a few items in each category are far more popular than the rest.
In `pages` there is a fourth: a shopper tires of an item that is shown again and again.
Some clicks lead to `purchases`. Cheap items sell more often, and dear ones earn more.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Columns = dict[str, np.ndarray]  # each [N]

# Neighbours in this order are related, because interest drifts from each to the next.
GOODS = {
    "Camping": ("Tent", "Lantern", "Hammock", "Sleeping Bag", "Stove"),
    "Hiking": ("Boots", "Rucksack", "Compass", "Rain Shell", "Flask"),
    "Cycling": ("Saddle", "Pannier", "Helmet", "Bell", "Pump"),
    "Photography": ("Tripod", "Lens", "Camera Strap", "Flash", "Album"),
    "Painting": ("Easel", "Brush Set", "Sketchbook", "Palette", "Canvas"),
    "Stationery": ("Notebook", "Fountain Pen", "Desk Lamp", "Planner", "Pencil Case"),
    "Music": ("Turntable", "Headphones", "Ukulele", "Speaker", "Metronome"),
    "Games": ("Chess Set", "Jigsaw", "Dominoes", "Card Deck", "Dice Cup"),
    "Coffee": ("Grinder", "Kettle", "Moka Pot", "Mug", "Milk Jug"),
    "Baking": ("Loaf Tin", "Whisk", "Rolling Pin", "Mixing Bowl", "Apron"),
    "Cooking": ("Skillet", "Chef's Knife", "Wok", "Pepper Mill", "Stockpot"),
    "Gardening": ("Trowel", "Watering Can", "Planter", "Shears", "Bird Feeder"),
}
STYLES = ("Classic", "Compact", "Everyday", "Handmade", "Sturdy", "Vintage", "Light")

STAY, MOVE_ON = 0.72, 0.12  # otherwise interest returns to the favourite
NEW_FAVOURITE = 0.03
COMPANION = 0.35
PLACEMENTS = {"top": 0.9, "side": 0.0, "footer": -0.9}  # added to the log-odds of a click
PAGE_SIZE, PAGES_A_VISIT = 4, 7
FATIGUE = 0.8  # comes off the log-odds of a click each time that an item is passed over
USUAL_PRICE, USUAL_CONVERSION = 25.0, 0.2
MINUTES_TO_BUY = 20  # from the click, on average
START = 1_735_689_600_000  # 2025-01-01, in milliseconds
SPAN = 90 * 86_400_000


@dataclass(frozen=True)
class Shop:
    """Ids count from 0. The same arguments give the same data, under one release of NumPy."""

    users: int = 1000
    items: int = 240
    seed: int = 0

    @property
    def categories(self) -> int:
        """Item `i` is in category `i % categories`."""
        return min(self.items, max(len(GOODS), self.items // 1000))

    def catalogue(self) -> Columns:
        """item_id, category, title"""
        item = np.arange(self.items)
        place, category = np.divmod(item, self.categories)
        aisle, kind = np.divmod(category, len(GOODS))
        nouns = np.array(list(GOODS.values()))
        # The counts of styles and of nouns share no factor, so every pairing comes up before any repeats.
        style = np.array([f"{name} " for name in STYLES])[(place + kind) % len(STYLES)]
        title = style + nouns[kind, place % nouns.shape[1]]
        edition = place // (len(STYLES) * nouns.shape[1])
        return {
            "item_id": item,
            "category": _numbered(np.array(list(GOODS))[kind], aisle),
            "title": _numbered(title, edition),
        }

    def prices(self) -> np.ndarray:
        """[items]"""
        return (
            USUAL_PRICE * np.random.default_rng([self.seed, 3]).lognormal(0, 0.8, self.items)
        ).round() + 0.5

    def conversion_rates(self) -> np.ndarray:
        """[items] the chance that a click leads to a purchase."""
        return np.minimum(USUAL_CONVERSION * np.sqrt(USUAL_PRICE / self.prices()), 0.8)

    def purchases(self, shown: Columns) -> Columns:
        """user_id, item_id, timestamp, behavior and value, for some clicks of `impressions` or `pages`."""
        random = np.random.default_rng([self.seed, 4])
        chances = shown["label"] * self.conversion_rates()[shown["item_id"]]
        bought = random.random(len(chances)) < chances
        user, item, time = (shown[name][bought] for name in ("user_id", "item_id", "timestamp"))
        delays = random.exponential(MINUTES_TO_BUY * 60_000, len(item)).astype(np.int64)
        return {
            "user_id": user,
            "item_id": item,
            "timestamp": time + 1 + delays,
            "behavior": np.full(len(item), "buy"),
            "value": self.prices()[item],
        }

    def events(self, count: int) -> Columns:
        """user_id, item_id, timestamp. A user's rows are in order of time, and never tied."""
        random = np.random.default_rng([self.seed, 0])
        log = _empty(count, user_id=np.int32, item_id=np.int32, timestamp=np.int64)
        item = np.full(self.users, -1)
        for rows, user, interest, time in self._visits(count, random):
            last = item[user]
            companion = last + self.categories
            follows = (last >= 0) & (last % self.categories == interest) & (companion < self.items)
            follows &= random.random(len(user)) < COMPANION
            item[user] = np.where(follows, companion, self._pick(interest, random))
            log["user_id"][rows], log["item_id"][rows], log["timestamp"][rows] = user, item[user], time
        return log

    def impressions(self, count: int) -> Columns:
        """user_id, item_id, timestamp, placement (the context), label, and the true click_rate."""
        random = np.random.default_rng([self.seed, 1])
        log = _empty(count, user_id=np.int32, item_id=np.int32, timestamp=np.int64, click_rate=np.float64)
        appeal = random.normal(0, 0.5, self.items)
        for rows, user, interest, time in self._visits(count, random):
            elsewhere = random.integers(self.categories, size=len(user))
            category = np.where(random.random(len(user)) < 0.4, interest, elsewhere)
            item = self._pick(category, random)
            log["user_id"][rows], log["item_id"][rows], log["timestamp"][rows] = user, item, time
            log["click_rate"][rows] = -2.5 + 2.2 * (category == interest) + appeal[item]
        placement = random.integers(len(PLACEMENTS), size=count)
        rate = 1 / (1 + np.exp(-log["click_rate"] - np.array(list(PLACEMENTS.values()))[placement]))
        return log | {
            "placement": np.array(list(PLACEMENTS))[placement],
            "label": (random.random(count) < rate).astype(np.int8),
            "click_rate": rate,
        }

    def pages(self, count: int) -> Columns:
        """user_id, item_id, timestamp, label and the true click_rate, for about `count` pages of items.

        A visit is a few pages, a minute apart. Some items of a page stay on the next one.
        """
        random, rows = np.random.default_rng([self.seed, 2]), []
        appeal = random.normal(0, 0.4, self.items)
        passed_over = np.zeros((self.users, self.items), np.int8)
        last_click = np.full(self.users, -self.items)
        for _, users, interests, times in self._visits(-(-count // PAGES_A_VISIT), random):
            user, interest = users[:, None], interests[:, None]
            item = np.zeros((len(users), PAGE_SIZE), np.int64)
            for page in range(PAGES_A_VISIT):
                near, stays = random.random((2, *item.shape)) < 0.5
                category = np.where(near, interest, random.integers(self.categories, size=item.shape))
                item = np.where(
                    stays & (page > 0), item, self._pick(category.ravel(), random).reshape(item.shape)
                )
                odds = -4.0 + 4.0 * (item % self.categories == interest) + appeal[item]
                odds += 1.5 * (item == last_click[user] + self.categories) - FATIGUE * passed_over[user, item]
                rate = 1 / (1 + np.exp(-odds))
                distinct = ~np.tril(item[:, :, None] == item[:, None, :], -1).any(2)
                label = distinct & (random.random(item.shape) < rate)
                passed_over[users[(missed := distinct & ~label).nonzero()[0]], item[missed]] += 1
                clicker, place = label.nonzero()
                last_click[users[clicker]] = item[clicker, place]
                columns = np.broadcast_arrays(user, item, times[:, None] + 60_000 * page, label, rate)
                rows.append([column[distinct] for column in columns])
            passed_over[users] //= 2  # it wears off between visits
        names = "user_id", "item_id", "timestamp", "label", "click_rate"
        log = dict(zip(names, map(np.concatenate, zip(*rows, strict=True)), strict=True))
        return log | {"label": log["label"].astype(np.int8)}

    def _visits(self, count: int, random: np.random.Generator) -> Iterator[tuple[np.ndarray, ...]]:
        """A step at a time, for the users who are still active: their rows, ids, interests and times."""
        activity = random.lognormal(0, 0.5, self.users)
        length = random.multinomial(count, activity / activity.sum())
        first_row = length.cumsum() - length
        favourite = random.integers(self.categories, size=self.users)
        interest = favourite.copy()
        user = np.arange(self.users)
        for step in range(length.max()):
            user = user[length[user] > step]
            move, change, jitter = random.random((3, len(user)))
            fickle = user[change < NEW_FAVOURITE]
            favourite[fickle] = random.integers(self.categories, size=len(fickle))
            interest[user] = np.select(
                [move < STAY, move < STAY + MOVE_ON],
                [interest[user], (interest[user] + 1) % self.categories],
                favourite[user],
            )
            gap = SPAN // length[user]
            time = START + step * gap + (jitter * gap).astype(np.int64)
            yield first_row[user] + step, user, interest[user], time

    def _pick(self, category: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """An item from each category, with the earlier ones more popular. [N] -> [N]"""
        size = (self.items - 1 - category) // self.categories + 1
        return category + self.categories * (size * random.random(len(category)) ** 2).astype(np.int64)


def write(path: str | Path, columns: Columns) -> Path:
    """Write a .parquet or a .csv file."""
    from penchant.files.database import connect, literal

    with connect() as db:
        db.register("simulated", columns)
        db.execute(f"COPY simulated TO {literal(str(path))}")
    return Path(path)


def _empty(count: int, **types: type) -> Columns:
    return {name: np.empty(count, dtype) for name, dtype in types.items()}


def _numbered(names: np.ndarray, number: np.ndarray) -> np.ndarray:
    """Tent, Tent 2, Tent 3..."""
    return names + np.array(["", *(f" {n + 1}" for n in range(1, number.max() + 1))])[number]
