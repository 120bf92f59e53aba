"""What a click is, and how long after a showing an event may belong to it."""

from dataclasses import dataclass
from typing import Any

from penchant.errors import UserError
from penchant.records.names import behavior_name

MINUTE, HOUR, DAY = 60_000, 3_600_000, 86_400_000  # in milliseconds, like every time in Penchant

CLICK = "click"  # as the name of an outcome: any of the rule's clicks
MOST_ATTRIBUTION_MINUTES = 30 * 24 * 60
MOST_GOAL_DAYS = 90


@dataclass(frozen=True)
class FeedbackRule:
    """A setting of the store, which dumps and bundles carry."""

    clicks: tuple[str, ...] = ("", CLICK)  # every other behaviour is an outcome of its own
    attribution_minutes: float = 30.0
    goal_days: float = 7.0

    def __post_init__(self) -> None:
        object.__setattr__(self, "clicks", tuple(sorted(set(map(behavior_name, self.clicks)))))
        if not 0 <= self.attribution_minutes <= MOST_ATTRIBUTION_MINUTES:
            raise UserError(f"--attribution-minutes must be from 0 to {MOST_ATTRIBUTION_MINUTES:,}")
        if not 0 <= self.goal_days <= MOST_GOAL_DAYS:
            raise UserError(f"--goal-days must be from 0 to {MOST_GOAL_DAYS}")

    def __str__(self) -> str:
        clicks = ",".join(filter(None, self.clicks))
        windows = f"--attribution-minutes {self.attribution_minutes:g} --goal-days {self.goal_days:g}"
        return f"--clicks {clicks} {windows}"

    @property
    def attribution(self) -> int:
        return round(self.attribution_minutes * MINUTE)

    @property
    def goal_window(self) -> int:
        return round(self.goal_days * DAY)


def changes_to_rule(
    clicks: str | None, attribution_minutes: float | None, goal_days: float | None
) -> dict[str, Any]:
    """From the flags, the fields of `FeedbackRule` that were given."""
    names = tuple(name.strip() for name in clicks.split(",")) if clicks else None
    flags: dict[str, Any] = {
        "clicks": names,
        "attribution_minutes": attribution_minutes,
        "goal_days": goal_days,
    }
    given = {name: value for name, value in flags.items() if value is not None}
    FeedbackRule(**given)  # refuses a bad one before any work is done
    return given
