//! The request and the reply of the limits script, in little-endian numbers.
//!
//! The first argument has three parts. Its offsets start at 1, as Lua's do.
//! - Header: the manual time or -1, a random epoch, and the offset of the first run.
//! - Limits: a rule count, then each rule's kind, id, count, capacity, period and granularity. A
//!   calendar rule adds a window number and the starts of five windows from that one.
//! - Runs of calls that differ only in their keys. For the fast paths: the path, whether it may
//!   refuse, the call count, the item count, the first item's limit offset and cost, and the offset
//!   of the next run. For the slow path: the operation, the number of charge expiries, a refund's
//!   epoch; each item's limit offset, cost, demand, `block_for` and timestamp offset; the expiries.
//!
//! The second argument has each item's key index. It is omitted if no key repeats.
//!
//! The reply is the Unix time and then each call's response:
//! - Fast path, for each rule: the epoch, or the negated wait if the rule refuses; `used`;
//!   `reset_after`.
//! - Slow path: zero and a status of `operations.lua`. A decision adds, for each item, the key's
//!   time, `blocked_for`, the epoch and each rule's result.

use std::sync::LazyLock;

use ahash::AHashMap;
use smallvec::SmallVec;

use super::error::RedisError;
use super::script::{Script, ScriptArguments, ScriptResult, write_doubles};
use crate::algorithm::RuleResult;
use crate::limit::{Kind, Limit};
use crate::runtime::clock::Timestamps;
use crate::store::operation::{
    ChargeParams, Operation, StoreResponse, StoreResponses, all_allowed, generate_epoch,
};

pub(super) static SCRIPT: LazyLock<Script> = LazyLock::new(|| {
    let includes = [
        ("init.lua", include_str!("lua/init.lua")),
        ("fast_path/sliding.lua", include_str!("lua/fast_path/sliding.lua")),
        ("fast_path/bucket.lua", include_str!("lua/fast_path/bucket.lua")),
        ("fast_path/window.lua", include_str!("lua/fast_path/window.lua")),
        ("fast_path/multi_rule.lua", include_str!("lua/fast_path/multi_rule.lua")),
        ("prelude.lua", include_str!("../../algorithm/prelude.lua")),
        ("sliding.lua", include_str!("../../algorithm/sliding.lua")),
        ("bucket.lua", include_str!("../../algorithm/bucket.lua")),
        ("window.lua", include_str!("../../algorithm/window.lua")),
        ("record.lua", include_str!("lua/record.lua")),
        ("operations.lua", include_str!("lua/operations.lua")),
    ];
    Script::new(include_str!("lua/main.lua"), &includes)
});

/// An operation that owns its items, so that it can be queued.
pub(super) struct LimitRequest {
    pub operation: Operation,
    pub items: SmallVec<[OwnedItem; 1]>,
}

#[derive(Clone)]
pub(super) struct OwnedItem {
    pub key: String,
    pub limit: Limit,
    pub params: ChargeParams,
}

/// The branch of `main.lua` that is tried first.
#[derive(Clone, Copy)]
enum ScriptPath {
    Sliding,
    Bucket,
    Window,
    MultiRule,
    Slow,
}

impl LimitRequest {
    pub fn is_decision(&self) -> bool {
        matches!(self.operation, Operation::Charge | Operation::Peek)
    }

    fn differs_only_in_keys(&self, other: &Self) -> bool {
        let is_equal =
            |(a, b): (&OwnedItem, &OwnedItem)| a.limit == b.limit && a.params == b.params;
        self.operation == other.operation
            && self.items.len() == other.items.len()
            && self.items.iter().zip(&other.items).all(is_equal)
    }

    fn select_path(&self) -> ScriptPath {
        let [OwnedItem { limit, params, .. }] = &self.items[..] else { return ScriptPath::Slow };
        let is_eligible = self.operation == Operation::Charge
            && params.timestamp_offset == 0
            && params.cost == params.demand()
            && limit.rules().iter().all(|rule| (1..=rule.capacity).contains(&params.cost));
        match limit.rules() {
            [rule] if is_eligible => match rule.kind {
                Kind::Sliding => ScriptPath::Sliding,
                Kind::Bucket => ScriptPath::Bucket,
                Kind::Fixed | Kind::Calendar => ScriptPath::Window,
            },
            [_, ..] if is_eligible => ScriptPath::MultiRule,
            _ => ScriptPath::Slow,
        }
    }

    /// The requests that refund what this one charged, given its `responses`.
    pub fn build_refunds(&self, responses: &[StoreResponse]) -> impl Iterator<Item = Self> {
        let is_charged = self.operation == Operation::Charge && all_allowed(responses);
        self.items.iter().zip(responses).filter(move |_| is_charged).map(|(item, response)| Self {
            operation: Operation::Refund(response.refund_token.clone()),
            items: [item.clone()].into(),
        })
    }
}

/// The Lua offset of the next byte to be appended.
fn get_next_offset(bytes: &[u8]) -> [u8; 4] {
    (bytes.len() as u32 + 1).to_le_bytes()
}

fn write_limit(bytes: &mut Vec<u8>, limit: &Limit, unix_time: u64) {
    bytes.push(limit.rules().len() as u8);
    for rule in limit.rules() {
        bytes.push(rule.kind as u8);
        write_doubles(bytes, [rule.id, rule.count, rule.capacity, rule.period, rule.granularity]);
        if let Some(calendar) = &rule.calendar {
            let first_window = calendar.get_window(unix_time).index.saturating_sub(1);
            write_doubles(bytes, [first_window]);
            write_doubles(
                bytes,
                (first_window..first_window + 5).map(|n| calendar.compute_window_start(n)),
            );
        }
    }
}

/// `limit_offsets` has one entry for each item of `request`.
fn write_run(
    bytes: &mut Vec<u8>,
    request: &LimitRequest,
    call_count: usize,
    limit_offsets: &[[u8; 4]],
) {
    let params = request.items[0].params;
    bytes.extend([request.select_path() as u8, u8::from(params.block_for == 0)]);
    bytes.extend((call_count as u16).to_le_bytes());
    bytes.extend((request.items.len() as u16).to_le_bytes());
    bytes.extend(limit_offsets[0]);
    write_doubles(bytes, [params.cost]);
    let run_end_field = bytes.len()..bytes.len() + 4;
    bytes.extend([0; 4]);

    let (operation, epoch, charge_expiries): (u8, _, &[u64]) = match &request.operation {
        Operation::Charge => (0, 0, &[]),
        Operation::Peek => (1, 0, &[]),
        Operation::ForceCharge => (2, 0, &[]),
        Operation::Refund(token) => (3, token.epoch, &token.charge_expiries),
        Operation::Block => (4, 0, &[]),
        Operation::Reset => (5, 0, &[]),
        Operation::Unblock => (6, 0, &[]),
    };
    bytes.extend([operation, charge_expiries.len() as u8]);
    write_doubles(bytes, [epoch]);
    for (OwnedItem { params, .. }, limit_offset) in request.items.iter().zip(limit_offsets) {
        bytes.extend(limit_offset);
        write_doubles(
            bytes,
            [params.cost, params.demand(), params.block_for, params.timestamp_offset],
        );
    }
    write_doubles(bytes, charge_expiries.iter().copied());
    let run_end = get_next_offset(bytes);
    bytes[run_end_field].copy_from_slice(&run_end);
}

/// `unix_time` is the manual time, or else an estimate of the server's.
pub(super) fn encode<'a>(
    requests: &[&'a LimitRequest],
    unix_time: u64,
    is_manual_clock: bool,
) -> ScriptArguments<'a> {
    let runs: SmallVec<[_; 4]> = requests.chunk_by(|a, b| a.differs_only_in_keys(b)).collect();
    let mut bytes = Vec::with_capacity(256);
    bytes.extend(if is_manual_clock { unix_time as f64 } else { -1.0 }.to_le_bytes());
    write_doubles(&mut bytes, [generate_epoch()]);
    let first_run_field = bytes.len()..bytes.len() + 4;
    bytes.extend([0; 4]);

    let mut written_limits = SmallVec::<[(&Limit, [u8; 4]); 4]>::new();
    let mut limit_offsets = SmallVec::<[[u8; 4]; 4]>::new();
    for OwnedItem { limit, .. } in runs.iter().flat_map(|run| &run[0].items) {
        let written = written_limits.iter().find(|(written, _)| *written == limit).copied();
        let offset = written.map_or(get_next_offset(&bytes), |(_, offset)| offset);
        if written.is_none() {
            write_limit(&mut bytes, limit, unix_time);
            written_limits.push((limit, offset));
        }
        limit_offsets.push(offset);
    }
    let first_run = get_next_offset(&bytes);
    bytes[first_run_field].copy_from_slice(&first_run);

    let mut limit_offsets = &limit_offsets[..];
    for run in runs {
        write_run(&mut bytes, run[0], run.len(), limit_offsets);
        limit_offsets = &limit_offsets[run[0].items.len()..];
    }
    let (keys, key_indexes) = deduplicate_keys(requests);
    ScriptArguments { keys, values: std::iter::once(bytes).chain(key_indexes).collect() }
}

/// Returns the distinct keys, and each item's index among them if any key repeats.
fn deduplicate_keys<'a>(requests: &[&'a LimitRequest]) -> (Vec<&'a str>, Option<Vec<u8>>) {
    if let [request] = requests
        && let [item] = &request.items[..]
    {
        return (vec![&item.key], None);
    }
    let mut keys = Vec::with_capacity(requests.len());
    let mut key_indexes = Vec::with_capacity(requests.len() * 2);
    let mut indexes_by_key = AHashMap::with_capacity(requests.len());
    for OwnedItem { key, .. } in requests.iter().flat_map(|request| &request.items) {
        let index = *indexes_by_key.entry(key.as_str()).or_insert_with(|| {
            keys.push(key.as_str());
            keys.len() as u16
        });
        key_indexes.extend(index.to_le_bytes());
    }
    let has_repeats = keys.len() * 2 < key_indexes.len();
    (keys, has_repeats.then_some(key_indexes))
}

/// Reads the responses of a reply in order. Each method returns `None` if the reply is too short.
pub(super) struct ReplyReader<'a> {
    numbers: &'a [[u8; 8]],
    pub unix_time: u64,
}

impl<'a> ReplyReader<'a> {
    pub fn new(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Self { numbers: bytes.as_chunks().0, unix_time: 0 };
        reader.unix_time = reader.read_integer()?;
        Some(reader)
    }

    fn read_double(&mut self) -> Option<f64> {
        self.numbers.split_off_first().copied().map(f64::from_le_bytes)
    }

    fn read_integer(&mut self) -> Option<u64> {
        self.read_double().map(|number| number as u64)
    }

    pub fn read_result(&mut self, request: &LimitRequest) -> Option<ScriptResult<StoreResponses>> {
        if f64::from_le_bytes(*self.numbers.first()?) != 0.0 {
            return Some(ScriptResult::Done([self.read_fast_response(&request.items[0])?].into()));
        }
        self.read_double()?;
        Some(match self.read_integer()? {
            0 if request.is_decision() => ScriptResult::Done(
                request
                    .items
                    .iter()
                    .map(|item| self.read_slow_response(item))
                    .collect::<Option<_>>()?,
            ),
            0 => ScriptResult::Done(StoreResponses::new()),
            1 => ScriptResult::Retry,
            3 => ScriptResult::Done([StoreResponse::new(0)].into()),
            _ => ScriptResult::Failed(RedisError::UnreadableKey(request.items[0].key.clone())),
        })
    }

    fn read_fast_response(&mut self, item: &OwnedItem) -> Option<StoreResponse> {
        let now = Timestamps { monotonic: self.unix_time, unix_time: self.unix_time };
        let mut response = StoreResponse::new(0);
        for rule in item.limit.rules() {
            // A negative number converts to zero.
            let epoch_or_wait = self.read_double()?;
            response.refund_token.epoch = epoch_or_wait as u64;
            let (used, reset_after) = (self.read_integer()?, self.read_integer()?);
            let result = RuleResult { used, wait: -epoch_or_wait as u64, reset_after };
            response.add_rule_result(rule, result, now, &item.params);
        }
        Some(response)
    }

    fn read_slow_response(&mut self, item: &OwnedItem) -> Option<StoreResponse> {
        let now = Timestamps { monotonic: self.read_integer()?, unix_time: self.unix_time };
        let blocked_for = self.read_integer()?;
        let mut response = StoreResponse::new(self.read_integer()?);
        for rule in item.limit.rules() {
            let (used, wait) = (self.read_integer()?, self.read_integer()?);
            let result = RuleResult { used, wait, reset_after: self.read_integer()? };
            response.add_rule_result(rule, result, now, &item.params);
        }
        Some(response.with_block(blocked_for))
    }
}
