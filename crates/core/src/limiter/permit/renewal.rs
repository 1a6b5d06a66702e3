//! The thread that renews slots, so that a long job or a blocked event loop keeps its own.

use std::sync::Arc;
use std::time::{Duration, Instant};

use ahash::AHashMap;
use futures_lite::future::{block_on, or, pending};
use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;

use super::slot::Slot;
use crate::runtime::clock::Timer;
use crate::runtime::fork::PerProcess;
use crate::runtime::log::{Level, log};

const SCAN_INTERVAL: Duration = Duration::from_millis(20);
/// The thread ends after this many scans in a row have found no slot.
const MAX_IDLE_SCANS: u32 = 100;

#[derive(Default)]
struct HeldSlots {
    /// By address.
    slots: AHashMap<usize, Arc<Slot>>,
    has_thread: bool,
}

static HELD_SLOTS: PerProcess<Mutex<HeldSlots>> = PerProcess::new();

pub(super) fn start_renewing(slot: &Arc<Slot>) {
    let shared = HELD_SLOTS.get(Mutex::default);
    let mut held = shared.lock();
    held.slots.insert(Arc::as_ptr(slot).addr(), slot.clone());
    if !std::mem::replace(&mut held.has_thread, true) {
        drop(held);
        let (builder, held) =
            (std::thread::Builder::new().name("paceline-permits".into()), shared.clone());
        if let Err(error) = builder.spawn(move || block_on(renew_slots(&held))) {
            shared.lock().has_thread = false;
            log(Level::Warning, &format!("cannot start the thread that renews permits: {error}"));
        }
    }
}

pub(super) fn stop_renewing(slot: &Arc<Slot>) {
    HELD_SLOTS.with_current(|held| held.lock().slots.remove(&Arc::as_ptr(slot).addr()));
}

/// Renewals run concurrently, so a store that times out delays only its own slots.
async fn renew_slots(held: &Mutex<HeldSlots>) {
    let (mut renewals, mut idle_scan_count) = (FuturesUnordered::new(), 0);
    loop {
        let slots: Vec<_> = {
            let mut held = held.lock();
            idle_scan_count =
                if held.slots.is_empty() && renewals.is_empty() { idle_scan_count + 1 } else { 0 };
            if idle_scan_count == MAX_IDLE_SCANS {
                *held = HeldSlots::default();
                return;
            }
            held.slots.values().cloned().collect()
        };
        let now = Instant::now();
        renewals.extend(slots.into_iter().filter(|slot| slot.claim_renewal(now)).map(Slot::renew));
        let poll_renewals = async {
            while renewals.next().await.is_some() {}
            pending().await
        };
        or(poll_renewals, Timer::at(now + SCAN_INTERVAL)).await;
    }
}
