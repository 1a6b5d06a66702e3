"""A decorated function being limited."""

from paceline import RateLimited, rate_limit


@rate_limit("3/minute", key="user")
def send_code(user: str) -> str:
    return f"sent a code to {user}"


for user in ["alice", "alice", "alice", "alice", "bob"]:
    try:
        print(send_code(user))
    except RateLimited as refusal:
        print(f"refused {user}: retry in {refusal.decision.retry_after:.0f} s")
