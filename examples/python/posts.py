"""Five posts an hour, at most two of them videos."""

from paceline import EventLog

posts = EventLog("5/hour", kinds={"video": "2/hour"})


def publish_post(post: str, kind: str | None = None) -> None:
    print(post, "published" if posts.add("alice", post, kind=kind) else "refused")


publish_post("cat", "video")
publish_post("dog", "video")
publish_post("dog", "video")  # A retry is not counted twice.
publish_post("owl", "video")
publish_post("note")
posts.remove("alice", "cat")
publish_post("owl", "video")
print(sorted(event.id for event in posts.recent("alice")))
