//! Chooses where a pool's usage is stored. Every member must make the same choice.

use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use url::Url;

use super::identity::PoolIdentity;
use crate::error::Result;
use crate::runtime::clock::Clock;
use crate::store::backend::StoreSettings;
use crate::store::handle::Store;
use crate::store::inner::StoreInner;
use crate::store::namespace::AnyBackend;
use crate::store::registry::OpenStore;

/// Long enough that a preempted or throttled worker causes no degraded decision.
const LOCK_TIMEOUT: Duration = Duration::from_secs(1);

/// The store of a member.
pub(super) fn open_store(identity: PoolIdentity) -> Result<Store> {
    let url = format!("pool://{}", identity.supervisor_pid);
    build_store(&url, |settings| engine::join_backend(settings, identity))
}

/// The store of an observer, which does not keep the pool's `directory` in existence.
pub(super) fn open_existing_store(url: &str, directory: &Path) -> Result<Store> {
    build_store(url, |settings| engine::observe_backend(settings, directory))
}

fn build_store(
    url: &str,
    open_backend: impl FnOnce(&StoreSettings) -> Result<Arc<dyn AnyBackend>>,
) -> Result<Store> {
    let settings = StoreSettings {
        url: Url::parse(url).expect("a pool's URL has only digits, letters and a hyphen"),
        timeout: LOCK_TIMEOUT,
        clock: Clock::System,
        max_bytes: None,
        credentials: None,
    };
    let inner = StoreInner::new(url.into(), Clock::System, None, open_backend(&settings)?);
    Ok(Store { inner: OpenStore::new_unregistered(inner), prefix: "paceline".into() })
}

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod engine {
    use std::cmp::Reverse;
    use std::fs::File;
    use std::io;
    use std::path::PathBuf;

    use super::{AnyBackend, Arc, Path, PoolIdentity, Result, StoreSettings};
    use crate::store::memory::compute_default_max_bytes;
    use crate::store::pool::lifetime::join_directory;
    use crate::store::shared_memory::directory::{find_user_directory, list_roots};
    use crate::store::shared_memory::mapped::{
        C_LIBRARY, LAYOUT_VERSION, SegmentLocation, SharedMemoryBackend,
    };
    use crate::store::shared_memory::system::get_file_system_size;

    const MIN_AVAILABLE_BYTES: u64 = 1 << 20;

    /// Workers of a release with another layout get a segment of their own, and no error.
    fn get_segment_path(directory: &Path) -> PathBuf {
        directory.join(format!("segment-v{LAYOUT_VERSION}-{C_LIBRARY}"))
    }

    fn describe_pool(settings: &StoreSettings) -> String {
        format!("the shared memory of the worker pool {}", settings.url)
    }

    pub fn join_backend(
        settings: &StoreSettings,
        identity: PoolIdentity,
    ) -> Result<Arc<dyn AnyBackend>> {
        Ok(SharedMemoryBackend::new(settings, describe_pool(settings), move || {
            locate_segment(&identity)
        }))
    }

    pub fn observe_backend(
        settings: &StoreSettings,
        directory: &Path,
    ) -> Result<Arc<dyn AnyBackend>> {
        let path = get_segment_path(directory);
        let locate_segment = move || Ok(SegmentLocation { path: path.clone(), membership: None });
        Ok(SharedMemoryBackend::new(settings, describe_pool(settings), locate_segment))
    }

    /// Prefers a root that already has the pool, and then one that can hold `max_bytes`.
    fn locate_segment(identity: &PoolIdentity) -> io::Result<SegmentLocation> {
        let mut roots = list_roots();
        roots.sort_by_cached_key(|root| {
            let has_pool = find_user_directory(root)
                .is_some_and(|user_directory| user_directory.join(identity.to_string()).exists());
            let size = File::open(root).ok().and_then(|root| get_file_system_size(&root));
            // The total size is the same for every member, and the free space may not be.
            let (total_bytes, available_bytes) = size.unwrap_or((u64::MAX, u64::MAX));
            let is_full = available_bytes < MIN_AVAILABLE_BYTES;
            (!has_pool, is_full, Reverse(total_bytes.min(compute_default_max_bytes() as u64)))
        });
        let mut messages = Vec::new();
        for root in roots {
            match join_directory(&root, identity) {
                Ok((directory, membership)) => {
                    return Ok(SegmentLocation { path: get_segment_path(&directory), membership });
                }
                Err(error) => messages.push(error.to_string()),
            }
        }
        Err(io::Error::other(messages.join("; ")))
    }
}

#[cfg(not(all(target_os = "linux", target_pointer_width = "64")))]
mod engine {
    use super::{AnyBackend, Arc, Path, PoolIdentity, Result, StoreSettings};
    use crate::error::Error;
    use crate::store::pool::lifetime::join_directory;
    use crate::store::shared_memory::directory::get_temporary_root;
    use crate::store::shared_memory::open_file_fallback;

    pub fn join_backend(
        settings: &StoreSettings,
        identity: PoolIdentity,
    ) -> Result<Arc<dyn AnyBackend>> {
        let (directory, membership) = join_directory(&get_temporary_root(), &identity)
            .map_err(|error| Error::store(error.to_string()).with_source(error))?;
        // The process stays a member until it exits.
        std::mem::forget(membership);
        observe_backend(settings, &directory)
    }

    pub fn observe_backend(
        settings: &StoreSettings,
        directory: &Path,
    ) -> Result<Arc<dyn AnyBackend>> {
        open_file_fallback(settings, &directory.join("sqlite"))
    }
}
