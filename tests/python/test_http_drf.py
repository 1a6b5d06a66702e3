"""The Django REST framework throttles."""

import types

import pytest
from django.core.cache import cache
from django.test import Client, override_settings
from django.urls import path

from django_project import configure_django, use_routes
from paceline import ConfigError, Limiter, Store

configure_django()

from rest_framework import throttling  # noqa: E402
from rest_framework.authentication import BaseAuthentication  # noqa: E402
from rest_framework.response import Response  # noqa: E402
from rest_framework.views import APIView  # noqa: E402
from rest_framework.viewsets import ViewSet  # noqa: E402

from paceline import drf  # noqa: E402
from paceline.django import rate_limit  # noqa: E402

RATES = {"anon": "3/min", "user": "4/minute", "uploads": "2/day", "search": "5/h", "open": None}


class HeaderAuthentication(BaseAuthentication):
    def authenticate(self, request):
        if user_id := request.headers.get("x-user"):
            return types.SimpleNamespace(pk=int(user_id), is_authenticated=True), None


class Endpoint(APIView):
    authentication_classes = (HeaderAuthentication,)
    throttle_scope = None

    def get(self, request):
        return Response({"ok": True})

    post = get


@pytest.fixture(autouse=True)
def rates(monkeypatch):
    # REST framework copies DEFAULT_THROTTLE_RATES to this attribute at import.
    monkeypatch.setattr(throttling.SimpleRateThrottle, "THROTTLE_RATES", RATES)


def create_route(url, *throttles, scope=None):
    return path(url, Endpoint.as_view(throttle_classes=throttles, throttle_scope=scope))


def get_statuses(*paths, **options):
    return [Client().get(url, **options).status_code for url in paths]


def create_migration_routes(module):
    """One project on either module. docs/from-drf.md changes only the import."""

    class BurstThrottle(module.UserRateThrottle):
        scope, rate = "burst", "2/minute"

    class TenantThrottle(module.SimpleRateThrottle):
        scope = "search"

        def get_cache_key(self, request, view):
            tenant = request.headers.get("x-user")
            return tenant and self.cache_format % {"scope": "tenant", "ident": tenant}

    class PlanThrottle(module.UserRateThrottle):
        scope, rate = "plan", "1/hour"

        def allow_request(self, request, view):
            self.num_requests = 1 + (request.user.pk or 0)
            return super().allow_request(request, view)

    return [
        create_route("default", module.AnonRateThrottle, module.UserRateThrottle),
        create_route("upload", module.ScopedRateThrottle, scope="uploads"),
        create_route("import", module.ScopedRateThrottle, scope="uploads"),
        create_route("open", module.ScopedRateThrottle, scope="open"),
        create_route("unscoped", module.ScopedRateThrottle),
        create_route("burst", BurstThrottle),
        create_route("tenant", TenantThrottle),
        create_route("plan", PlanThrottle),
    ]


def test_migrated_project_matches_rest_framework(live_store):
    results = {}
    for module in (throttling, drf):
        cache.clear()
        routes, results[module] = create_migration_routes(module), []
        with use_routes(routes, PACELINE={"store": live_store}, REST_FRAMEWORK={"NUM_PROXIES": 1}):
            for index in range(32):
                headers = {"x-forwarded-for": f"198.51.100.{index}, 192.0.2.{index % 4}"}
                headers["x-user"] = ["", "", "1", "2"][index % 4]
                for route in routes:
                    response = Client().get(f"/{route.pattern}", headers=headers)
                    minutes = round(int(response.get("Retry-After", 0)) / 60)
                    body = response.json().get("detail", "").split(" in ")[0]
                    results[module].append(
                        (str(route.pattern), response.status_code, minutes, body)
                    )
    assert results[drf] == results[throttling]
    refused = {url for url, status, *_ in results[drf] if status == 429}
    assert refused == {"default", "upload", "import", "burst", "tenant", "plan"}


def test_keys_and_names_are_readable_and_headers_are_set(redis_url, name):
    store = Store(redis_url, prefix=name)
    with use_routes([create_route("", drf.UserRateThrottle)], PACELINE={"store": store}):
        assert Client().get("/", headers={"x-user": "7"})["X-RateLimit-Remaining"] == "3"
        Client().get("/")
        assert drf.UserRateThrottle().limiter.peek("user:7").used == 1
        assert drf.ScopedRateThrottle("uploads").limiter.name == "drf:uploads"
    assert Limiter("4/minute", name="drf:user", store=store).peek("127.0.0.1").used == 1


def test_forwarded_for_is_ignored_without_num_proxies(live_store):
    with use_routes([create_route("", drf.AnonRateThrottle)], PACELINE={"store": live_store}):
        statuses = [get_statuses("/", HTTP_X_FORWARDED_FOR=f"192.0.2.{it}")[0] for it in range(4)]
    assert statuses == [200, 200, 200, 429]


@pytest.mark.parametrize("step", [1, -1])
def test_request_refused_by_one_throttle_charges_none(live_store, step):
    throttles = [drf.UserRateThrottle, drf.ScopedRateThrottle][::step]
    with use_routes(
        [create_route("", *throttles, scope="uploads")], PACELINE={"store": live_store}
    ):
        assert get_statuses(*["/"] * 5) == [200, 200, 429, 429, 429]
        assert drf.UserRateThrottle().limiter.peek("127.0.0.1").used == 2


def test_two_throttles_with_one_scope_and_key_charge_once(live_store):
    route = create_route("", drf.UserRateThrottle, drf.ScopedRateThrottle, scope="user")
    with use_routes([route], PACELINE={"store": live_store}):
        assert get_statuses(*["/"] * 5) == [200] * 4 + [429]


def test_rate_accepts_limit_text_and_rejects_a_month(live_store):
    class CombinedThrottle(drf.UserRateThrottle):
        rate = "5/minute; 2/day"

    class MonthlyThrottle(drf.UserRateThrottle):
        rate = "100/month"

    routes = [create_route("a", CombinedThrottle), create_route("b", MonthlyThrottle)]
    with use_routes(routes, PACELINE={"store": live_store}):
        assert get_statuses("/a", "/a", "/a") == [200, 200, 429]
        with pytest.raises(ConfigError, match="calendar"):
            Client().get("/b")


def test_shared_cache_without_a_store_is_an_error(redis_url, live_store):
    backend = {"BACKEND": "django.core.cache.backends.redis.RedisCache", "LOCATION": redis_url}
    with use_routes([create_route("", drf.AnonRateThrottle)], CACHES={"default": backend}):
        with pytest.raises(ConfigError, match=r"cache is shared \(RedisCache\)"):
            Client().get("/")
        with override_settings(PACELINE={"store": live_store}):
            assert get_statuses("/") == [200]


@pytest.mark.parametrize("adapter", ["throttle", "decorator"])
def test_json_response_to_a_post_is_refunded_when_failures_count(adapter, live_store):
    class LoginThrottle(drf.AnonRateThrottle):
        rate, options = "1/hour", {"count": "failures"}

    view = Endpoint.as_view(throttle_classes=[LoginThrottle] if adapter == "throttle" else [])
    if adapter == "decorator":
        view = rate_limit("1/hour", count="failures")(view)
    with use_routes([path("", view)], PACELINE={"store": live_store}):
        methods = ["POST", "POST", "PUT", "PUT"]
        assert [Client().generic(it, "/").status_code for it in methods] == [200, 200, 405, 429]


def test_viewset_aliases_share_a_budget_and_actions_do_not(live_store):
    @rate_limit("2/hour", store=live_store)
    class Items(ViewSet):
        def list(self, request):
            return Response([])

        def retrieve(self, request):
            return Response({})

    actions = {"a": "list", "b": "list", "c": "retrieve"}
    with use_routes([path(url, Items.as_view({"get": it})) for url, it in actions.items()]):
        assert get_statuses("/b", "/a", "/b", "/c") == [200, 200, 429, 200]
