//! Finds this user's shared memory stores and worker pools, for the `paceline` command.

use std::fs;
use std::path::{Path, PathBuf};

use super::identity::PoolIdentity;
use super::lifetime::{has_pool_ended, list_pool_directories};
use super::storage;
use crate::error::{Error, Result};
use crate::store::handle::Store;
use crate::store::shared_memory::STORE_FILE_PREFIX;
use crate::store::shared_memory::directory::{find_user_directory, list_roots};

/// A `shm://` store or a worker pool on this host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LocalStore {
    /// `shm://NAME`, or `pool://PID` for [`open_pool_store`].
    pub url: String,
    /// Its file or directory.
    pub path: PathBuf,
    /// The memory or disk space that it takes.
    pub allocated_bytes: u64,
    /// The process that runs a pool.
    pub supervisor_pid: Option<u32>,
}

fn measure_path(path: &Path) -> u64 {
    match fs::symlink_metadata(path) {
        Ok(metadata) if metadata.is_dir() => fs::read_dir(path)
            .into_iter()
            .flatten()
            .flatten()
            .map(|entry| measure_path(&entry.path()))
            .sum(),
        #[cfg(unix)]
        Ok(metadata) => std::os::unix::fs::MetadataExt::blocks(&metadata) * 512,
        #[cfg(not(unix))]
        Ok(metadata) => metadata.len(),
        Err(_) => 0,
    }
}

/// Each live pool, with its URL. That is the supervisor's pid, with a suffix where it has several.
fn list_pools() -> Vec<(String, PoolIdentity, PathBuf)> {
    let mut pools = list_pool_directories();
    pools.retain(|(identity, directory)| !has_pool_ended(identity, directory));
    let format_url = |identity: &PoolIdentity| {
        let pid = identity.supervisor_pid;
        match pools.iter().filter(|pool| pool.0.supervisor_pid == pid).count() {
            1 => format!("pool://{pid}"),
            _ => format!("pool://{pid}-{:06x}", identity.get_digest() >> 40),
        }
    };
    pools.iter().map(|(identity, path)| (format_url(identity), *identity, path.clone())).collect()
}

/// The effective user's stores in the default directories, sorted by URL.
pub fn list_local_stores() -> Vec<LocalStore> {
    let user_directories = list_roots().into_iter().filter_map(|root| find_user_directory(&root));
    let entries = user_directories.flat_map(fs::read_dir).flatten().flatten();
    let stores = entries.filter_map(|entry| {
        let file_name = entry.file_name().into_string().ok()?;
        let name = file_name.strip_prefix(STORE_FILE_PREFIX)?;
        let url = match name.strip_suffix(".sqlite").filter(|_| entry.path().is_dir()) {
            Some(name) => format!("shm://{name}?engine=file"),
            None => format!("shm://{name}"),
        };
        Some((url, entry.path(), None))
    });
    let pools =
        list_pools().into_iter().map(|(url, pool, path)| (url, path, Some(pool.supervisor_pid)));
    let mut stores: Vec<_> = (stores.chain(pools))
        .map(|(url, path, supervisor_pid)| LocalStore {
            url,
            allocated_bytes: measure_path(&path),
            path,
            supervisor_pid,
        })
        .collect();
    stores.sort_by(|a, b| a.url.cmp(&b.url));
    stores
}

/// Opens a pool that [`list_local_stores`] returned, without becoming one of its members.
pub fn open_pool_store(url: &str) -> Result<Store> {
    let pools = list_pools();
    match pools.iter().find(|pool| pool.0 == url) {
        Some((url, _, directory)) => storage::open_existing_store(url, directory),
        None => Err(Error::config(format!(
            "this user has no worker pool {url:?}: the live ones are {:?}",
            Vec::from_iter(pools.iter().map(|pool| &pool.0))
        ))),
    }
}
