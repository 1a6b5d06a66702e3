//! Sends the core's limit lookups to JavaScript, and the responses back.

use std::cell::RefCell;
use std::rc::{Rc, Weak};
use std::sync::atomic::{AtomicU64, Ordering};

use napi::Env;
use napi::bindgen_prelude::{FnArgs, FunctionRef};
use napi_derive::napi;
use paceline::Answer as LookupResponder;
use slab::Slab;

/// Takes a limiter's handle, a key, and the lookup id for the response.
type LookupCallback = FunctionRef<FnArgs<(u32, String, u32)>, ()>;

struct DispatcherState {
    id: u64,
    env: Env,
    callback: LookupCallback,
    responders: RefCell<Slab<LookupResponder>>,
}

// The core requires a `Send` callback, and JavaScript functions are not. So the callback holds only
// an id, and finds its dispatcher on the thread that calls it.
thread_local!(static DISPATCHERS: RefCell<Vec<Weak<DispatcherState>>> = const { RefCell::new(Vec::new()) });

/// The lookups of one environment.
#[napi]
pub struct LookupDispatcher {
    state: Rc<DispatcherState>,
}

#[napi]
impl LookupDispatcher {
    /// `callback` must not throw, and must respond once to each lookup id.
    #[napi(
        constructor,
        catch_unwind,
        ts_args_type = "callback: (handle: number, key: string, lookup_id: number) => void"
    )]
    pub fn new(env: Env, callback: LookupCallback) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        let state = Rc::new(DispatcherState { id, env, callback, responders: RefCell::default() });
        DISPATCHERS.with_borrow_mut(|dispatchers| dispatchers.push(Rc::downgrade(&state)));
        Self { state }
    }

    /// Responds with limit text, with neither argument for the default, or with a failure message.
    #[napi(catch_unwind)]
    pub fn send_response(&self, lookup_id: u32, limit: Option<String>, failure: Option<String>) {
        self.state.send_response(lookup_id, failure.map_or(Ok(limit), Err));
    }
}

impl LookupDispatcher {
    /// The callback for the limiter with this handle.
    pub fn create_callback(
        &self,
        handle: u32,
    ) -> impl Fn(&str, LookupResponder) + Send + Sync + 'static {
        let id = self.state.id;
        move |key, responder| {
            let find_state = |dispatchers: &Vec<_>| {
                dispatchers
                    .iter()
                    .filter_map(Weak::upgrade)
                    .find(|state: &Rc<DispatcherState>| state.id == id)
            };
            match DISPATCHERS.with_borrow(find_state) {
                Some(state) => state.start_lookup(handle, key, responder),
                None => responder.send(Err(
                    "limitFor was called on a thread other than the one that created it".into(),
                )),
            }
        }
    }
}

impl DispatcherState {
    fn start_lookup(&self, handle: u32, key: &str, responder: LookupResponder) {
        let lookup_id = self.responders.borrow_mut().insert(responder) as u32;
        let arguments = (handle, key.to_owned(), lookup_id).into();
        if let Err(error) =
            self.callback.borrow_back(&self.env).and_then(|callback| callback.call(arguments))
        {
            self.send_response(lookup_id, Err(error.to_string()));
        }
    }

    fn send_response(&self, lookup_id: u32, result: Result<Option<String>, String>) {
        let responder = self.responders.borrow_mut().try_remove(lookup_id as usize);
        if let Some(responder) = responder {
            responder.send(result);
        }
    }
}
