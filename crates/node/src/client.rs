//! Outgoing HTTP requests. JavaScript sends them; the core's `ClientPolicy` decides when.

use napi_derive::napi;
use paceline::bindings::{
    self, ClientOptions, ClientPolicy, OutgoingRequest, RequestItem, RequestPlan, UpstreamResponse,
};

use crate::batch::NativeItem;
use crate::convert::{Result, to_duration, to_js_error, to_ms_rounded_up, to_timeout};
use crate::engine::{Engine, Reply};

/// The options of a client, already checked for their types.
#[napi(object, object_to_js = false)]
pub struct ClientSettings {
    /// The longest pause that an upstream can request.
    pub max_pause_ms: Option<f64>,
    /// The longest that a request takes to reach the upstream.
    pub max_request_delay_ms: Option<f64>,
    /// How often a refused request is repeated.
    pub max_retries: Option<f64>,
    /// The longest that a request waits to be sent.
    pub timeout_ms: Option<f64>,
}

/// The policy of one rate-limited client.
#[napi]
pub struct NativeClientPolicy {
    policy: ClientPolicy,
}

#[napi]
impl NativeClientPolicy {
    /// Validates the options.
    #[napi(constructor, catch_unwind)]
    pub fn new(settings: ClientSettings) -> Result<Self> {
        let mut options = ClientOptions::default();
        options.max_pause = settings.max_pause_ms.map_or(options.max_pause, to_duration);
        options.max_request_delay =
            settings.max_request_delay_ms.map_or(options.max_request_delay, to_duration);
        options.max_retries = settings.max_retries.map_or(options.max_retries, |n| n as u32);
        options.timeout = settings.timeout_ms.and_then(to_timeout);
        Ok(Self { policy: ClientPolicy::new(options).map_err(to_js_error)? })
    }

    /// Waits until the request may be sent, for `take_outgoing_request`. `attempt` starts at 0.
    #[napi(catch_unwind)]
    pub fn start_request(
        &self,
        engine: &Engine,
        items: Vec<NativeItem>,
        headers: Vec<(String, String)>,
        priority: i32,
        attempt: u32,
    ) {
        let items = items.into_iter().map(|item| RequestItem {
            limiter: engine.state.get_limiter(item.handle),
            key: item.key,
            cost: item.cost as u64,
        });
        let credential = bindings::digest_credential(headers);
        let plan = RequestPlan { items: items.collect(), priority, credential };
        let policy = self.policy;
        engine.state.spawn(async move {
            policy.start_request(&plan, attempt).await.map(Reply::from_value)
        });
    }
}

/// An admitted request. Garbage collection closes it.
#[napi]
pub struct NativeOutgoingRequest {
    request: OutgoingRequest,
}

#[napi]
impl NativeOutgoingRequest {
    /// Applies the response's headers, and replies with whether to repeat the request.
    #[napi(catch_unwind)]
    pub fn record_response(&self, engine: &Engine, status: u16, headers: Vec<(String, String)>) {
        let (request, response) = (self.request.clone(), UpstreamResponse::new(status, headers));
        engine
            .state
            .spawn(async move { Ok(Reply::Flag(request.record_response(&response).await)) });
    }

    /// Corrects the cost of one item.
    #[napi(catch_unwind)]
    pub fn settle(&self, engine: &Engine, item_index: u32, actual: f64) {
        let request = self.request.clone();
        engine.state.spawn(async move {
            request.settle(item_index as usize, actual as u64).await.map(Reply::from_unit)
        });
    }

    /// Whether the request holds a slot of a `concurrent` rule.
    #[napi(catch_unwind)]
    pub fn holds_slot(&self) -> bool {
        self.request.holds_slot()
    }

    /// Marks the start or the end of a read of the response body.
    #[napi(catch_unwind)]
    pub fn set_reading(&self, is_reading: bool) {
        self.request.set_reading(is_reading);
    }

    /// Releases the slots. It is idempotent.
    #[napi(catch_unwind)]
    pub fn close(&self) {
        self.request.close();
    }
}

/// The request of the latest reply.
#[napi(catch_unwind)]
pub fn take_outgoing_request(engine: &Engine) -> NativeOutgoingRequest {
    NativeOutgoingRequest { request: engine.state.take_value() }
}

/// The default key of a request: its URL's host and port.
#[napi(catch_unwind)]
pub fn format_host_key(url: String) -> Result<String> {
    bindings::format_host_key(&url).map_err(to_js_error)
}

/// Pauses a key as an upstream's response requests, for `take_pause_ms`.
#[napi(catch_unwind)]
pub fn apply_response(
    engine: &Engine,
    handle: u32,
    key: String,
    status: u16,
    headers: Vec<(String, String)>,
) {
    let limiter = engine.state.get_limiter(handle);
    engine.state.spawn(async move {
        let pause = limiter.apply_response_async(&key, status, headers).await?;
        Ok(Reply::from_value(pause.map(to_ms_rounded_up)))
    });
}

/// The pause of the latest reply, if the response requested one.
#[napi(catch_unwind)]
pub fn take_pause_ms(engine: &Engine) -> Option<f64> {
    engine.state.take_value()
}
