//! A pool's directory exists until its supervisor has ended and no process uses it.
//!
//! Each process that uses the directory holds its FIFO open for writing, which the kernel undoes
//! however the process ends. The supervisor may never load Paceline, and workers often end by a
//! signal, so no exit handler can remove the directory: a detached shell does.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use super::identity::{PoolIdentity, SupervisorStatus};
use crate::store::shared_memory::directory::{
    create_private_directory, create_user_directory, find_user_directory, list_roots,
};

/// How long after a process last joined it a pool is kept, if it has no members and its
/// supervisor cannot be observed.
const UNKNOWN_POOL_TTL: Duration = Duration::from_secs(24 * 3600);

/// Creates or joins the pool's directory under `root`. Returns it, and the handle that marks this
/// process and its forked children as members.
pub(super) fn join_directory(
    root: &Path,
    identity: &PoolIdentity,
) -> io::Result<(PathBuf, Option<File>)> {
    let directory = create_user_directory(root)?.join(identity.to_string());
    create_private_directory(&directory)?;
    let _ = File::open(&directory).and_then(|handle| handle.set_modified(SystemTime::now()));
    #[cfg(unix)]
    let membership = Some(fifo::join(&directory, identity.supervisor_pid)?);
    #[cfg(not(unix))]
    let membership = None;
    Ok((directory, membership))
}

/// The pool directories of the effective user.
pub(super) fn list_pool_directories() -> Vec<(PoolIdentity, PathBuf)> {
    let user_directories = list_roots().into_iter().filter_map(|root| find_user_directory(&root));
    let entries = user_directories.flat_map(fs::read_dir).flatten().flatten();
    entries
        .filter_map(|entry| Some((PoolIdentity::parse(entry.file_name().to_str()?)?, entry.path())))
        .collect()
}

pub(super) fn has_pool_ended(identity: &PoolIdentity, directory: &Path) -> bool {
    let is_supervised = match identity.get_supervisor_status() {
        SupervisorStatus::Running => true,
        SupervisorStatus::Ended => false,
        SupervisorStatus::Unknown => {
            let joined_at = fs::metadata(directory).and_then(|metadata| metadata.modified());
            joined_at.is_ok_and(|time| time.elapsed().unwrap_or_default() < UNKNOWN_POOL_TTL)
        }
    };
    #[cfg(unix)]
    let is_supervised = is_supervised || fifo::has_members(directory);
    !is_supervised
}

/// Removes the storage of this user's worker pools that were killed before they could remove it.
pub fn remove_ended_pools() {
    for (identity, directory) in list_pool_directories() {
        if has_pool_ended(&identity, &directory) {
            // Another process may be removing it too.
            let _ = fs::remove_dir_all(directory);
        }
    }
}

#[cfg(unix)]
mod fifo {
    use std::fs::{self, File, OpenOptions};
    use std::io::{self, Read};
    use std::os::unix::fs::OpenOptionsExt;
    use std::path::Path;

    use crate::store::shared_memory::directory::add_path_context;
    use crate::store::shared_memory::system;

    const FIFO_NAME: &str = "members";

    /// Arguments: the directory and the supervisor's pid. `read` blocks while the FIFO has a
    /// writer, so the script polls only while the supervisor has no workers. It ignores the signals
    /// that a service manager sends to all of a service's processes.
    const CLEANUP_SCRIPT: &str = r#"
cd / && exec 0</dev/null 1>/dev/null 2>&1 3<"$1/members" || exit 0
trap '' HUP INT QUIT TERM
PATH=/usr/bin:/bin
{
  while read -r line <&3; [ -d "$1" ] && { [ -d "/proc/$2" ] || kill -0 "$2"; }; do
    sleep 1 || exit
  done
  rm -rf "$1"
} &
"#;

    fn open_fifo(directory: &Path, is_member: bool) -> io::Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).write(is_member).custom_flags(libc::O_NONBLOCK | libc::O_NOFOLLOW);
        options.open(directory.join(FIFO_NAME))
    }

    pub fn join(directory: &Path, supervisor_pid: u32) -> io::Result<File> {
        let path = directory.join(FIFO_NAME);
        let is_first_member = match system::create_fifo(&path) {
            Ok(()) => true,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => false,
            Err(error) => return Err(add_path_context(error, "create", &path)),
        };
        let membership =
            open_fifo(directory, true).map_err(|error| add_path_context(error, "open", &path))?;
        // The end of process 1 kills every other process of its container.
        if is_first_member && supervisor_pid > 1 {
            // Where there is no shell, the next process calls `remove_ended_pools`.
            let _ = start_cleanup_process(directory, supervisor_pid);
        }
        Ok(membership)
    }

    fn start_cleanup_process(directory: &Path, supervisor_pid: u32) -> io::Result<()> {
        // It must not keep the server's listening sockets open.
        let descriptors: Vec<_> = fs::read_dir("/dev/fd")?
            .filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok())
            .filter(|&descriptor| descriptor > 2)
            .collect();
        let pid = supervisor_pid.to_string();
        let command = ["/bin/sh", "-c", CLEANUP_SCRIPT, "paceline-pool-cleanup"].map(Path::new);
        system::run_program(&[&command[..], &[directory, Path::new(&pid)]].concat(), &descriptors)
    }

    /// A FIFO with no writer reads as empty; one with a writer would block.
    pub fn has_members(directory: &Path) -> bool {
        match open_fifo(directory, false).and_then(|mut fifo| fifo.read(&mut [0])) {
            Ok(byte_count) => byte_count > 0,
            Err(error) => error.kind() != io::ErrorKind::NotFound,
        }
    }
}
