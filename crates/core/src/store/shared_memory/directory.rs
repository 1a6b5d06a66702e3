//! Each user's private directory under `/dev/shm` or a temporary directory.

use std::fs::{self, DirBuilder, Metadata};
use std::io;
use std::path::{Path, PathBuf};

#[cfg(unix)]
use super::system;

pub(in crate::store) const SHARED_MEMORY_ROOT: &str = "/dev/shm";

/// `/dev/shm`, if this user can create files in it.
#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
pub(in crate::store) fn find_shared_memory_root() -> Option<PathBuf> {
    system::is_writable(Path::new(SHARED_MEMORY_ROOT)).then(|| SHARED_MEMORY_ROOT.into())
}

/// Prefers `/tmp` to `TMPDIR`, which can differ between one user's processes.
pub(in crate::store) fn get_temporary_root() -> PathBuf {
    #[cfg(unix)]
    if system::is_writable(Path::new("/tmp")) {
        return "/tmp".into();
    }
    std::env::temp_dir()
}

/// Every directory that may hold a user directory, in order of preference.
pub(in crate::store) fn list_roots() -> Vec<PathBuf> {
    let mut roots = vec![SHARED_MEMORY_ROOT.into(), get_temporary_root(), std::env::temp_dir()];
    roots.dedup();
    roots.retain(|root: &PathBuf| root.is_absolute());
    roots
}

fn get_user_directory(root: &Path) -> PathBuf {
    // Other systems give each user a temporary directory of their own.
    #[cfg(not(unix))]
    return root.join("paceline");
    #[cfg(unix)]
    root.join(format!("paceline-{}", system::get_user_id()))
}

/// The effective user's directory under `root`, if it exists and is private.
pub(in crate::store) fn find_user_directory(root: &Path) -> Option<PathBuf> {
    let directory = get_user_directory(root);
    check_private_directory(&directory).is_ok().then_some(directory)
}

/// Creates the effective user's directory under `root`, or verifies the existing one.
pub(in crate::store) fn create_user_directory(root: &Path) -> io::Result<PathBuf> {
    let directory = get_user_directory(root);
    create_private_directory(&directory)?;
    Ok(directory)
}

pub(in crate::store) fn create_private_directory(directory: &Path) -> io::Result<()> {
    let mut builder = DirBuilder::new();
    #[cfg(unix)]
    std::os::unix::fs::DirBuilderExt::mode(&mut builder, 0o700);
    match builder.recursive(false).create(directory) {
        Err(error) if error.kind() != io::ErrorKind::AlreadyExists => {
            Err(add_path_context(error, "create", directory))
        }
        _ => check_private_directory(directory),
    }
}

fn check_private_directory(directory: &Path) -> io::Result<()> {
    let metadata = fs::symlink_metadata(directory)
        .map_err(|error| add_path_context(error, "inspect", directory))?;
    if !metadata.is_dir() {
        let file_type = if metadata.is_symlink() { "a symbolic link" } else { "a file" };
        return Err(io::Error::other(format!(
            "{directory:?} must be a directory, but is {file_type}: remove it"
        )));
    }
    check_private(directory, &metadata)
}

/// Fails unless `path` belongs to the effective user and grants nothing to anyone else.
#[cfg(unix)]
pub(in crate::store) fn check_private(path: &Path, metadata: &Metadata) -> io::Result<()> {
    use std::os::unix::fs::MetadataExt;

    let (owner, user_id, mode) = (metadata.uid(), system::get_user_id(), metadata.mode() & 0o777);
    let message = if owner != user_id {
        format!("{path:?} belongs to user {owner}, not to this process's user {user_id}: remove it")
    } else if mode & 0o077 != 0 {
        format!("{path:?} must be accessible to its owner only, but has mode {mode:03o}")
    } else {
        return Ok(());
    };
    Err(io::Error::new(io::ErrorKind::PermissionDenied, message))
}

#[cfg(not(unix))]
fn check_private(_path: &Path, _metadata: &Metadata) -> io::Result<()> {
    Ok(())
}

/// Prefixes `error` with the `action` that failed on `path`.
pub(in crate::store) fn add_path_context(error: io::Error, action: &str, path: &Path) -> io::Error {
    io::Error::new(error.kind(), format!("cannot {action} {path:?}: {error}"))
}
