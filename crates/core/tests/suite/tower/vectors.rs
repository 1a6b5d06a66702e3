//! Runs `tests/vectors/http.json`.

use std::future::ready;
use std::io::Read;
use std::time::SystemTime;

use axum::Router;
use axum::body::Body;
use axum::http::Response;
use axum::http::request::Parts;
use paceline::http::{Clients, Draft, Headers};
use paceline::tower::{Count, RateLimitLayer};
use paceline::{ErrorKind, Limiter, Store};
use serde_json::Value;

use super::app::{Server, build_routes};
use crate::support::{
    assert_error, build_isolated_store, find_free_port, find_log_lines, generate_unique_name,
    get_items, list_store_urls, load_vectors, ms, run_concurrently, secs,
};

#[test]
fn every_http_case_passes_on_every_store() {
    let (vectors, urls) = (load_vectors("http"), list_store_urls());
    // Starts capturing the log.
    find_log_lines("dry run");
    for case in get_items(&vectors["cases"]).iter().filter(|case| !requires(case, "dynamic_types"))
    {
        println!("{}", case["id"]);
        if let Some(expected) = case["expected_error"].as_str() {
            let layer = build_layer(case, &case["options"], &Store::open("memory://").unwrap());
            assert_error(layer.validate(), ErrorKind::Config, expected);
            continue;
        }
        run_concurrently(urls.len(), |index| {
            let server = start_server(case, &urls[index]);
            for request in get_items(&case["requests"]) {
                check_request(&server, request, &format!("{request} on {}", urls[index]));
            }
        });
    }
}

fn requires(case: &Value, capability: &str) -> bool {
    case["requires"].as_array().is_some_and(|names| names.contains(&capability.into()))
}

fn start_server(case: &Value, url: &str) -> Server {
    let options = &case["options"];
    let closed_url =
        options["store_down"].as_bool().map(|_| format!("redis://127.0.0.1:{}", find_free_port()));
    let store = build_isolated_store(closed_url.as_deref().unwrap_or(url)).build().unwrap();
    let stack = case.get("stack").map_or(std::slice::from_ref(options), get_items);
    let routes = stack.iter().rev().fold(build_routes(), |routes, options| {
        let layer = build_layer(case, options, &store);
        match options.get("refusal").cloned() {
            Some(refusal) => {
                routes.layer(layer.refusal(move |_: &Parts, _| build_refusal(&refusal)))
            }
            None => routes.layer(layer),
        }
    });
    Server::start(match options["mount"].as_str() {
        Some(prefix) => Router::new().nest(prefix, routes),
        None => routes,
    })
}

fn build_refusal(refusal: &Value) -> Response<Body> {
    let mut builder = Response::builder().status(refusal["status"].as_u64().unwrap() as u16);
    for (name, value) in refusal["headers"].as_object().into_iter().flatten() {
        builder = builder.header(name, value.as_str().unwrap());
    }
    builder.body(refusal["body"].as_str().unwrap().to_owned().into()).unwrap()
}

fn build_layer(case: &Value, options: &Value, store: &Store) -> RateLimitLayer {
    let limits = options.get("limits").map_or(std::slice::from_ref(options), get_items);
    let mut layer = if requires(case, "per_route") {
        RateLimitLayer::per_route(options["limit"].as_str().unwrap(), store.clone()).unwrap()
    } else {
        build_limiter(&limits[0], store).into()
    };
    for other in &limits[1..] {
        layer = layer.also(build_limiter(other, store), create_header_reader(&other["key_header"]));
    }
    let entries = options.as_object().unwrap().iter();
    entries.fold(layer, |layer, (option, value)| apply_option(layer, option, value, options))
}

fn build_limiter(options: &Value, store: &Store) -> Limiter {
    Limiter::builder(options["limit"].as_str().unwrap_or("0/s"))
        .name(options["name"].as_str().unwrap_or(&generate_unique_name("web")))
        .on_store_error(options["on_store_error"].as_str().unwrap_or("raise").parse().unwrap())
        .block_for(ms(options["block_for_ms"].as_u64().unwrap_or(0)))
        .store(store.clone())
        .build()
        .unwrap()
}

fn create_header_reader(name: &Value) -> impl Fn(&Parts) -> Option<String> + use<> {
    let name = name.as_str().unwrap_or_default().to_owned();
    move |request| Some(request.headers.get(&name)?.to_str().ok()?.to_owned())
}

fn apply_option(
    layer: RateLimitLayer,
    option: &str,
    value: &Value,
    options: &Value,
) -> RateLimitLayer {
    let read = create_header_reader(value);
    let texts = || get_items(value).iter().map(|text| text.as_str().unwrap());
    let parse_cost = |text: Option<String>| text.map_or(1, |text| text.parse().unwrap());
    let is_yes = |text: Option<String>| text.is_some_and(|text| text == "yes");
    let is_async = options["async"] == true;
    match (option, value.as_str().unwrap_or_default()) {
        ("key_header", _) if is_async => layer.key_async(move |r: &Parts| ready(read(r))),
        ("cost_header", _) if is_async => {
            layer.cost_async(move |r: &Parts| ready(parse_cost(read(r))))
        }
        ("skip_header", _) if is_async => layer.skip_async(move |r: &Parts| ready(is_yes(read(r)))),
        ("key_header", _) => layer.key(read),
        ("cost_header", _) => layer.cost(move |r: &Parts| parse_cost(read(r))),
        ("skip_header", _) => layer.skip(move |r: &Parts| is_yes(read(r))),
        ("limit_header", _) => layer.limit(read),
        ("fail_in", "key") => layer.key(|_: &Parts| panic!("a key function failed")),
        ("fail_in", "cost") => layer.cost(|_: &Parts| panic!("a cost function failed")),
        ("fail_in", "skip") => layer.skip(|_: &Parts| panic!("a skip function failed")),
        ("count", "failures") => layer.count(Count::Failures),
        ("count", "successes") => layer.count(Count::Successes),
        ("dry_run", _) => layer.dry_run(value == true),
        ("exempt", _) => layer.exempt(texts()),
        ("success_below", _) => {
            let bound = value.as_u64().unwrap() as u16;
            layer.is_success(move |_, response| response.status.as_u16() < bound)
        }
        ("trusted_proxies", _) => layer.clients(match value.as_u64() {
            Some(hops) => Clients::new().trust_hops(hops as usize),
            None => Clients::new().trust_ranges(texts()).unwrap(),
        }),
        ("ietf", draft) => {
            let headers = Headers::new().legacy(options["x_headers"] != false);
            layer.headers(headers.draft(draft.parse::<Draft>().unwrap()))
        }
        (
            "limit" | "limits" | "name" | "async" | "refusal" | "store_down" | "on_store_error",
            _,
        )
        | ("block_for_ms" | "x_headers" | "mount", _) => layer,
        _ => panic!("unknown option {option}: {value}"),
    }
}

fn check_request(server: &Server, request: &Value, context: &str) {
    let expand = |value: &Value| match value.as_str() {
        Some(text) => text.to_owned(),
        None => value["repeat"].as_str().unwrap().repeat(value["count"].as_u64().unwrap() as usize),
    };
    let get_fields = |name| request[name].as_object().into_iter().flatten();
    let headers: Vec<_> =
        get_fields("headers").map(|(name, value)| (name.as_str(), expand(value))).collect();
    let method = request["method"].as_str().unwrap_or("GET");
    let send = || server.send(method, request["path"].as_str().unwrap_or("/"), &headers);
    if let Some(concurrency) = request["concurrency"].as_u64() {
        let statuses = run_concurrently(concurrency as usize, |_| send().status());
        for (status, expected) in get_fields("expected_status_counts") {
            let actual = statuses.iter().filter(|actual| actual.as_str() == status).count();
            assert_eq!(actual, *expected, "{context}");
        }
        return;
    }
    let mut response = send();
    if request["retry_if_refused"] == true && response.status() == 429 {
        let retry_after = response.headers()["retry-after"].to_str().unwrap();
        std::thread::sleep(secs(retry_after.parse().unwrap()));
        response = send();
    }
    assert_eq!(response.status().as_u16(), request["expected_status"], "{context}");
    for (name, expected) in get_fields("expected_headers") {
        let lines = response.headers().get_all(name).iter().map(|line| line.to_str().unwrap());
        let actual = lines.map(String::from).reduce(|joined, line| format!("{joined}, {line}"));
        assert!(matches_header(actual.as_deref(), expected), "{name} is {actual:?} for {context}");
    }
    if let Some(expected) = request["expected_log"].as_str() {
        assert!(!find_log_lines(expected).is_empty(), "{context}");
    }
    if let Some(expected) = request["expected_first_chunk"].as_str() {
        let mut chunk = vec![0; expected.len()];
        response.body_mut().as_reader().read_exact(&mut chunk).unwrap();
        assert_eq!(chunk, expected.as_bytes());
        return;
    }
    let body = response.body_mut().read_to_string().ok();
    assert_eq!(body.is_none(), request["expected_incomplete_body"] == true, "{context}");
    if let Some(expected) = request["expected_body"].as_str() {
        assert_eq!(body.unwrap(), expected);
    }
}

fn matches_header(actual: Option<&str>, expected: &Value) -> bool {
    let (range, origin) = match (expected.get("between"), expected.get("from_now")) {
        (Some(range), _) => (range, 0),
        (_, Some(range)) => (range, SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()),
        _ => return actual == expected.as_str(),
    };
    let [low, high] = [0, 1].map(|end| origin + range[end].as_u64().unwrap());
    actual.is_some_and(|actual| (low..=high).contains(&actual.parse().unwrap()))
}
