//! A request with its deadline and caller, and batches of them.

use std::time::Instant;

use futures_channel::oneshot;
use smallvec::SmallVec;

use super::events::{self, EventLogRequest};
use super::keys::KeyGrouping;
use super::limits::{self, LimitRequest, ReplyReader};
use super::resp::Value;
use super::script::{Script, ScriptArguments, ScriptResult};
use super::values::{self, ValueRequest};
use crate::algorithm::event_log::{EventOperation, EventResult};
use crate::runtime::clock::Clock;
use crate::runtime::reactor::CallGuard;
use crate::store::operation::StoreResponses;
use crate::{Error, Result};

pub(super) enum Request {
    Limits(LimitRequest),
    Events(EventLogRequest),
    Value(ValueRequest),
}

pub(super) enum Response {
    Limits(StoreResponses),
    Events(EventResult),
    Value(Vec<u8>),
    /// The request was not run, because its keys are in several groups.
    SpansGroups(KeyGrouping),
}

/// A response comes with its request, so that the caller can roll it back or split it.
pub(super) type Completion = Result<(Request, Response)>;

impl Request {
    pub fn get_script(&self) -> &'static Script {
        match self {
            Self::Limits(_) => &limits::SCRIPT,
            Self::Events(_) => &events::SCRIPT,
            Self::Value(_) => &values::SCRIPT,
        }
    }

    /// The key by which a cluster or a proxy routes the request.
    pub fn get_first_key(&self) -> &str {
        match self {
            Self::Limits(request) => &request.items[0].key,
            Self::Events(request) => &request.keys[0],
            Self::Value(request) => &request.key,
        }
    }

    /// The server's work, in decisions.
    pub fn estimate_work(&self) -> usize {
        match self {
            Self::Limits(request) => request.items.len(),
            Self::Events(request) => request.estimate_work(),
            Self::Value(_) => 1,
        }
    }

    /// An event log's hash is always sent after its sorted set, so it is routed with that.
    pub fn spans_groups(&self, grouping: KeyGrouping) -> bool {
        let Self::Limits(LimitRequest { items, .. }) = self else { return false };
        items[1..]
            .iter()
            .any(|item| grouping.get_group(&item.key) != grouping.get_group(&items[0].key))
    }

    /// Whether it is discarded unsent if its caller cancels.
    fn is_cancellable(&self) -> bool {
        match self {
            Self::Limits(request) => request.is_decision(),
            Self::Events(request) => !matches!(request.operation, EventOperation::Remove { .. }),
            Self::Value(request) => request.write.is_none(),
        }
    }
}

/// The requests that undo a charge whose caller never received `completion`.
pub(super) fn build_rollbacks(completion: Completion) -> Vec<Request> {
    match completion {
        Ok((Request::Limits(request), Response::Limits(responses))) => {
            request.build_refunds(&responses).map(Request::Limits).collect()
        }
        Ok((Request::Events(request), Response::Events(result))) => {
            request.build_rollback(&result).map(Request::Events).into_iter().collect()
        }
        _ => Vec::new(),
    }
}

pub(super) struct Job {
    pub request: Request,
    pub deadline: Instant,
    /// `None` for a detached request, and once the caller has been sent an error.
    pub caller: Option<oneshot::Sender<Completion>>,
    pub call_guard: Option<CallGuard>,
    /// Its slot is migrating, and Redis rejects a script whose keys are on both servers.
    pub is_unbatchable: bool,
    /// It follows an `ASK` redirection.
    pub is_asking: bool,
    /// It has been resent after the connection's credentials expired.
    pub has_reauthenticated: bool,
}

impl Job {
    pub fn new(request: Request, deadline: Instant) -> Self {
        Self {
            request,
            deadline,
            caller: None,
            call_guard: None,
            is_unbatchable: false,
            is_asking: false,
            has_reauthenticated: false,
        }
    }

    pub fn is_cancelled(&self) -> bool {
        self.request.is_cancellable() && self.caller.as_ref().is_none_or(|c| c.is_canceled())
    }

    pub fn can_batch_with(&self, other: &Self, grouping: KeyGrouping) -> bool {
        !(self.is_unbatchable || other.is_unbatchable)
            && std::ptr::eq(self.request.get_script(), other.request.get_script())
            && self.get_group(grouping) == other.get_group(grouping)
    }

    pub fn get_group(&self, grouping: KeyGrouping) -> &str {
        grouping.get_group(self.request.get_first_key())
    }

    /// Sends `error` to the caller. The job remains, so that a late reply can be rolled back.
    pub fn fail(&mut self, error: &Error) {
        self.call_guard = None;
        if let Some(caller) = self.caller.take() {
            let _ = caller.send(Err(error.clone()));
        }
    }

    /// Sends `response` to the caller. Returns the rollbacks that are due if there is none.
    pub fn complete(self, response: Response) -> Vec<Request> {
        drop(self.call_guard);
        let completion = Ok((self.request, response));
        match self.caller {
            Some(caller) => caller.send(completion).map_or_else(build_rollbacks, |()| Vec::new()),
            None => build_rollbacks(completion),
        }
    }
}

/// The jobs of one script call. It is not empty, and all of its jobs use the same script.
pub(super) struct Batch(pub Vec<Job>);

/// The server's clock minus this process's, in microseconds, as of the last reply.
#[derive(Default)]
pub(super) struct ClockOffset(i64);

impl Batch {
    pub fn encode(&self, clock: &Clock, clock_offset: &ClockOffset) -> ScriptArguments<'_> {
        let manual_time = clock.manual().map(|clock| clock.unix_time());
        match self.split_requests() {
            (requests, _) if !requests.is_empty() => {
                let estimate = || clock.unix_time().saturating_add_signed(clock_offset.0);
                limits::encode(
                    &requests,
                    manual_time.unwrap_or_else(estimate),
                    manual_time.is_some(),
                )
            }
            (_, requests) if !requests.is_empty() => events::encode(&requests, manual_time),
            _ => values::encode(self.0.iter().filter_map(|job| match &job.request {
                Request::Value(request) => Some(request),
                _ => None,
            })),
        }
    }

    fn split_requests(&self) -> (SmallVec<[&LimitRequest; 16]>, Vec<&EventLogRequest>) {
        let mut requests = (SmallVec::new(), Vec::new());
        for job in &self.0 {
            match &job.request {
                Request::Limits(request) => requests.0.push(request),
                Request::Events(request) => requests.1.push(request),
                Request::Value(_) => {}
            }
        }
        requests
    }

    /// One result for each job, or `None` if `reply` is malformed.
    pub fn decode(
        &self,
        reply: &Value,
        clock_offset: &mut ClockOffset,
    ) -> Option<Vec<ScriptResult<Response>>> {
        let mut results = Vec::with_capacity(self.0.len());
        match (self.split_requests(), reply) {
            ((requests, _), Value::Bytes(bytes)) if !requests.is_empty() => {
                let mut reader = ReplyReader::new(bytes)?;
                clock_offset.0 =
                    (reader.unix_time as i64).saturating_sub(Clock::System.unix_time() as i64);
                for request in requests {
                    results.push(reader.read_result(request)?.map(Response::Limits));
                }
            }
            ((_, requests), Value::Array(replies)) if requests.len() == replies.len() => {
                for (request, reply) in requests.into_iter().zip(replies) {
                    results.push(request.decode_result(reply)?.map(Response::Events));
                }
            }
            (_, Value::Array(replies)) if matches!(self.0[0].request, Request::Value(_)) => {
                for reply in replies {
                    let Value::Bytes(bytes) = reply else { return None };
                    results.push(ScriptResult::Done(Response::Value(bytes.clone())));
                }
            }
            _ => {}
        }
        (results.len() == self.0.len()).then_some(results)
    }
}
