"""Integration with event loops: asyncio, Trio and gevent."""
