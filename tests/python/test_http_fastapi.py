"""The FastAPI dependency."""

from __future__ import annotations

from typing import Annotated

import pytest
from fastapi import APIRouter, Depends, FastAPI, Header, HTTPException, Request
from fastapi.dependencies.utils import get_parameterless_sub_dependant
from fastapi.responses import JSONResponse
from fastapi.testclient import TestClient
from pydantic import BaseModel

from paceline import ConfigError, Decision, Limiter, Store, asgi
from paceline.fastapi import RateLimit, get_client_key
from servers import fetch, run_asgi_app


class Item(BaseModel):
    account: str | list[str]


def get_account(x_account: Annotated[str, Header()] = "") -> str:
    if not x_account:
        raise HTTPException(401)
    return x_account


async def read_account(request: Request):
    return (await request.json())["account"]


def create_item(item: Item) -> None: ...


def get_statuses(app, *paths):
    with TestClient(app) as client:
        return [client.get(path).status_code for path in paths]


@pytest.mark.parametrize("is_reversed", [False, True])
def test_aliases_share_a_budget_named_by_the_shortest_path(live_store, is_reversed):
    limit = RateLimit("4/hour", store=live_store)
    router, app, root = APIRouter(dependencies=[Depends(limit)]), FastAPI(), FastAPI()
    router.get("/items/{number}")(lambda number: 1)
    router.get("/other")(lambda: 2)
    step = -1 if is_reversed else 1
    for prefix in ["/v1", "/latest"][::step]:
        app.include_router(router, prefix=prefix)
    for prefix in ["/one", "/two"][::step]:
        root.mount(prefix, app)
    paths = [f"{a}{b}/items/7" for a in ("/two", "/one") for b in ("/latest", "/v1")]
    assert get_statuses(root, *paths, paths[0], "/two/v1/other") == [200] * 4 + [429, 200]
    assert limit.get_limiter("GET /one/v1/items/{number}").peek("unknown").used == 4
    assert len(limit.limiters) == 2
    with pytest.raises(ConfigError, match="a limiter per route"):
        _ = limit.limiter


def test_mount_parameters_are_not_part_of_the_stored_name(redis_url, name):
    store, root = Store(redis_url, prefix=name), FastAPI()
    app = FastAPI(dependencies=[Depends(RateLimit("1/hour", store=store))])
    app.get("/items/{number}")(lambda number: 1)
    root.mount("/{tenant}", app)
    assert get_statuses(root, "/x/items/1", "/y/items/2") == [200, 429]
    assert Limiter("1/hour", name="GET /items/{number}", store=store).peek("unknown").used == 1


def test_one_endpoint_with_different_limits_keeps_separate_names(live_store):
    app = FastAPI()
    for path, limit in [("/a", "1/hour"), ("/b", "2/hour")]:
        app.get(path, dependencies=[Depends(RateLimit(limit, store=live_store))])(return_one)
    assert get_statuses(app, "/a", "/a", "/b", "/b", "/b") == [200, 429, 200, 200, 429]


def return_one():
    return 1


def test_exempt_outer_limit_does_not_rename_the_inner_one(live_store):
    outer = RateLimit("9/hour", store=live_store, exempt=["/users/0"])
    inner = RateLimit("2/hour", store=live_store)
    app = FastAPI(dependencies=[Depends(outer), Depends(inner)])
    app.get("/users/{number}")(lambda number: 1)
    assert get_statuses(app, "/users/0", "/users/1", "/users/0") == [200, 200, 429]
    assert inner.get_limiter("GET /users/{number}#2").peek("unknown").used == 2


def test_middleware_and_dependencies_charge_once_and_report_the_tightest(redis_url, name):
    store = Store(redis_url, prefix=name)
    app_limit = RateLimit("9/hour", store=store)
    app = FastAPI(dependencies=[Depends(app_limit)])
    app.add_middleware(asgi.RateLimitMiddleware, limit="5/hour")
    app.get("/tight", dependencies=[Depends(RateLimit("2/hour", store=store))])(lambda: 1)
    uncached = Depends(app_limit, use_cache=False)
    app.get("/loose")(lambda decision=uncached: decision.used)
    with run_asgi_app(app) as port:
        responses = [fetch(port, path) for path in ["/tight"] * 3 + ["/loose"]]
    assert [response.status for response in responses] == [200, 200, 429, 200]
    assert [response.getheader("x-ratelimit-limit") for response in responses] == [*"2225"]
    assert responses[-1].body == "1"


by_account = RateLimit(Depends(lambda: "4/hour"), key=Depends(get_account), cost=Depends(lambda: 3))


def test_dependencies_supply_the_options_and_the_endpoint_gets_the_decision():
    app = FastAPI()

    @app.get("/")
    def get_remaining(decision: Annotated[Decision, Depends(by_account)]) -> float:
        return decision.remaining

    client = TestClient(app)
    responses = [client.get("/", headers={"x-account": account}) for account in ("", *"aab")]
    assert [response.status_code for response in responses] == [401, 200, 429, 200]
    assert responses[1].json() == 1


def get_address(request: Request) -> str:
    return get_client_key(request)


@pytest.mark.parametrize("key", [get_address, Depends(get_address)])
def test_key_reads_the_client_behind_a_proxy(key):
    limit = RateLimit("1/hour", key=key, trusted_proxies=1)
    app = FastAPI(dependencies=[Depends(limit)])
    app.get("/")(return_one)
    TestClient(app).get("/", headers={"x-forwarded-for": "192.0.2.7"})
    assert limit.limiter.peek("192.0.2.7").used == 1


@pytest.mark.parametrize(
    ("preceding", "options", "expected_key"),
    [
        ([], {}, "unknown"),
        ([Depends(get_account)], {}, "unknown"),
        ([], {"key": Depends(get_account)}, "acme"),
        ([], {"key": lambda request: request.headers["x-account"]}, "acme"),
        ([], {"key": read_account}, "unknown"),
        ([], {"key": read_account, "count": "failures"}, "unknown"),
    ],
)
def test_malformed_json_is_charged(live_store, preceding, options, expected_key):
    limit, app = RateLimit("2/minute", store=live_store, **options), FastAPI()
    app.post("/", dependencies=[*preceding, Depends(limit)])(create_item)
    headers = {"content-type": "application/json", "x-account": "acme"}
    responses = [TestClient(app).post("/", content="{", headers=headers) for _ in range(4)]
    assert [response.status_code for response in responses] == [422, 422, 429, 429]
    assert responses[0].headers["x-ratelimit-remaining"] == "1"
    assert limit.limiter.peek(expected_key).used == 2


def test_request_rejected_by_an_earlier_dependency_is_not_charged():
    calls, limit, app = [], RateLimit("1/minute"), FastAPI()

    def reject_request():
        calls.append(1)
        raise HTTPException(400)

    app.post("/", dependencies=[Depends(reject_request), Depends(limit)])(create_item)
    assert TestClient(app).post("/", json={"account": "a"}).status_code == 400
    assert (calls, limit.limiters) == ([1], [])


def test_key_from_the_body_leaves_it_readable_and_a_list_is_400():
    app = FastAPI(dependencies=[Depends(RateLimit("1/hour", key=read_account))])
    app.post("/model")(create_item)
    app.post("/raw")(read_account)
    for path in ("/model", "/raw"):
        responses = [TestClient(app).post(path, json={"account": it}) for it in ("a", "a", ["a"])]
        assert [response.status_code for response in responses] == [200, 429, 400]
    assert responses[0].json() == "a"


def test_frontend_files_are_served_and_counted(tmp_path, live_store):
    site = tmp_path / "site"
    site.mkdir()
    (site / "index.html").write_text("home")
    (site / "app.js").write_text("script")
    app = FastAPI(dependencies=[Depends(RateLimit("2/hour", store=live_store))])
    app.frontend("/", directory=site)
    responses = [TestClient(app).get(path) for path in ("/", "/app.js", "/")]
    assert [response.status_code for response in responses] == [200, 200, 429]
    assert (responses[1].text, responses[1].headers["x-ratelimit-remaining"]) == ("script", "0")


def test_dependency_overrides_apply_after_the_first_request():
    limit, app = RateLimit("1/hour"), FastAPI()
    app.get("/", dependencies=[Depends(limit)])(return_one)
    assert get_statuses(app, "/", "/") == [200, 429]
    app.dependency_overrides[limit] = return_one
    assert get_statuses(app, "/") == [200]
    app.dependency_overrides = {get_account: return_one}
    assert get_statuses(app, "/") == [429]


def test_dependency_added_after_route_creation_runs():
    app = FastAPI()
    app.get("/", dependencies=[Depends(RateLimit("9/hour"))])(return_one)
    assert get_statuses(app, "/") == [200]
    added = get_parameterless_sub_dependant(depends=Depends(get_account), path="/")
    app.routes[-1].dependant.dependencies.append(added)
    assert get_statuses(app, "/") == [401]


def test_limit_called_from_another_dependency_sets_headers_and_refunds():
    limit, app = RateLimit("2/hour", count="successes"), FastAPI()

    async def check_limit(request: Request):
        await limit(request)

    app.get("/{status}", dependencies=[Depends(check_limit)])(
        lambda status: JSONResponse(1, int(status))
    )
    assert TestClient(app).get("/404").headers["x-ratelimit-remaining"] == "1"
    assert get_statuses(app, "/200", "/200", "/200") == [200, 200, 429]


def test_exception_handler_for_429_applies():
    app = FastAPI(dependencies=[Depends(RateLimit("0/s"))])
    app.add_exception_handler(429, lambda request, error: JSONResponse("later", 429))
    app.get("/")(return_one)
    response = TestClient(app).get("/")
    assert (response.json(), response.headers["x-ratelimit-limit"]) == ("later", "0")


def test_openapi_adds_only_429_and_only_to_enforced_routes():
    def build_schema(is_limited):
        def get_dependencies(**options):
            return [Depends(RateLimit("1/s", **options))] if is_limited else []

        app, router = FastAPI(), APIRouter()
        router.get("/limited")(return_one)
        router.get("/documented", responses={429: {"description": "Mine"}})(return_one)
        app.include_router(router, dependencies=get_dependencies(key=Depends(return_one)))
        app.get("/dry-run", dependencies=get_dependencies(dry_run=True))(return_one)
        app.get("/free")(return_one)
        return app.openapi()

    schema = build_schema(is_limited=True)
    refusal = schema["paths"]["/limited"]["get"]["responses"].pop("429")
    assert (refusal["description"], list(refusal["headers"])) == (
        "Too Many Requests",
        ["Retry-After"],
    )
    assert list(refusal["content"]["application/json"]["schema"]["properties"]) == ["detail"]
    assert schema == build_schema(is_limited=False)


def test_import_leaves_fastapi_unmodified(run_script):
    script = """
        import fastapi.routing
        original = fastapi.routing.get_request_handler
        from paceline.fastapi import RateLimit
        print(fastapi.routing.get_request_handler is original)
        RateLimit("1/s"), RateLimit("1/s")
        print(fastapi.routing.get_request_handler.__wrapped__ is original)
    """
    assert run_script(script).split() == ["True", "True"]
