//! Threads, connections and queues do not survive `fork`, so a child creates its own. Locks that a
//! child needs are acquired before the fork and released on both sides after it.

#![cfg_attr(not(unix), allow(dead_code))]

use std::any::Any;
use std::cell::RefCell;
use std::convert::Infallible;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Once, OnceLock};

use arc_swap::{ArcSwapOption, Guard};

static GENERATION: AtomicU64 = AtomicU64::new(1);

/// Differs between a parent and its child once [`register_fork_handlers`] has been called.
#[inline]
pub(crate) fn generation() -> u64 {
    GENERATION.load(Ordering::Relaxed)
}

/// The order in which fork hooks run, which is the lock order: code that holds the lock of one
/// stage may acquire only those of later stages.
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "some stages belong to optional features")]
pub(crate) enum ForkStage {
    /// No periodic task is running.
    RunningTask,
    Limiters,
    Stores,
    MemoryStore,
    SharedMemoryStore,
    FileStore,
    TaskQueue,
}

/// Returns the guards to hold while the process is copied.
type ForkHook = fn() -> Box<dyn Any>;

const STAGE_COUNT: usize = ForkStage::TaskQueue as usize + 1;

// Lock-free, so that a hook can be registered while any lock is held.
static HOOKS: [OnceLock<ForkHook>; STAGE_COUNT] = [const { OnceLock::new() }; STAGE_COUNT];

thread_local!(static FORK_GUARDS: RefCell<Vec<Box<dyn Any>>> = const { RefCell::new(Vec::new()) });

/// Runs `prepare` before each fork. A stage has one hook, so repeated calls do nothing.
pub(crate) fn register_fork_hook(stage: ForkStage, prepare: ForkHook) {
    register_fork_handlers();
    HOOKS[stage as usize].get_or_init(|| prepare);
}

extern "C" fn acquire_fork_guards() {
    FORK_GUARDS.set(HOOKS.iter().filter_map(OnceLock::get).map(|prepare| prepare()).collect());
}

extern "C" fn release_fork_guards() {
    FORK_GUARDS.take().into_iter().rev().for_each(drop);
}

extern "C" fn initialize_child() {
    GENERATION.fetch_add(1, Ordering::Relaxed);
    release_fork_guards();
}

pub(crate) fn register_fork_handlers() {
    static REGISTER: Once = Once::new();
    REGISTER.call_once(|| {
        // SAFETY: the handlers take no arguments and do not unwind.
        #[cfg(unix)]
        unsafe {
            libc::pthread_atfork(
                Some(acquire_fork_guards),
                Some(release_fork_guards),
                Some(initialize_child),
            );
        }
    });
}

/// A value that each process creates for itself on first use.
pub(crate) struct PerProcess<T>(ArcSwapOption<(u64, Arc<T>)>);

impl<T> Drop for PerProcess<T> {
    fn drop(&mut self) {
        // The parent is still using an inherited value's sockets, so its destructor must not run.
        std::mem::forget(self.0.swap(None).filter(|value| value.0 != generation()));
    }
}

impl<T> Default for PerProcess<T> {
    fn default() -> Self {
        Self::new()
    }
}

impl<T> PerProcess<T> {
    pub const fn new() -> Self {
        Self(ArcSwapOption::const_empty())
    }

    /// This process's value, if it has been created.
    pub fn current(&self) -> Option<Arc<T>> {
        self.with_current(Arc::clone)
    }

    /// Like [`current`](Self::current), without contention on the reference count.
    #[inline]
    pub fn with_current<R>(&self, visit: impl FnOnce(&Arc<T>) -> R) -> Option<R> {
        self.0.load().as_ref().filter(|value| value.0 == generation()).map(|value| visit(&value.1))
    }

    /// `create` may run on several threads at once; one result is kept.
    pub fn get(&self, create: impl Fn() -> T) -> Arc<T> {
        let Ok(value) = self.try_get(|| Ok::<_, Infallible>(create()));
        value
    }

    pub fn try_get<E>(&self, create: impl Fn() -> Result<T, E>) -> Result<Arc<T>, E> {
        loop {
            let loaded = self.0.load();
            match &*loaded {
                Some(current) if current.0 == generation() => return Ok(current.1.clone()),
                _ => register_fork_handlers(),
            }
            let created = Arc::new((generation(), Arc::new(create()?)));
            let replaced = Guard::into_inner(self.0.compare_and_swap(&loaded, Some(created)));
            if replaced.as_ref().is_some_and(|old| old.0 != generation()) {
                // The parent's value may hold locks and sockets that the child must not release.
                std::mem::forget(replaced);
            }
        }
    }
}
