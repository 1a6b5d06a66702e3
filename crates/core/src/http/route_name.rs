//! The default names of per-route limiters. They are part of stored keys, so they must not change.

/// The method in a route limiter's name. A client can send any token as a method, so all
/// nonstandard methods share one name.
pub fn normalize_method(method: &str) -> &'static str {
    match method {
        "GET" | "HEAD" => "GET",
        "POST" => "POST",
        "PUT" => "PUT",
        "PATCH" => "PATCH",
        "DELETE" => "DELETE",
        "OPTIONS" => "OPTIONS",
        "QUERY" => "QUERY",
        _ => "OTHER",
    }
}

/// The name of a request's `depth`th route limiter, counting from 1: `GET /users/{id}`, then
/// `GET /users/{id}#2`.
pub fn format_route_name(method: &str, template: &str, depth: usize) -> String {
    let method = normalize_method(method);
    match depth {
        0 | 1 => format!("{method} {template}"),
        _ => format!("{method} {template}#{depth}"),
    }
}
