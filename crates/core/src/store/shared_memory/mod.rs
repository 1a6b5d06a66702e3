//! `shm://NAME`: the store for one user's processes on one host. It is a shared mapping where the
//! system has robust process-shared mutexes, and otherwise a file store in a private directory.

#![cfg_attr(
    not(feature = "bindings"),
    allow(dead_code, unused_imports, reason = "pools use the rest")
)]

pub(super) mod directory;
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
pub(super) mod mapped;
#[cfg(unix)]
pub(super) mod system;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use url::Url;

use super::backend::StoreSettings;
use super::file::SqliteBackend;
use super::namespace::AnyBackend;
use crate::error::{Error, Result, quote_truncated};

const MAX_NAME_BYTES: usize = 100;
/// Starts the name of a store's file, or of its directory in the fallback.
pub(super) const STORE_FILE_PREFIX: &str = "store-";

/// The parts of a `shm://` URL.
struct ShmUrl {
    name: String,
    /// Replaces `/dev/shm` or the temporary directory.
    directory: Option<PathBuf>,
    uses_file_engine: bool,
}

impl ShmUrl {
    fn parse(url: &Url) -> Result<Self> {
        let name = &url[url::Position::BeforeUsername..url::Position::AfterPath];
        let is_name_byte = |byte: u8| byte.is_ascii_alphanumeric() || b"._-".contains(&byte);
        if name.is_empty() || name.len() > MAX_NAME_BYTES || !name.bytes().all(is_name_byte) {
            return Err(Error::config(format!(
                "the name in shm://NAME must be 1 to {MAX_NAME_BYTES} ASCII letters, digits, \
                 \".\", \"_\" or \"-\", such as shm://app"
            )));
        }
        if url.scheme() != "shm" || url.fragment().is_some() {
            return Err(Error::config("a shared memory store URL has the form shm://NAME"));
        }
        let mut parsed = Self { name: name.into(), directory: None, uses_file_engine: false };
        for (option, value) in url.query_pairs() {
            match (&*option, &*value) {
                ("directory", path) if Path::new(path).is_absolute() => {
                    parsed.directory = Some(path.into());
                }
                ("engine", "file") => parsed.uses_file_engine = true,
                _ => {
                    return Err(Error::config(format!(
                        "the options of a shm:// URL are directory=/absolute/path and \
                         engine=file, got {}",
                        quote_truncated(&format!("{option}={value}"))
                    )));
                }
            }
        }
        Ok(parsed)
    }
}

pub(super) fn open_backend(settings: &StoreSettings) -> Result<Arc<dyn AnyBackend>> {
    let ShmUrl { name, directory, uses_file_engine } = ShmUrl::parse(&settings.url)?;
    let file_name = format!("{STORE_FILE_PREFIX}{name}");
    #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
    if !uses_file_engine
        && let Some(root) = directory.clone().or_else(directory::find_shared_memory_root)
    {
        let locate_segment = move || {
            let path = directory::create_user_directory(&root)?.join(&file_name);
            Ok(mapped::SegmentLocation { path, membership: None })
        };
        let description = format!("the shared memory store shm://{name}");
        return Ok(mapped::SharedMemoryBackend::new(settings, description, locate_segment));
    }
    let _ = uses_file_engine;
    let root = directory.unwrap_or_else(directory::get_temporary_root);
    let user_directory = directory::create_user_directory(&root).map_err(|error| {
        Error::store(format!("the shared memory store shm://{name} failed: {error}"))
            .with_source(error)
    })?;
    open_file_fallback(settings, &user_directory.join(format!("{file_name}.sqlite")))
}

/// Opens the file store in `directory`, whose parent is private.
pub(super) fn open_file_fallback(
    settings: &StoreSettings,
    directory: &Path,
) -> Result<Arc<dyn AnyBackend>> {
    let url = Url::from_file_path(directory).map_err(|()| {
        Error::config(format!("the temporary directory must be absolute, got {directory:?}"))
    })?;
    Ok(SqliteBackend::open(&StoreSettings { url, ..settings.clone() })?)
}
