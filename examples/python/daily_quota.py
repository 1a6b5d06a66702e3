"""A daily quota for each app key, which resets at midnight in Shanghai."""

from datetime import datetime, timedelta

from paceline import Limiter, ManualClock, Store

clock = ManualClock(datetime.fromisoformat("2027-03-01T23:00+08:00"))
quota = Limiter("1000/day calendar Asia/Shanghai", store=Store(clock=clock))


def print_usage(app_key: str) -> None:
    today = quota.peek(app_key)
    print(f"{today.used} of {today.limit} used, resets in {timedelta(seconds=today.reset_after)}")


quota.try_acquire("app-1", cost=750)
print_usage("app-1")
clock.advance(timedelta(hours=1))
quota.try_acquire("app-1")
print_usage("app-1")
