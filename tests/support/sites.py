"""A simulated site that calls Penchant as a real one would, and whose true click rates are known."""

import time

import numpy as np

from penchant.records.feedback import DAY, MINUTE
from penchant.simulation import USUAL_PRICE, Shop

ITEMS, CANDIDATES, PAGE_SIZE = 48, 16, 4
CONVERSION = 0.3  # of clicks, to purchases


class Site:
    """Its clock starts `days` ago. Cheap items get more clicks, and some shoppers come often."""

    def __init__(self, days, users, seed=0):
        self.random = np.random.default_rng(seed)
        self.prices = Shop(items=ITEMS, seed=seed).prices()
        self.appeal = self.random.normal(-1.8, 0.7, ITEMS) - 0.6 * np.log(self.prices / USUAL_PRICE)
        self.keenness = self.random.normal(0, 0.4, users)
        activity = self.random.lognormal(0, 1, users)
        self.activity = activity / activity.sum()
        self.today = (int(time.time() * 1000) // DAY - days) * DAY

    def catalogue(self):
        return [{"item_id": item, "price": price} for item, price in enumerate(self.prices.tolist())]

    def visits(self, count):
        """Today's, each as the shopper, the time, and the items that the site could show."""
        users = self.random.choice(len(self.activity), count, p=self.activity).tolist()
        for user, at in zip(users, range(self.today, self.today + DAY, -(-DAY // count)), strict=True):
            yield user, at, self.random.choice(ITEMS, CANDIDATES, replace=False).tolist()
        self.today += DAY

    def events(self, user, at, items, sale=0.0, **fields):
        """What the shopper does on a page. A sale adds to the log-odds of every click."""
        items = np.array(items, int)
        rates = 1 / (1 + np.exp(-self.appeal[items] - self.keenness[user] - sale))
        events = []
        for item in items[self.random.random(len(items)) < rates].tolist():
            event = {"user_id": user, "item_id": item, **fields}
            events.append(event | {"timestamp": at + 9000, "behavior": "click"})
            if self.random.random() < CONVERSION:
                bought = at + 9000 + int(self.random.exponential(40 * MINUTE))
                events.append(event | {"timestamp": bought, "behavior": "buy", "value": self.prices[item]})
        return events

    def show_at_random(self, client, count, **fields):
        """A day without a model."""
        pages, events = [], []
        for user, at, candidates in self.visits(count):
            pages.append({"user_id": user, "timestamp": at, "items": candidates[:PAGE_SIZE], **fields})
            events += self.events(user, at, candidates[:PAGE_SIZE])
        client.add_impressions(pages)
        client.add_events(events)
