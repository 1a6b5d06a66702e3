"""The parts that the HTTP client adapters share."""
