"""User code for the type checkers. They report an unused `ignore`, so each must be an error."""

from typing import Protocol, TypeVar

from paceline import Limiter, rate_limit

T = TypeVar("T")


class Base:
    def get_name(self, user: str) -> str:
        return user

    @rate_limit("1/s")
    async def fetch_name(self, user: str) -> str:
        return user

    @classmethod
    def parse_count(cls, text: str) -> int:
        return int(text)


class Service(Base):
    @rate_limit("1/s", key="user")
    def get_name(self, user: str) -> str:
        return user

    async def fetch_name(self, user: str) -> str:
        return await super().fetch_name(user)

    @classmethod
    @rate_limit("1/s")
    def parse_count(cls, text: str) -> int:
        return int(text)

    @rate_limit("1/s", on_limit="drop")
    @classmethod
    def parse_size(cls, text: str) -> int:
        return int(text)

    @staticmethod
    @rate_limit("1/s")
    def count_words(text: str) -> int:
        return len(text.split())

    @rate_limit("1/s")
    def clone(self: T) -> T:
        return self

    @rate_limit("1/s", on_limit="drop")
    async def fetch_size(self) -> int:
        return 1


class Named(Protocol):
    def get_name(self, user: str) -> str: ...


@rate_limit("1/s", on_limit="drop")
async def count_characters(text: str) -> int:
    return len(text)


async def use_decorated_functions(service: Service) -> object:
    named: Named = service.clone()
    name: str = service.get_name(user="a")
    count: int = Service.parse_count("1") + service.parse_count("1")
    count += Service.count_words("a") + service.count_words("a")
    size: int | None = service.parse_size("1") or await service.fetch_size()
    delay: float = count_characters.limiter.peek().retry_after
    service.get_name(1)  # type: ignore[arg-type]
    service.parse_count(1)  # type: ignore[arg-type]
    service.count_words(1)  # type: ignore[arg-type]
    count = await service.fetch_size()  # type: ignore[assignment]
    count = await count_characters("a")  # type: ignore[assignment]
    Limiter("1/s").try_acquire(None)  # type: ignore[arg-type]
    Limiter("1/s", on_store_error="ignore")  # type: ignore[arg-type]
    return named, name, count, size, delay
