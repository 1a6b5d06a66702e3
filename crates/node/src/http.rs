//! Converts values for the core's client keys, HTTP policy and request charges.

use std::rc::Rc;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::SystemTime;

use napi::Env;
use napi::bindgen_prelude::Function;
use napi_derive::napi;
use paceline::bindings::{
    self, FieldValue, HeaderValues, HttpAction, HttpOptions, HttpPolicy, RequestCharge,
    ResponseOutcome,
};
use paceline::http::{Clients, Header, Headers};
use paceline::{Claim, Decision, ErrorKind, Limit, Limiter, Permit};

use crate::call_buffer::{CallBuffer, Slot};
use crate::convert::{Result, to_js_error};
use crate::engine::{Engine, Reply};
use crate::raw_function;

/// Computes the default key of a request.
#[napi]
pub struct NativeClients {
    clients: Rc<Clients>,
}

#[napi]
impl NativeClients {
    /// Trusts proxies by `ranges` if given, and otherwise by `hops`.
    #[napi(constructor, catch_unwind)]
    pub fn new(hops: u32, ranges: Option<Vec<String>>, ipv6_prefix: Option<u32>) -> Result<Self> {
        let mut clients = Clients::new().trust_hops(hops as usize);
        if let Some(ranges) = ranges {
            clients = clients.trust_ranges(ranges).map_err(to_js_error)?;
        }
        if let Some(bits) = ipv6_prefix {
            clients = clients.ipv6_prefix(bits).map_err(to_js_error)?;
        }
        Ok(Self { clients: Rc::new(clients) })
    }

    /// Creates the function that takes a peer's address and any `X-Forwarded-For`, and writes the
    /// key to the call buffer. It sets `Flag` if the key is a suffix of the address, as for
    /// `::ffff:192.0.2.7`, so that JavaScript can slice instead of decoding.
    #[napi(catch_unwind, ts_return_type = "(peer: string, forwardedFor?: string) => void")]
    pub fn create_key_function<'env>(
        &self,
        env: &'env Env,
        engine: &Engine,
    ) -> napi::Result<Function<'env, (), ()>> {
        let (state, clients) = (Rc::clone(&engine.state), Rc::clone(&self.clients));
        raw_function::create_function_with_arguments(env, move |[peer, forwarded_for]| {
            let (call_buffer, mut decoder) =
                (&state.call_buffer, state.string_decoder.borrow_mut());
            let forwarded_for = decoder.decode(forwarded_for).map(str::to_owned);
            let peer = decoder.decode(peer);
            let key = clients.key(peer, forwarded_for.as_deref());
            call_buffer.set(Slot::Flag, peer.is_some_and(|peer| peer.ends_with(&*key)));
            call_buffer.set(Slot::StringLength, key.len() as u32);
            call_buffer.set_string(0, &key);
        })
    }

    /// Logs, once, that an `X-Forwarded-For` header was ignored.
    #[napi(catch_unwind)]
    pub fn report_ignored_forwarding(&self) {
        self.clients.report_ignored_forwarding();
    }
}

/// The options of a `NativeHttpPolicy`.
#[napi(object)]
pub struct HttpSettings {
    /// Whole paths that are not limited.
    pub exempt: Vec<String>,
    /// Which requests stay charged.
    pub count: Option<String>,
    /// Whether the user gave `isSuccess`.
    pub has_success_predicate: bool,
    /// Whether every request is forwarded.
    pub dry_run: bool,
    /// Whether to send `X-RateLimit-*`.
    pub legacy_headers: bool,
    /// The draft of the IETF fields.
    pub ietf: Option<String>,
    /// The policy's name in the IETF fields.
    pub policy_name: Option<String>,
}

/// A response that is sent instead of forwarding the request.
#[napi(object)]
pub struct NativeRejection {
    /// The HTTP status.
    pub status: u16,
    /// The plain text body.
    pub body: String,
}

/// The action for an error. With neither field set, the framework handles the error.
#[napi(object)]
pub struct ErrorAction {
    /// Whether the request is forwarded, as in a dry run.
    pub is_forwarded: bool,
    /// The response to send.
    pub rejection: Option<NativeRejection>,
}

/// The fields of a JavaScript decision that headers report.
#[napi(object, object_to_js = false)]
pub struct DecisionFields {
    /// `Decision.limit`.
    pub limit: f64,
    /// `Decision.remaining`.
    pub remaining: f64,
    /// `Decision.retryAfterMs`.
    pub retry_after_ms: f64,
    /// `Decision.resetAfterMs`.
    pub reset_after_ms: f64,
    /// `Decision.periodMs`.
    pub period_ms: f64,
}

impl From<DecisionFields> for HeaderValues {
    /// The casts saturate, so `Infinity` becomes `u64::MAX`.
    fn from(fields: DecisionFields) -> Self {
        Self {
            limit: fields.limit as u64,
            remaining: fields.remaining as u64,
            retry_after_micros: (fields.retry_after_ms * 1e3) as u64,
            reset_after_micros: (fields.reset_after_ms * 1e3) as u64,
            period_micros: (fields.period_ms * 1e3) as u64,
        }
    }
}

/// One adapter's policy and header selection.
#[napi]
pub struct NativeHttpPolicy {
    policy: Arc<HttpPolicy>,
    headers: Headers,
}

#[napi]
impl NativeHttpPolicy {
    /// Validates `settings`.
    #[napi(constructor, catch_unwind)]
    pub fn new(settings: HttpSettings) -> Result<Self> {
        Self::from_settings(settings).map_err(to_js_error)
    }

    /// Whether a request for `path` is not limited.
    #[napi(catch_unwind)]
    pub fn is_exempt(&self, path: String) -> bool {
        self.policy.is_exempt(&path)
    }

    /// Whether a request with this `limit`, or else the limiter's own, requires `chargeRequest`.
    #[napi(catch_unwind)]
    pub fn needs_charge_request(
        &self,
        engine: &Engine,
        handle: u32,
        limit: Option<String>,
    ) -> Result<bool> {
        let limit = parse_limit(limit)?;
        let limiters = engine.state.limiters.borrow();
        Ok(self.policy.needs_charge_request(limiters.get(handle), limit.as_ref()))
    }

    /// Whether the limiter's requests that stay charged require `confirmCharges`.
    #[napi(catch_unwind)]
    pub fn defers_block(&self, engine: &Engine, handle: u32) -> bool {
        self.policy.defers_block(&engine.state.get_limiter(handle))
    }

    /// Creates the function that replaces the decision in the call buffer with its action. The
    /// arguments are the key and an optional policy name. `Flag` is set if the request is forwarded.
    #[napi(catch_unwind, ts_return_type = "(key: string, policyName?: string) => void")]
    pub fn create_action_function<'env>(
        &self,
        env: &'env Env,
        engine: &Engine,
    ) -> napi::Result<Function<'env, (), ()>> {
        let state = Rc::clone(&engine.state);
        let (policy, headers) = (Arc::clone(&self.policy), self.headers.clone());
        raw_function::create_function_with_arguments(env, move |[key, policy_name]| {
            let (call_buffer, mut decoder) =
                (&state.call_buffer, state.string_decoder.borrow_mut());
            let renamed = decoder.decode(policy_name).map(|name| headers.clone().policy_name(name));
            // Only a dry run's log uses the key.
            let key = policy.options().dry_run.then(|| decoder.decode(key)).flatten();
            let action = policy.select_action(read_fields(call_buffer), key.unwrap_or_default());
            let (is_forwarded, values) = match action {
                HttpAction::Forward { headers, .. } => (true, headers),
                HttpAction::Reject { headers, .. } => (false, headers),
                HttpAction::Propagate => (false, None),
            };
            call_buffer.set(Slot::Flag, is_forwarded);
            write_headers(renamed.as_ref().unwrap_or(&headers), values, call_buffer);
        })
    }

    /// The action for an error with this `code`, which is absent unless Paceline threw it.
    #[napi(catch_unwind)]
    pub fn select_error_action(&self, code: Option<String>, message: String) -> ErrorAction {
        // A callback's own `RateLimited` is an exception like any other.
        let kind = match parse_error_code(code.as_deref()) {
            ErrorKind::RateLimited => ErrorKind::Config,
            kind => kind,
        };
        let action = self.policy.select_error_action(kind, &message);
        let rejection = match action {
            HttpAction::Reject { status, body, .. } => {
                Some(NativeRejection { status, body: body.into() })
            }
            _ => None,
        };
        ErrorAction { is_forwarded: matches!(action, HttpAction::Forward { .. }), rejection }
    }

    /// Whether a request is refunded. `status` is absent if it was aborted, and `is_success` is the
    /// result of the user's predicate.
    #[napi(catch_unwind)]
    pub fn should_refund(
        &self,
        method: String,
        status: Option<u16>,
        content_type: Option<String>,
        is_success: Option<bool>,
    ) -> bool {
        self.policy.should_refund(match (status, is_success) {
            (None, _) => ResponseOutcome::Aborted,
            (_, Some(true)) => ResponseOutcome::Success,
            (_, Some(false)) => ResponseOutcome::Failure,
            (Some(status), None) => {
                ResponseOutcome::from_response(&method, status, content_type.as_deref())
            }
        })
    }

    /// Charges a request to the limiters in `items`, given as handle and key, all or none. Any
    /// slots that it takes are stored in `holder`.
    #[napi(catch_unwind)]
    pub fn charge_request(
        &self,
        engine: &Engine,
        items: Vec<(u32, String)>,
        cost: f64,
        limit: Option<String>,
        holder: &PermitHolder,
    ) -> Result<()> {
        let request = RequestClaims::new(engine, items, cost, limit)?;
        let (policy, holder) = (Arc::clone(&self.policy), holder.clone());
        engine.state.spawn(async move {
            let RequestCharge { decisions, permit, .. } =
                bindings::charge_request(&policy, request.to_claims()).await?;
            *holder.lock_permit() = permit;
            let verdict = *decisions;
            let parts = decisions.into_parts().into_iter().map(Decision::into_parts).collect();
            Ok(Reply::Decisions(verdict, parts))
        });
        Ok(())
    }
}

impl NativeHttpPolicy {
    fn from_settings(settings: HttpSettings) -> paceline::Result<Self> {
        let mut options = HttpOptions::default();
        options.exempt = settings.exempt;
        options.count = settings.count.as_deref().map(str::parse).transpose()?.unwrap_or_default();
        options.has_success_predicate = settings.has_success_predicate;
        options.dry_run = settings.dry_run;
        let draft = settings.ietf.as_deref().map(str::parse).transpose()?;
        let mut headers = Headers::new().legacy(settings.legacy_headers).draft(draft);
        if let Some(name) = &settings.policy_name {
            headers = headers.policy_name(name);
        }
        Ok(Self { policy: Arc::new(HttpPolicy::new(options)?), headers })
    }
}

/// Owns the permit of one request. Garbage collection also releases it.
#[napi]
#[derive(Clone, Default)]
pub struct PermitHolder {
    permit: Arc<Mutex<Option<Permit>>>,
}

#[napi]
impl PermitHolder {
    /// Creates an empty holder.
    #[napi(constructor, catch_unwind)]
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether the request holds a slot.
    #[napi(catch_unwind)]
    pub fn is_held(&self) -> bool {
        self.lock_permit().is_some()
    }

    /// Releases the slots without waiting for the store.
    #[napi(catch_unwind)]
    pub fn release(&self) {
        *self.lock_permit() = None;
    }

    fn lock_permit(&self) -> MutexGuard<'_, Option<Permit>> {
        self.permit.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The owned arguments of one request's charge.
struct RequestClaims {
    items: Vec<(Limiter, String)>,
    cost: u64,
    limit: Option<Limit>,
}

impl RequestClaims {
    fn new(
        engine: &Engine,
        items: Vec<(u32, String)>,
        cost: f64,
        limit: Option<String>,
    ) -> Result<Self> {
        let resolve_item = |(handle, key)| (engine.state.get_limiter(handle), key);
        let items = items.into_iter().map(resolve_item).collect();
        Ok(Self { items, cost: cost as u64, limit: parse_limit(limit)? })
    }

    fn to_claims(&self) -> Vec<(&Limiter, Claim<'_>)> {
        let mut claims = Vec::with_capacity(self.items.len());
        for (limiter, key) in &self.items {
            let mut claim = Claim::new(key).cost(self.cost);
            if let Some(limit) = &self.limit {
                claim = claim.limit(limit);
            }
            claims.push((limiter, claim));
        }
        claims
    }
}

/// Records that the request that `chargeRequest` admitted with these arguments stays charged.
#[napi(catch_unwind)]
pub fn confirm_charges(
    engine: &Engine,
    items: Vec<(u32, String)>,
    cost: f64,
    limit: Option<String>,
) -> Result<()> {
    let request = RequestClaims::new(engine, items, cost, limit)?;
    engine.state.spawn(async move {
        bindings::confirm_charges(request.to_claims()).await.map(|()| Reply::Flag(true))
    });
    Ok(())
}

/// Makes inspection of `key` use the limit that its latest request got.
#[napi(catch_unwind)]
pub fn remember_limit(
    engine: &Engine,
    handle: u32,
    key: String,
    limit: Option<String>,
) -> Result<()> {
    let limit = parse_limit(limit)?;
    engine.state.limiters.borrow().get(handle).remember_limit(&key, limit.as_ref());
    Ok(())
}

/// Whether the headers of `current` replace those of `previous`, which ran earlier.
#[napi(catch_unwind)]
pub fn should_replace_headers(current: DecisionFields, previous: DecisionFields) -> bool {
    HeaderValues::from(current).should_replace(&previous.into())
}

/// Whether a request is a CORS preflight. `header_names` are in lower case.
#[napi(catch_unwind)]
pub fn is_cors_preflight(method: String, header_names: Vec<String>) -> bool {
    bindings::is_cors_preflight(&method, |name| header_names.iter().any(|each| each == name))
}

/// The response for an error with this `code`.
#[napi(catch_unwind)]
pub fn get_rejection(code: Option<String>) -> NativeRejection {
    let (status, body) = bindings::get_rejection(parse_error_code(code.as_deref()));
    NativeRejection { status, body: body.into() }
}

/// The `Content-Type` of a rejection's body.
#[napi(catch_unwind)]
pub fn get_rejection_content_type() -> &'static str {
    bindings::REJECTION_CONTENT_TYPE
}

/// The names of all headers, by index.
#[napi(catch_unwind)]
pub fn get_header_names() -> Vec<&'static str> {
    Header::ALL.map(Header::name).into()
}

fn parse_limit(text: Option<String>) -> Result<Option<Limit>> {
    text.as_deref().map(Limit::cached).transpose().map_err(to_js_error)
}

/// Every other error gets the same response as a configuration error.
fn parse_error_code(code: Option<&str>) -> ErrorKind {
    match code {
        Some("PACELINE_KEY") => ErrorKind::Key,
        Some("PACELINE_STORE") => ErrorKind::Store,
        Some("PACELINE_RATE_LIMITED") => ErrorKind::RateLimited,
        _ => ErrorKind::Config,
    }
}

fn read_fields(call_buffer: &CallBuffer) -> DecisionFields {
    DecisionFields {
        limit: call_buffer.get(Slot::Limit),
        remaining: call_buffer.get(Slot::Remaining),
        retry_after_ms: call_buffer.get(Slot::RetryAfterMs),
        reset_after_ms: call_buffer.get(Slot::ResetAfterMs),
        period_ms: call_buffer.get(Slot::PeriodMs),
    }
}

/// Lists each header's index, followed by its number or by the negated end offset of its string.
fn write_headers(headers: &Headers, values: Option<HeaderValues>, call_buffer: &CallBuffer) {
    let mut list = [[0.0; 2]; Header::ALL.len()];
    let (mut header_count, mut end_offset) = (0, 0);
    if let Some(values) = values {
        headers.for_each(values, SystemTime::now(), |header, value| {
            let number = match value {
                FieldValue::Number(number) => number as f64,
                FieldValue::Text(text) => {
                    call_buffer.set_string(end_offset, text);
                    end_offset += text.len();
                    -(end_offset as f64)
                }
            };
            list[header_count] = [f64::from(header as u8), number];
            header_count += 1;
        });
    }
    call_buffer.set(Slot::StringLength, end_offset as u32);
    call_buffer.set_list(list[..header_count].as_flattened().iter().copied());
}
