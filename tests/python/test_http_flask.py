"""The Flask decorator and extension."""

import contextlib

import flask
import flask.views
import flask_limiter
import pytest
from flask_limiter.util import get_remote_address
from werkzeug.test import create_environ

from paceline import ConfigError, Limiter, Store, wsgi
from paceline.flask import Paceline, get_client_key, rate_limit


def get_statuses(app, *paths, method="GET", **options):
    return [app.test_client().open(path, method=method, **options).status_code for path in paths]


def add_route(target, path, *decorators, **options):
    def view(**parameters):
        return "ok"

    for decorator in decorators:
        view = decorator(view)
    target.add_url_rule(path, path, view, **options)
    return view


@pytest.mark.parametrize("paths", [("/signin", "/signin/"), ("/signin/", "/signin")])
def test_alias_paths_share_a_budget_named_by_the_shortest(live_store, paths):
    app, limit = flask.Flask(__name__), rate_limit("2/minute", store=live_store)
    view = limit(lambda: "ok")
    for path in paths:
        app.get(path)(view)
    assert get_statuses(app, *paths, *paths) == [200, 200, 429, 429]
    assert view.limiter.peek("127.0.0.1").used == 2
    assert list(view.limiters) == [limit.get_limiter("GET /signin")]


def test_stacked_decorators_keep_their_stored_names(redis_url, name):
    app, store = flask.Flask(__name__), Store(redis_url, prefix=name)
    outer = rate_limit("9/hour", store=store, exempt=["/users/0"])
    add_route(app, "/users/<int:number>", rate_limit("5/hour", store=store), outer)
    assert get_statuses(app, "/users/0", "/users/1") == [200, 200]
    names = ["GET /users/<int:number>", "GET /users/<int:number>#2"]
    assert [Limiter("9/hour", name=it, store=store).peek("127.0.0.1").used for it in names] == [
        1,
        2,
    ]


def test_blueprint_limit_applies_to_each_route_and_to_nested_blueprints(live_store):
    app, parent, child = flask.Flask(__name__), *(flask.Blueprint(it, __name__) for it in "ab")
    assert rate_limit("2/hour", store=live_store)(parent) is parent
    add_route(parent, "/first")
    add_route(parent, "/stacked", rate_limit("3/hour", store=live_store))
    add_route(child, "/nested")
    add_route(app, "/free")
    parent.register_blueprint(child)
    app.register_blueprint(parent)
    for path in ("/first", "/stacked", "/nested"):
        assert get_statuses(app, path, path, path) == [200, 200, 429]
    assert get_statuses(app, "/free", "/free", "/free") == [200] * 3


def test_one_decorator_on_a_blueprint_and_its_view_charges_once():
    app, blueprint, limit = flask.Flask(__name__), flask.Blueprint("a", __name__), rate_limit("2/h")
    add_route(limit(blueprint), "/", limit)
    app.register_blueprint(blueprint)
    assert get_statuses(app, "/", "/", "/") == [200, 200, 429]
    assert len(limit.limiters) == 1


def test_view_class_is_limited_for_each_method():
    @rate_limit("1/hour")
    class Item(flask.views.MethodView):
        def get(self):
            return "ok"

        post = get

    app = flask.Flask(__name__)
    app.add_url_rule("/", view_func=Item.as_view("item"))
    assert [get_statuses(app, "/", "/", method=it) for it in ("GET", "POST")] == [[200, 429]] * 2


def test_unknown_methods_share_one_budget():
    app, limit = flask.Flask(__name__), rate_limit("1/hour")
    app.url_map.add(app.url_rule_class("/", endpoint="any_method"))
    app.view_functions["any_method"] = limit(lambda: "ok")
    assert [get_statuses(app, "/", method=it)[0] for it in ("FOO", "BAR", "PUT")] == [200, 429, 200]


def test_failed_form_login_with_flash_and_redirect_stays_charged():
    app = flask.Flask(__name__)
    app.secret_key = "test"

    @app.post("/login")
    @rate_limit("5/minute", count="failures")
    def log_in():
        flask.flash("Wrong password")
        return flask.redirect("/login")

    assert get_statuses(app, *["/login"] * 100, method="POST") == [302] * 5 + [429] * 95


def test_body_closed_early_is_a_failure_and_head_is_a_success():
    app, limiter = flask.Flask(__name__), Limiter("5/hour")
    app.get("/")(rate_limit(limiter, count="failures")(lambda: (chunk for chunk in "ab")))
    for method, read_body, expected_used in [("GET", list, 0), ("HEAD", list, 0), ("GET", next, 1)]:
        with contextlib.closing(app(create_environ(method=method), lambda *_: None)) as body:
            read_body(body)
        assert limiter.peek("unknown").used == expected_used


@pytest.mark.parametrize("target", ["view", "app"])
def test_propagated_exception_is_refunded_when_only_successes_count(target):
    app, limit = flask.Flask(__name__), rate_limit("1/hour", count="successes")
    app.testing = True
    app.get("/")(limit(lambda: 1 / 0) if target == "view" else lambda: 1 / 0)
    if target == "app":
        limit(app)
    for _ in range(2):
        with pytest.raises(ZeroDivisionError):
            app.test_client().get("/")


def test_error_handler_applies_to_an_async_view_and_head_counts_as_get():
    app = flask.Flask(__name__)
    app.register_error_handler(429, lambda error: ("later", 429))

    @app.get("/")
    @rate_limit("1/hour")
    async def index():
        return "ok"

    assert app.test_client().get("/").text == "ok"
    assert app.test_client().head("/").status_code == 429
    refusal = app.test_client().get("/")
    assert (refusal.text, "Retry-After" in refusal.headers) == ("later", True)


def test_outer_middleware_reports_the_views_refusal():
    app = flask.Flask(__name__)
    add_route(app, "/", rate_limit("5/hour", cost=6))
    app.wsgi_app = wsgi.RateLimitMiddleware(app.wsgi_app, "1/hour")
    assert app.test_client().get("/").headers.getlist("X-RateLimit-Limit") == ["5"]


def test_decorator_inherits_each_apps_store_key_and_proxies(redis_url, name):
    extension, limit, stores = Paceline(), rate_limit("1/hour"), []
    blueprint = flask.Blueprint("routes", __name__)
    add_route(blueprint, "/", limit)
    for index in range(2):
        app = flask.Flask(__name__)
        stores.append(Store(redis_url, prefix=f"{name}{index}"))
        app.config["PACELINE_STORE"], app.config["PACELINE_TRUSTED_PROXIES"] = stores[-1], 1
        app.config["PACELINE_KEY"] = lambda request: f"ip:{get_client_key(request)}"
        app.register_blueprint(blueprint)
        extension.init_app(app)
        assert get_statuses(app, "/", "/", headers={"x-forwarded-for": "192.0.2.7"}) == [200, 429]
    for store in stores:
        assert Limiter("1/hour", name="GET /", store=store).peek("ip:192.0.2.7").used == 1


def test_extension_arguments_override_config_and_a_name_makes_one_budget(name):
    app = flask.Flask(__name__)
    app.config["PACELINE_LIMIT"] = "9/hour"
    extension = Paceline(app, "2/hour", name=name)
    add_route(app, "/a")
    add_route(app, "/b")
    assert get_statuses(app, "/a", "/b", "/a") == [200, 200, 429]
    assert extension.limiter.peek("127.0.0.1").used == 2
    with pytest.raises(ConfigError, match="already registered"):
        Paceline(app)


@pytest.mark.parametrize(
    ("config", "error_type", "expected_message"),
    [
        ({"PACELINE_STORAGE_URI": "memory://"}, TypeError, "storage_uri"),
        ({"PACELINE_STORE": "nonsense://"}, ConfigError, "nonsense"),
        ({"PACELINE_LIMIT": "10"}, ConfigError, "10"),
        ({"PACELINE_COUNT": "failures"}, ConfigError, "PACELINE_LIMIT is not set"),
    ],
)
def test_invalid_config_fails_in_init_app(config, error_type, expected_message):
    app = flask.Flask(__name__)
    app.config.update(config)
    with pytest.raises(error_type, match=expected_message):
        Paceline(app)


def create_migration_app(library, store_url, prefix):
    """One app on either library, translated by the steps in docs/from-flask-limiter.md."""
    app, blueprint = flask.Flask(__name__), flask.Blueprint("admin", __name__)
    if library == "flask-limiter":
        app.config.update(RATELIMIT_DEFAULT="3/minute", RATELIMIT_HEADERS_ENABLED=True)
        app.config.update(RATELIMIT_STORAGE_URI=store_url, RATELIMIT_KEY_PREFIX=prefix)
        extension = app.extension = flask_limiter.Limiter(get_remote_address, app=app)
        limit, shared = extension.limit, extension.shared_limit("3/minute", scope="reports")
        by_key = limit("1/minute", key_func=lambda: flask.request.headers["x-key"])
        costly = limit("4/minute", cost=2, exempt_when=lambda: "free" in flask.request.args)
        failures = limit("2/minute", deduct_when=lambda response: response.status_code >= 400)
    else:
        app.config.update(PACELINE_LIMIT="3/minute", PACELINE_STORE=Store(store_url, prefix=prefix))
        extension = Paceline(app)
        limit, shared = rate_limit, rate_limit("3/minute", name="reports")
        by_key = limit("1/minute", key=lambda request: request.headers["x-key"])
        costly = limit("4/minute", cost=2, skip=lambda request: "free" in request.args)
        failures = limit("2/minute", count="failures")
    limit("2/minute")(blueprint)
    routes = {"/default": None, "/own": limit("5/minute"), "/health": extension.exempt}
    routes |= {"/daily": shared, "/monthly": shared, "/keyed": by_key, "/costly": costly}
    routes |= {"/login/<int:status>": failures, "/users/<number>": None, "/admin": None}
    for index, (path, decorator) in enumerate(routes.items()):

        def view(status=200, number=None):
            return "", status

        view.__name__ = view.__qualname__ = f"view{index}"
        (blueprint if path == "/admin" else app).get(path)(decorator(view) if decorator else view)
    app.register_blueprint(blueprint)
    return app


@pytest.mark.parametrize("store", ["memory", "redis"])
def test_migrated_app_matches_flask_limiter(store, redis_url, name):
    paths = ["/default", "/own", "/health", "/daily", "/monthly", "/keyed", "/costly"]
    paths += ["/costly?free", "/login/200", "/login/401", "/users/1", "/users/2", "/admin"]
    paths += ["/missing", "/static/missing.css"]
    results = {}
    for library in ("flask-limiter", "paceline"):
        app = create_migration_app(library, redis_url if store == "redis" else "memory://", name)
        results[library] = []
        for index, path in enumerate(paths * 12):
            environ = {"REMOTE_ADDR": f"192.0.2.{index % 2}"}
            headers = {"x-key": str(index % 4)}
            response = app.test_client().get(path, headers=headers, environ_base=environ)
            limit = response.headers.get("X-RateLimit-Limit")
            results[library].append((path, response.status_code, limit))
    assert results["paceline"] == results["flask-limiter"]
    refused_paths = {path for path, status, _ in results["paceline"] if status == 429}
    assert set(paths) - refused_paths == {"/health", "/costly?free", *paths[-2:]}


@pytest.mark.parametrize(
    "router", [flask.Flask("order"), flask.Blueprint("order", __name__)], ids=["app", "blueprint"]
)
def test_decorator_above_route_is_config_error(router):
    with pytest.raises(ConfigError, match="move it below"):

        @rate_limit("1/hour")
        @router.route("/above")
        def above():
            return "ok"

    @router.route("/unlimited")
    def shared():
        return "ok"

    router.add_url_rule("/limited", "limited", rate_limit("1/hour")(shared))
