//! A limiter for each route, created on the route's first request.

use ahash::AHashMap;
use axum::extract::MatchedPath;
use http::request::Parts;
use parking_lot::RwLock;

use crate::http::route_name::format_route_name;
use crate::{Limit, Limiter, Result, Store};

/// A request extension: how many per-route layers the request has entered.
#[derive(Clone, Copy, Default)]
struct RouteDepth(usize);

pub(super) struct RouteLimiters {
    limit: Limit,
    store: Store,
    by_name: RwLock<AHashMap<String, Limiter>>,
}

impl RouteLimiters {
    pub fn new(limit: Limit, store: Store) -> Self {
        Self { limit, store, by_name: RwLock::default() }
    }

    /// Call this once for each request.
    pub fn get_limiter(&self, request: &mut Parts) -> Result<Limiter> {
        let depth = request.extensions.get_or_insert_default::<RouteDepth>();
        depth.0 += 1;
        let depth = depth.0;
        // A client chooses the paths that match no route, so those share one limiter.
        let template = request.extensions.get().map_or("*", MatchedPath::as_str);
        let name = format_route_name(request.method.as_str(), template, depth);
        if let Some(limiter) = self.by_name.read().get(&name) {
            return Ok(limiter.clone());
        }
        let limiter =
            Limiter::builder(self.limit.clone()).name(&name).store(self.store.clone()).build()?;
        Ok(self.by_name.write().entry(name).or_insert(limiter).clone())
    }

    pub fn list_limiters(&self) -> Vec<Limiter> {
        self.by_name.read().values().cloned().collect()
    }
}
