"""Exports the counts of all limiters to Prometheus."""

from prometheus_client import generate_latest

from paceline import Limiter
from paceline.prometheus import register_metrics

register_metrics()

api = Limiter("3/minute", name="api")
for _ in range(5):
    api.try_acquire("alice")
print(generate_latest().decode())
