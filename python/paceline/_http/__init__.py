"""The request handler that every web adapter shares, over the core's `HttpPolicy`."""
