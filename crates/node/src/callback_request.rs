//! Delivers the events of the callback queue to JavaScript.

use napi_derive::napi;

use crate::callbacks::CallbackEvent;
use crate::credentials::CredentialsResponder;
use crate::engine::Engine;

/// One event.
#[napi(object, object_from_js = false)]
#[derive(Default)]
pub struct CallbackRequest {
    /// The function to call.
    pub id: u32,
    /// The key that was refused. Its decision is in the call buffer.
    pub key: Option<String>,
    /// Receives the requested credentials.
    pub responder: Option<CredentialsResponder>,
    /// Whether the function is no longer needed.
    pub is_dropped: bool,
}

/// Removes the oldest event from the queue.
#[napi(catch_unwind)]
pub fn take_callback_request(engine: &Engine) -> Option<CallbackRequest> {
    let (id, event) = engine.state.callbacks.take_event()?;
    let mut request = CallbackRequest { id, ..CallbackRequest::default() };
    match event {
        CallbackEvent::Refusal(key, verdict) => {
            engine.state.deliver_decision(&verdict, None);
            request.key = Some(key);
        }
        CallbackEvent::Credentials(responder) => request.responder = Some(responder),
        CallbackEvent::Dropped => request.is_dropped = true,
    }
    Some(request)
}
