//! The state of one JavaScript environment, and the core's futures running on its event loop.

#[cfg(target_os = "linux")]
mod io_watcher;

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use futures_util::FutureExt;
use napi::Env;
use napi::bindgen_prelude::{Float64Array, Function, Object, Uint8Array};
use napi_derive::napi;
use paceline::bindings::{Executor, SpawnResult, TaskId};
use paceline::testing::Scope;
use paceline::{Error, Limit, Limiter, Permit, Receipt, Verdict};
use slab::Slab;

use crate::call_buffer::{CallBuffer, Slot, Status};
use crate::callbacks::CallbackQueue;
use crate::convert::{Result, to_js_error};
use crate::limiter_table::LimiterTable;
use crate::notifier::LoopNotifier;
use crate::raw_function;
use crate::string_decoder::StringDecoder;

/// A decision that does not borrow its limiter.
pub type Charge = (Verdict, Option<Receipt>);

/// The result of a call.
pub enum Reply {
    /// A boolean, also used for calls with no result.
    Flag(bool),
    /// One decision.
    Decision(Charge),
    /// The most restrictive of several decisions, and each of them.
    Decisions(Verdict, Vec<Charge>),
    /// An event's decision, and whether it was counted.
    Added(Verdict, bool),
    /// A permit, granted or refused. Its parts are delivered like those of `Decisions`.
    Permit(Box<Permit>),
    /// Anything else. JavaScript fetches it with a function that calls `take_value`.
    Value(Box<dyn Any + Send>),
}

impl Reply {
    /// The reply of a call with no result.
    pub fn from_unit((): ()) -> Self {
        Self::Flag(true)
    }

    /// See [`Reply::Value`].
    pub fn from_value(value: impl Any + Send) -> Self {
        Self::Value(Box::new(value))
    }
}

/// A task's call id and its outcome.
type CompletedCall = (usize, paceline::Result<Reply>);

/// The parts of the latest reply that are not numbers. JavaScript fetches them when it needs them.
#[derive(Default)]
struct ReplyPayload {
    error: Option<Error>,
    limit: Option<Limit>,
    parts: VecDeque<Charge>,
    value: Option<Box<dyn Any + Send>>,
}

/// Everything that belongs to the main thread, or to one worker thread.
pub struct Environment {
    env: Env,
    /// Holds the arguments of hot calls and the replies of all calls.
    pub call_buffer: CallBuffer,
    /// Decodes the string arguments of hot calls. Release it before calling JavaScript.
    pub string_decoder: RefCell<Box<StringDecoder>>,
    /// The live limiters, by handle.
    pub limiters: RefCell<LimiterTable>,
    /// The scope that `paceline/testing` controls.
    pub scope: Scope,
    /// Notified when tasks are ready or a message is logged.
    pub notifier: Arc<LoopNotifier>,
    /// The calls to users' functions that are due.
    pub callbacks: Arc<CallbackQueue>,
    payload: RefCell<ReplyPayload>,
    tasks: Executor<CompletedCall>,
    #[cfg(target_os = "linux")]
    io_watcher: Option<Rc<io_watcher::IoWatcher>>,
    /// The pending tasks. Call ids are small and reused, so JavaScript can index an array by them.
    call_ids: RefCell<Slab<TaskId>>,
    finished: RefCell<VecDeque<CompletedCall>>,
    keeps_loop_alive: Cell<bool>,
}

impl Environment {
    /// A clone, so that JavaScript may create and free limiters while this one is in use.
    pub fn get_limiter(&self, handle: u32) -> Limiter {
        self.limiters.borrow().get(handle).clone()
    }

    /// Starts a call. The call buffer then holds its reply, or its call id.
    pub fn spawn(&self, call: impl Future<Output = paceline::Result<Reply>> + Send + 'static) {
        let call_id = self.call_ids.borrow_mut().insert(0);
        match self.tasks.spawn(call.map(move |reply| (call_id, reply))) {
            SpawnResult::Done(finished) => self.deliver_completed(finished),
            SpawnResult::Pending(task) => {
                self.call_ids.borrow_mut()[call_id] = task;
                self.call_buffer.set(Slot::CallId, call_id as u32);
                self.call_buffer.set_status(Status::Pending);
                self.set_keep_alive(true);
                self.update_io_watcher();
            }
        }
    }

    /// Puts a reply in the call buffer.
    pub fn deliver(&self, reply: paceline::Result<Reply>) {
        self.call_buffer.set_status(Status::Done);
        match reply {
            Ok(Reply::Flag(flag)) => self.call_buffer.set(Slot::Flag, flag),
            Ok(Reply::Decision((verdict, receipt))) => {
                self.deliver_decision(&verdict, receipt.as_ref());
            }
            Ok(Reply::Decisions(verdict, parts)) => {
                self.deliver_decision(&verdict, None);
                self.payload.borrow_mut().parts = parts.into();
            }
            Ok(Reply::Added(verdict, counted)) => {
                self.deliver_decision(&verdict, None);
                self.call_buffer.set(Slot::Flag, counted);
            }
            Ok(Reply::Permit(mut permit)) => {
                self.deliver_decision(&permit, None);
                let mut payload = self.payload.borrow_mut();
                let parts = permit.parts().iter_mut();
                payload.parts = parts.map(|part| (**part, part.take_receipt())).collect();
                payload.value = Some(permit);
            }
            Ok(Reply::Value(value)) => self.payload.borrow_mut().value = Some(value),
            Err(error) => {
                if let Some(verdict) = error.verdict() {
                    self.deliver_decision(&verdict, None);
                }
                self.payload.borrow_mut().error = Some(error);
                self.call_buffer.set_status(Status::Failed);
            }
        }
    }

    /// Puts a decision in the call buffer, with the numbers that can later correct its charge.
    #[inline(always)]
    pub fn deliver_decision(&self, verdict: &Verdict, receipt: Option<&Receipt>) {
        self.call_buffer.set_status(Status::Done);
        self.call_buffer.set_verdict(verdict);
        let Some(receipt) = receipt else { return self.call_buffer.set(Slot::ListLength, 0) };
        self.call_buffer.set_list(receipt.numbers());
        self.call_buffer.set(Slot::LimitId, receipt.limit().map_or(0, Limit::id) as i64 as f64);
        if let Some(limit) = receipt.limit() {
            let latest_limit = &mut self.payload.borrow_mut().limit;
            if latest_limit.as_ref().map(Limit::id) != Some(limit.id()) {
                *latest_limit = Some(limit.clone());
            }
        }
    }

    /// Removes the value of the latest reply. Panics if that call replies with another type.
    pub fn take_value<T: Any>(&self) -> T {
        let value = self.payload.borrow_mut().value.take();
        *value.and_then(|value| value.downcast().ok()).expect("a reply of the requested type")
    }

    /// Keeps the event loop alive exactly while calls are pending.
    fn set_keep_alive(&self, keep_alive: bool) {
        if self.keeps_loop_alive.replace(keep_alive) != keep_alive {
            self.notifier.set_keep_alive(&self.env, keep_alive);
        }
    }

    fn update_io_watcher(&self) {
        #[cfg(target_os = "linux")]
        if let Some(watcher) = &self.io_watcher {
            watcher.set_descriptor(self.tasks.get_io_descriptor());
        }
    }

    fn deliver_next(&self) {
        let next = self.finished.borrow_mut().pop_front();
        match next {
            Some(finished) => self.deliver_completed(finished),
            None => self.call_buffer.set_status(Status::Empty),
        }
    }

    fn deliver_completed(&self, (call_id, reply): CompletedCall) {
        self.call_ids.borrow_mut().remove(call_id);
        self.call_buffer.set(Slot::CallId, call_id as u32);
        self.deliver(reply);
    }
}

/// JavaScript's handle to its environment's state.
#[napi]
pub struct Engine {
    pub(crate) state: Rc<Environment>,
}

#[napi]
impl Engine {
    /// `on_notify` is called on the event loop when `poll_tasks` has work or messages have been logged.
    #[napi(constructor, catch_unwind)]
    pub fn new(
        env: &Env,
        slots: Float64Array,
        bytes: Uint8Array,
        on_notify: Function<(), ()>,
        async_resource: Object,
        #[cfg_attr(not(target_os = "linux"), allow(unused_variables))] has_libuv: bool,
    ) -> napi::Result<Self> {
        #[cfg(target_os = "linux")]
        let io_watcher =
            if has_libuv { io_watcher::IoWatcher::new(env, &on_notify)? } else { None };
        let notifier = LoopNotifier::new(env, on_notify, async_resource)?;
        let waker = Arc::clone(&notifier);
        let state = Environment {
            env: *env,
            call_buffer: CallBuffer::new(slots, bytes),
            string_decoder: RefCell::new(StringDecoder::new()),
            limiters: RefCell::new(LimiterTable::new(*env)),
            scope: Scope::new(),
            callbacks: CallbackQueue::new(Arc::clone(&notifier)),
            notifier,
            payload: RefCell::default(),
            tasks: Executor::new(move || waker.notify()),
            #[cfg(target_os = "linux")]
            io_watcher,
            call_ids: RefCell::default(),
            finished: RefCell::default(),
            keeps_loop_alive: Cell::new(false),
        };
        #[cfg(target_os = "linux")]
        state.io_watcher.iter().for_each(|_| state.tasks.enable_io());
        Ok(Self { state: Rc::new(state) })
    }

    /// Polls the tasks that are ready. If it returns true, there is more work and no notification
    /// follows: the caller must poll again, after it lets the event loop handle I/O.
    #[napi(catch_unwind)]
    pub fn poll_tasks(&self) -> bool {
        self.state.notifier.start_dispatch();
        let finished = self.state.tasks.run();
        self.state.update_io_watcher();
        self.state.finished.borrow_mut().extend(finished.into_iter().map(|(_, task)| task));
        self.state.notifier.finish_dispatch()
    }

    /// Lets the process exit, until another call is pending.
    #[napi(catch_unwind)]
    pub fn unref_event_loop(&self) {
        self.state.set_keep_alive(false);
    }

    /// Creates the function that puts the next finished task in the call buffer.
    #[napi(catch_unwind)]
    pub fn create_next_reply_function<'env>(
        &self,
        env: &'env Env,
    ) -> napi::Result<Function<'env, (), ()>> {
        let state = Rc::clone(&self.state);
        raw_function::create_function(env, move || state.deliver_next())
    }

    /// Drops a pending call.
    #[napi(catch_unwind)]
    pub fn cancel_call(&self, call_id: u32) {
        let task = self.state.call_ids.borrow_mut().remove(call_id as usize);
        self.state.tasks.cancel(task);
    }

    /// Puts the next part of the latest reply in the call buffer.
    #[napi(catch_unwind)]
    pub fn load_next_part(&self) {
        let part = self.state.payload.borrow_mut().parts.pop_front();
        self.state.deliver(Ok(Reply::Decision(part.expect("a part for each item"))));
    }

    /// Frees the limiters whose owners were garbage collected, and returns how many remain.
    #[napi(catch_unwind)]
    pub fn free_collected_limiters(&self) -> u32 {
        self.state.limiters.borrow_mut().free_collected() as u32
    }

    /// Throws the error of the latest reply.
    #[napi(catch_unwind)]
    pub fn throw_error(&self) -> Result<()> {
        self.state.payload.borrow_mut().error.take().map(to_js_error).map_or(Ok(()), Err)
    }

    /// The text of the limit that the latest reply charged.
    #[napi(catch_unwind)]
    pub fn get_charged_limit(&self) -> String {
        self.state.payload.borrow().limit.as_ref().expect("a limit for each id").to_string()
    }
}
