"""The Django decorator, middleware and settings."""

import asyncio
import functools
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from django.conf import settings
from django.conf.urls.i18n import i18n_patterns
from django.http import HttpResponse
from django.test import AsyncClient, Client, RequestFactory, override_settings
from django.urls import include, path, re_path
from django.utils.decorators import method_decorator
from django.views import View
from django.views.decorators.cache import cache_page, never_cache

from django_project import configure_django, use_routes
from paceline import ConfigError, Limiter, Store
from paceline.django import RateLimitMiddleware, get_client_key, rate_limit
from servers import fetch, run_asgi_app, wait_until

configure_django()
MIDDLEWARE = ["paceline.django.RateLimitMiddleware"]
TEMPLATES = [
    {
        "BACKEND": "django.template.backends.django.DjangoTemplates",
        "OPTIONS": {"loaders": [("django.template.loaders.locmem.Loader", {"page": "page"})]},
    }
]


@pytest.fixture(scope="module")
def user_model():
    from django.contrib.auth.models import User
    from django.db import connection

    with connection.schema_editor() as editor:
        editor.create_model(User)
    return User


def respond(request, **parameters):
    return HttpResponse("ok")


def get_header_key(request):
    return request.headers.get("x-key")


def get_statuses(*paths, is_async=False, **options):
    async def send_requests():
        return [(await AsyncClient().get(url, **options)).status_code for url in paths]

    if is_async:
        return asyncio.run(send_requests())
    return [Client().get(url, **options).status_code for url in paths]


def test_language_prefixes_share_one_budget(live_store):
    patterns = i18n_patterns(path("login/", rate_limit("5/hour", store=live_store)(respond)))
    paths = [f"/{code}/login/" for code, _ in settings.LANGUAGES[:20]]
    with use_routes(patterns, MIDDLEWARE=["django.middleware.locale.LocaleMiddleware"]):
        assert get_statuses(*paths) == [200] * 5 + [429] * 15


def test_aliases_and_format_suffixes_share_a_budget_named_by_the_shortest(live_store):
    from rest_framework.urlpatterns import format_suffix_patterns

    limit = rate_limit("3/hour", store=live_store)
    patterns = [path("catalogue/", limit(respond))]
    patterns += format_suffix_patterns([path("items/", limit(respond))])
    with use_routes(patterns):
        statuses = get_statuses("/catalogue/", "/items.json", "/items/", "/items.api")
    assert statuses == [200, 200, 200, 429]
    assert limit.limiters == [limit.get_limiter("GET /items/")]


def test_view_with_one_path_is_named_by_its_resolved_route(redis_url, name):
    store = Store(redis_url, prefix=name)
    view = rate_limit("9/hour", store=store)(rate_limit("5/hour", store=store)(respond))
    with use_routes([re_path("^api/", include([re_path(r"^users/(?P<id>\d+)$", view)]))]):
        route = Client().get("/api/users/1").resolver_match.route
    for stored_name in (f"GET /{route}", f"GET /{route}#2"):
        assert Limiter("5/hour", name=stored_name, store=store).peek("127.0.0.1").used == 1


def test_class_based_views_are_aliases_only_with_equal_arguments(live_store):
    @method_decorator(rate_limit("1/hour", store=live_store), name="dispatch")
    class Page(View):
        title = ""

        def get(self, request):
            return HttpResponse(self.title)

    titles = {"a": "first", "b": "first", "c": "second"}
    with use_routes([path(url, Page.as_view(title=title)) for url, title in titles.items()]):
        assert get_statuses("/b", "/a", "/c") == [200, 429, 200]


def test_one_view_with_different_limits_keeps_separate_names(live_store):
    limits = {"a": "1/hour", "b": "2/hour"}
    with use_routes([path(it, rate_limit(limits[it], store=live_store)(respond)) for it in limits]):
        assert get_statuses("/a", "/a", "/b", "/b", "/b") == [200, 429, 200, 200, 429]


@pytest.mark.parametrize("is_async_client", [False, True])
@pytest.mark.parametrize("method_name", ["dispatch", "get", None])
def test_async_view_class_is_limited(method_name, is_async_client, live_store):
    async def get_key(request):
        return "alice"

    limit = rate_limit("2/hour", store=live_store, key=get_key)

    @(method_decorator(limit, name=method_name) if method_name else limit)
    class Page(View):
        async def get(self, request):
            return HttpResponse("ok")

    with use_routes([path("", Page.as_view())]):
        assert get_statuses("/", "/", "/", is_async=is_async_client) == [200, 200, 429]


def test_nested_decorator_charges_once_and_a_reused_request_each_time():
    limit, request = rate_limit("2/hour"), RequestFactory().get("/")
    view = limit(never_cache(limit(respond)))
    assert [view(request).status_code for _ in range(3)] == [200, 200, 429]
    assert view.limiter.peek("127.0.0.1").used == 2


def test_wrong_passwords_at_login_view_stay_charged(user_model):
    from django.contrib.auth.views import LoginView

    view = rate_limit("5/minute", count="failures")(LoginView.as_view(template_name="page"))
    with use_routes([path("", view)], TEMPLATES=TEMPLATES):
        post = functools.partial(Client().post, "/", {"username": "alice", "password": "wrong"})
        assert [post().status_code for _ in range(100)] == [200] * 5 + [429] * 95


def test_lazy_response_is_judged_after_rendering_and_can_be_cached():
    from django.template.response import TemplateResponse

    limit = rate_limit("1/hour", count="failures")
    view = limit(lambda request, template: TemplateResponse(request, template))
    with use_routes([path("<template>", cache_page(60)(view))], TEMPLATES=TEMPLATES):
        client = Client(raise_request_exception=False)
        statuses = [client.get(url).status_code for url in ("/page", "/missing", "/page?a")]
    assert statuses == [200, 500, 429]


@pytest.mark.parametrize("is_async", [False, True])
def test_middleware_key_can_query_the_database(user_model, is_async):
    options = {"limit": "1/hour", "key": lambda request: user_model.objects.count()}
    with use_routes([path("", respond)], MIDDLEWARE=MIDDLEWARE, PACELINE=options):
        assert get_statuses("/", "/", is_async=is_async) == [200, 429]


def test_middleware_reads_upper_case_settings_and_dotted_paths(redis_url, name):
    options = {"LIMIT": "2/hour", "STORE": Store(redis_url, prefix=name), "EXEMPT": ["/health"]}
    options["KEY"] = f"{__name__}.get_header_key"
    with use_routes([path("health", respond)], MIDDLEWARE=MIDDLEWARE, PACELINE=options):
        assert get_statuses("/a", "/b", "/c", headers={"x-key": "a"}) == [404, 404, 429]
        assert get_statuses("/health", "/a", SCRIPT_NAME="/api") == [200, 400]
        assert RateLimitMiddleware(respond).limiter.peek("a").used == 2


def test_decorator_inherits_deployment_settings_but_not_the_middlewares(redis_url, name):
    store = Store(redis_url, prefix=name)
    view = rate_limit("1/hour")(lambda request: HttpResponse(get_client_key(request)))
    options = {"store": store, "trusted_proxies": 1}
    options |= {"limit": "9/hour", "key": get_header_key, "dry_run": True}
    with use_routes([path("", view)], PACELINE=options):
        responses = [Client().get("/", HTTP_X_FORWARDED_FOR="192.0.2.7") for _ in range(2)]
    assert (responses[0].content, responses[1].status_code) == (b"192.0.2.7", 429)
    assert Limiter("1/hour", name="GET /", store=store).peek("192.0.2.7").used == 1


def test_concurrent_first_requests_use_one_limiter():
    view = rate_limit("1/hour")(respond)
    with override_settings(PACELINE={"ietf": "draft-8"}), ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(view, [RequestFactory().get("/") for _ in range(64)]))
    assert [response.status_code for response in responses].count(200) == 1


@pytest.mark.parametrize(
    ("options", "error_type", "expected_message"),
    [
        ({}, ConfigError, r'needs settings.PACELINE\["limit"\]'),
        ("100/minute", TypeError, "must be a dict, got str"),
        ({"limit": "1/s", "rate": "1/s"}, TypeError, "unknown option 'rate'"),
        ({"limit": "1/s", "key": "missing.function"}, ConfigError, "missing.function"),
        ({"count": "failures"}, ConfigError, "have no effect"),
    ],
)
def test_invalid_settings_fail_at_startup(options, error_type, expected_message):
    with override_settings(PACELINE=options), pytest.raises(error_type, match=expected_message):
        RateLimitMiddleware(respond)


def test_disconnect_keeps_the_permit_while_a_sync_view_runs_under_asgi():
    from django.core.handlers.asgi import ASGIHandler

    has_started, may_return = threading.Event(), threading.Event()

    def wait_for_test(request):
        has_started.set()
        assert may_return.wait(30)
        return HttpResponse()

    routes, options = [path("wait", wait_for_test)], {"limit": "1 concurrent"}
    with (
        use_routes(routes, MIDDLEWARE=MIDDLEWARE, PACELINE=options),
        run_asgi_app(ASGIHandler(), lifespan="off") as port,
    ):
        with socket.create_connection(("127.0.0.1", port)) as client:
            client.sendall(b"GET /wait HTTP/1.1\r\nHost: a\r\n\r\n")
            assert has_started.wait(30)
        time.sleep(0.2)
        status = fetch(port).status
        may_return.set()
        assert status == 429
        wait_until(lambda: fetch(port).status == 404, 10)
