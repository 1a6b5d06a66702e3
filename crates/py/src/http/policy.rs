//! One adapter's `HttpPolicy`, client resolution and header settings.

use std::sync::Arc;
use std::time::SystemTime;

use paceline::ErrorKind;
use paceline::bindings::{
    self, HttpAction, HttpOptions, ResponseOutcome, get_rejection, is_cors_preflight,
};
use paceline::http::{Clients, Draft, Headers};
use pyo3::prelude::*;
use pyo3::types::{PyBool, PyDict, PyInt, PyString};
use pyo3::{IntoPyObjectExt, intern};

use super::asgi_headers::{convert_to_list, get_element, has_name};
use super::context::{RequestContext, RequestSummary, get_optional_item};
use super::send::SendWithHeaders;
use crate::errors::{build_type_error, to_py_error};
use crate::logs;
use crate::operation::{Operation, OwnedClaim};
use crate::pending_call::PendingCall;
use crate::types::{Decision, Limiter};
use crate::values::{CallLimit, Count, Key, extract_count, extract_str};

/// A rejection's status and body.
type Rejection = (u16, &'static str);

#[pyclass(frozen, module = "paceline._native")]
pub struct HttpPolicy {
    core: Arc<bindings::HttpPolicy>,
    clients: Clients,
    headers: Headers,
    /// The fixed cost, if a request needs no callback but `key` and no refund.
    fast_path_cost: Option<Count>,
}

/// The result of the fast path.
enum FastPathResult<'py> {
    Admitted(Bound<'py, PyAny>),
    /// For `RequestHandler.resume_request`: a tuple of the context, the result of the charge if
    /// one was attempted, and a list with the key function's result if it was called.
    Unfinished(Py<PyAny>),
}

#[pymethods]
impl HttpPolicy {
    #[new]
    #[pyo3(signature = (*, has_is_success = false, fast_path_cost = None, **options))]
    fn new(
        has_is_success: bool,
        fast_path_cost: Option<Count>,
        options: Option<&Bound<'_, PyDict>>,
    ) -> PyResult<Self> {
        let (mut http_options, mut clients) = (HttpOptions::default(), Clients::new());
        let mut headers = Headers::new();
        http_options.has_success_predicate = has_is_success;
        for (name, value) in options.into_iter().flatten().filter(|(_, value)| !value.is_none()) {
            match name.extract()? {
                "exempt" => http_options.exempt = extract_strings("an exempt path", &value)?,
                "dry_run" => http_options.dry_run = extract_bool("dry_run", &value)?,
                "count" => {
                    let count = extract_str("count", &value)?;
                    http_options.count = count.parse().map_err(to_py_error)?;
                }
                "trusted_proxies" if value.is_instance_of::<PyInt>() => {
                    clients =
                        clients.trust_hops(extract_count("trusted_proxies", &value)? as usize);
                }
                "trusted_proxies" => {
                    let ranges = extract_strings("a range in trusted_proxies", &value)?;
                    clients = clients.trust_ranges(ranges).map_err(to_py_error)?;
                }
                "ipv6_prefix" => {
                    let bits = extract_count("ipv6_prefix", &value)?.try_into().unwrap_or(u32::MAX);
                    clients = clients.ipv6_prefix(bits).map_err(to_py_error)?;
                }
                "x_headers" => headers = headers.legacy(extract_bool("x_headers", &value)?),
                "ietf" => {
                    let draft: Draft = extract_str("ietf", &value)?.parse().map_err(to_py_error)?;
                    headers = headers.draft(draft);
                }
                "name" => headers = headers.policy_name(extract_str("name", &value)?),
                name => return Err(build_type_error(&format!("unknown option {name:?}"), &value)),
            }
        }
        let core = Arc::new(bindings::HttpPolicy::new(http_options).map_err(to_py_error)?);
        Ok(Self { core, clients, headers, fast_path_cost })
    }

    /// Whether the request's whole path, or its path below the app's root path, is exempt.
    fn is_exempt(&self, path: &Bound<'_, PyString>, app_path: &Bound<'_, PyString>) -> bool {
        [path, app_path].into_iter().any(|path| self.is_exempt_path(path.to_str().ok()))
    }

    fn is_asgi_exempt(&self, scope: &Bound<'_, PyAny>) -> PyResult<bool> {
        if self.core.options().exempt.is_empty() {
            return Ok(false);
        }
        let py = scope.py();
        let path = get_optional_item(scope, intern!(py, "path"))?;
        let path = extract_optional_str(path.as_ref());
        // Starlette appends each mount's prefix to `root_path`, and keeps the server's apart.
        let root_path = match get_optional_item(scope, intern!(py, "app_root_path"))? {
            None => get_optional_item(scope, intern!(py, "root_path"))?,
            app_root_path => app_root_path,
        };
        let root_path = extract_optional_str(root_path.as_ref()).unwrap_or_default();
        let app_path = path.and_then(|path| path.strip_prefix(root_path.trim_end_matches('/')));
        Ok(self.is_exempt_path(path) || self.is_exempt_path(app_path))
    }

    fn get_client_key(
        &self,
        py: Python<'_>,
        peer: Option<&str>,
        forwarded_for: Option<&str>,
    ) -> String {
        let client_key = self.clients.key(peer, forwarded_for);
        logs::flush(py);
        client_key.to_string()
    }

    fn build_headers<'py>(&self, decision: &Bound<'py, Decision>) -> PyResult<Bound<'py, PyDict>> {
        let (headers, mut result) = (PyDict::new(decision.py()), Ok(()));
        self.headers.each(decision.get().verdict, SystemTime::now(), |header, value| {
            if result.is_ok() {
                result = headers.set_item(header.name(), value);
            }
        });
        result.map(|()| headers)
    }

    /// Resolves the client of an ASGI request, and returns the request's context.
    fn open_asgi_request<'py>(
        &self,
        scope: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, RequestContext>> {
        let py = scope.py();
        let headers = convert_to_list(scope.get_item(intern!(py, "headers"))?)?;
        let mut forwarded_for: Option<String> = None;
        for header in &headers {
            if has_name(&header, "x-forwarded-for")? {
                let lines = forwarded_for.get_or_insert_default();
                lines.push(',');
                lines.push_str(&String::from_utf8_lossy(get_element(&header, 1)?.extract()?));
            }
        }
        // A Unix socket has no client, and a WebSocket handshake has no method.
        let client = get_optional_item(scope, intern!(py, "client"))?;
        let peer = client.and_then(|client| get_element(&client, 0).ok());
        let method = get_optional_item(scope, intern!(py, "method"))?;
        let has_header = |name| headers.iter().any(|it| has_name(&it, name).unwrap_or(false));
        let summary = self.summarize(method, peer, forwarded_for.as_deref(), has_header);
        logs::flush(py);
        RequestContext::open(scope, summary, self.get_id())
    }

    /// The same for a WSGI environment or Django's `META`. The context is stored in `state`.
    fn open_wsgi_request<'py>(
        &self,
        environ: &Bound<'py, PyAny>,
        state: &Bound<'py, PyAny>,
    ) -> PyResult<Bound<'py, RequestContext>> {
        let py = environ.py();
        let method = get_optional_item(environ, intern!(py, "REQUEST_METHOD"))?;
        let peer = get_optional_item(environ, intern!(py, "REMOTE_ADDR"))?;
        let forwarded_for = get_optional_item(environ, intern!(py, "HTTP_X_FORWARDED_FOR"))?;
        let has_header = |name: &str| {
            let variable = format!("HTTP_{}", name.to_ascii_uppercase().replace('-', "_"));
            environ.contains(variable).unwrap_or(false)
        };
        let forwarded_for = extract_optional_str(forwarded_for.as_ref());
        let summary = self.summarize(method, peer, forwarded_for, has_header);
        logs::flush(py);
        RequestContext::open(state, summary, self.get_id())
    }

    /// Opens an ASGI request and tries the fast path. `request` is the argument of `key_function`.
    ///
    /// Returns `None` if the request is not limited, and a tuple if the fast path did not admit
    /// it. Otherwise returns the response's `send`, or the `Decision` if `send` is `None`.
    fn start_asgi_request<'py>(
        &self,
        scope: &Bound<'py, PyAny>,
        limiter: Option<&Bound<'py, Limiter>>,
        key_function: Option<&Bound<'py, PyAny>>,
        request: &Bound<'py, PyAny>,
        send: Option<Py<PyAny>>,
    ) -> PyResult<Py<PyAny>> {
        let py = scope.py();
        let scope_type = scope.get_item(intern!(py, "type"))?;
        if !matches!(scope_type.extract()?, "http" | "websocket") || self.is_asgi_exempt(scope)? {
            return Ok(py.None());
        }
        let context = self.open_asgi_request(scope)?;
        match self.try_fast_path(&context, limiter, key_function, request)? {
            FastPathResult::Unfinished(state) => Ok(state),
            FastPathResult::Admitted(decision) => {
                scope.set_item(intern!(py, "paceline.decision"), &decision)?;
                let Some(send) = send else { return Ok(decision.unbind()) };
                SendWithHeaders::new(send, scope.clone().unbind(), false).into_py_any(py)
            }
        }
    }

    /// The same for WSGI, after the caller's check for exempt paths. Returns the context if the
    /// fast path admitted the request, and otherwise a tuple.
    fn start_wsgi_request<'py>(
        &self,
        environ: &Bound<'py, PyAny>,
        state: &Bound<'py, PyAny>,
        limiter: Option<&Bound<'py, Limiter>>,
        key_function: Option<&Bound<'py, PyAny>>,
        request: &Bound<'py, PyAny>,
    ) -> PyResult<Py<PyAny>> {
        let context = self.open_wsgi_request(environ, state)?;
        match self.try_fast_path(&context, limiter, key_function, request)? {
            FastPathResult::Unfinished(state) => Ok(state),
            FastPathResult::Admitted(decision) => {
                environ.set_item(intern!(environ.py(), "paceline.decision"), decision)?;
                Ok(context.into_any().unbind())
            }
        }
    }

    /// Charges each `(limiter, key)` item, all or none. `limit` is the limit function's result.
    ///
    /// Returns a `Decision`, or a `PendingCall` of one or of a `PermitHandle`.
    fn charge_items(
        &self,
        py: Python<'_>,
        items: Vec<(Py<Limiter>, String)>,
        cost: Count,
        limit: Option<CallLimit>,
        is_batch: bool,
    ) -> PyResult<Py<PyAny>> {
        let mut claims = build_claims(items, cost, limit);
        for claim in claims.iter().filter(|claim| claim.limit.is_some()) {
            claim.limiter.get().core.remember_limit(&claim.key, claim.limit.as_ref());
        }
        let needs_charge_request = |claim: &OwnedClaim| {
            self.core.needs_charge_request(&claim.limiter.get().core, claim.limit.as_ref())
        };
        let operation = if claims.iter().any(needs_charge_request) {
            Operation::ChargeRequest(self.core.clone(), claims)
        } else if let Some(OwnedClaim { limiter, key, limit, .. }) = claims.pop_if(|_| !is_batch) {
            let limit = limit.map(CallLimit);
            return Limiter::_try_acquire(limiter.bind(py), Key(key.into()), cost, limit);
        } else {
            Operation::TryAcquireAll(claims)
        };
        PendingCall::new(operation).into_py_any(py)
    }

    /// Reports that the charge of `charge_items` is kept. Returns `None` if no block depends on it.
    fn confirm_items(
        &self,
        mut items: Vec<(Py<Limiter>, String)>,
        cost: Count,
        limit: Option<CallLimit>,
    ) -> Option<PendingCall> {
        items.retain(|(limiter, _)| self.core.defers_block(&limiter.get().core));
        let claims = build_claims(items, cost, limit);
        (!claims.is_empty()).then(|| PendingCall::new(Operation::ConfirmCharges(claims)))
    }

    /// Adds the headers of `decision` to `context`. Returns the rejection if there is one, and
    /// whether the request's outcome determines a refund.
    fn select_action(
        &self,
        context: &Bound<'_, RequestContext>,
        decision: &Bound<'_, Decision>,
        key: &str,
    ) -> (Option<Rejection>, bool) {
        let action = self.core.select_action(decision.get().verdict, key);
        logs::flush(context.py());
        if let HttpAction::Forward { headers: Some(values), .. }
        | HttpAction::Reject { headers: Some(values), .. } = action
        {
            context.get().push_headers(self.get_id(), &self.headers, values);
        }
        (
            get_action_rejection(action),
            matches!(action, HttpAction::Forward { track_outcome: true, .. }),
        )
    }

    /// Returns the rejection for an error of `kind` "key", "store" or "config", or `None` to
    /// forward the request. Status 500 means that the caller raises the error.
    fn select_error_action(&self, py: Python<'_>, kind: &str, message: &str) -> Option<Rejection> {
        let kind = match kind {
            "key" => ErrorKind::Key,
            "store" => ErrorKind::Store,
            _ => ErrorKind::Config,
        };
        let action = self.core.select_error_action(kind, message);
        logs::flush(py);
        get_action_rejection(action)
    }

    /// Whether a request with this complete response is refunded, when there is no `is_success`.
    fn should_refund_response(
        &self,
        context: &RequestContext,
        status: u16,
        content_type: Option<&str>,
    ) -> bool {
        let method = context.get_summary().method;
        self.core.should_refund(ResponseOutcome::from_response(method, status, content_type))
    }

    /// Whether a request is refunded, given the result of `is_success`, or `None` if it aborted.
    fn should_refund(&self, is_success: Option<bool>) -> bool {
        self.core.should_refund(match is_success {
            Some(true) => ResponseOutcome::Success,
            Some(false) => ResponseOutcome::Failure,
            None => ResponseOutcome::Aborted,
        })
    }
}

impl HttpPolicy {
    /// Admits a request without running any Python code but a sync `key_function`.
    fn try_fast_path<'py>(
        &self,
        context: &Bound<'py, RequestContext>,
        limiter: Option<&Bound<'py, Limiter>>,
        key_function: Option<&Bound<'py, PyAny>>,
        request: &Bound<'py, PyAny>,
    ) -> PyResult<FastPathResult<'py>> {
        let py = context.py();
        let defer = |charge: Option<Py<PyAny>>, key_result: Option<&Bound<'py, PyAny>>| {
            let state = (context, charge, Vec::from_iter(key_result));
            state.into_py_any(py).map(FastPathResult::Unfinished)
        };
        let limiter = limiter.filter(|it| !self.core.needs_charge_request(&it.get().core, None));
        let (Some(cost), Some(limiter)) = (self.fast_path_cost, limiter) else {
            return defer(None, None);
        };
        let client_key = context.get().get_summary().client_key;
        let key_result = key_function.map(|function| function.call1((request,))).transpose()?;
        // The general flow handles an awaitable, `None` and an invalid key.
        let Ok(key) =
            key_result.as_ref().map_or(Ok(Key((*client_key).into())), |key| key.extract())
        else {
            return defer(None, key_result.as_ref());
        };
        let charge = Limiter::_try_acquire(limiter, key, cost, None)
            .unwrap_or_else(|error| error.into_value(py).into_any());
        match charge.bind(py).cast_exact::<Decision>() {
            Ok(decision) if decision.get().verdict.allowed() => {
                self.select_action(context, decision, "");
                Ok(FastPathResult::Admitted(charge.into_bound(py)))
            }
            _ => defer(Some(charge), None),
        }
    }

    fn get_id(&self) -> usize {
        std::ptr::from_ref(self).addr()
    }

    /// Servers decode the path, so a `?` in it was `%3F` and does not start a query.
    fn is_exempt_path(&self, path: Option<&str>) -> bool {
        path.is_some_and(|path| !path.contains('?') && self.core.is_exempt(path))
    }

    fn summarize(
        &self,
        method: Option<Bound<'_, PyAny>>,
        peer: Option<Bound<'_, PyAny>>,
        forwarded_for: Option<&str>,
        has_header: impl FnMut(&'static str) -> bool,
    ) -> RequestSummary {
        let method = extract_optional_str(method.as_ref()).unwrap_or("GET");
        RequestSummary {
            client_key: self.clients.key(extract_optional_str(peer.as_ref()), forwarded_for),
            method: bindings::normalize_method(method),
            is_preflight: is_cors_preflight(method, has_header),
        }
    }
}

/// The method in a route limiter's name: `GET` for `HEAD`, and `OTHER` for any unknown method.
#[pyfunction]
pub fn normalize_method(method: &Bound<'_, PyAny>) -> &'static str {
    bindings::normalize_method(extract_optional_str(Some(method)).unwrap_or_default())
}

/// `GET /users/{id}` for a request's first route limiter, then `GET /users/{id}#2` and so on.
#[pyfunction]
pub fn format_route_name(method: &str, template: &str, stack_index: usize) -> String {
    bindings::format_route_name(method, template, stack_index + 1)
}

/// A key function's result as a string. Raises `TypeError` or `BadKeyError`.
#[pyfunction]
pub fn convert_key(key: Key<'_>) -> String {
    key.into_string()
}

fn build_claims(
    items: Vec<(Py<Limiter>, String)>,
    Count(cost): Count,
    limit: Option<CallLimit>,
) -> Vec<OwnedClaim> {
    let limit = limit.map(|CallLimit(limit)| limit);
    let build_claim =
        |(limiter, key)| OwnedClaim { limit: limit.clone(), ..OwnedClaim::new(limiter, key, cost) };
    items.into_iter().map(build_claim).collect()
}

fn get_action_rejection(action: HttpAction) -> Option<Rejection> {
    match action {
        HttpAction::Forward { .. } => None,
        HttpAction::Reject { status, body, .. } => Some((status, body)),
        HttpAction::Propagate => Some(get_rejection(ErrorKind::Config)),
    }
}

fn extract_bool(name: &str, value: &Bound<'_, PyAny>) -> PyResult<bool> {
    let flag = value.cast::<PyBool>();
    flag.map(|flag| flag.is_true())
        .map_err(|_| build_type_error(&format!("{name} must be a bool"), value))
}

/// Reads one string, or an iterable of them.
fn extract_strings(name: &str, values: &Bound<'_, PyAny>) -> PyResult<Vec<String>> {
    let extract = |value: &Bound<'_, PyAny>| extract_str(name, value).map(String::from);
    match values.try_iter() {
        Ok(values_iterator) if !values.is_instance_of::<PyString>() => {
            values_iterator.map(|value| extract(&value?)).collect()
        }
        _ => Ok(vec![extract(values)?]),
    }
}

fn extract_optional_str<'a>(value: Option<&'a Bound<'_, PyAny>>) -> Option<&'a str> {
    value?.cast::<PyString>().ok()?.to_str().ok()
}
