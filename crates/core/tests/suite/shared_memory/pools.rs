//! Pool storage, with a supervisor that never loads Paceline.

use std::fs;
use std::net::TcpListener;
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use paceline::bindings::{
    get_pool_id, get_pool_store, join_pool, remove_ended_pools, replace_pool,
};
use paceline::{ErrorKind, Limiter};

use super::child::{ChildProcess, get_child_argument, wait_for_parent};
use super::get_user_id;
use crate::support::{assert_error, wait_until};

fn start_supervisor() -> ChildProcess {
    ChildProcess::spawn(&mut Command::new("cat"))
}

fn build_pool_limiter() -> Limiter {
    Limiter::builder("5/hour").name("api").store(get_pool_store().unwrap()).build().unwrap()
}

fn count_admitted(call_count: usize) -> usize {
    let limiter = build_pool_limiter();
    (0..call_count).filter(|_| limiter.try_acquire("k").unwrap().allowed()).count()
}

fn find_pool_directory() -> PathBuf {
    let name = format!("paceline-{}/{}", get_user_id(), get_pool_id().unwrap());
    ["/dev/shm", "/tmp"]
        .map(|root| Path::new(root).join(&name))
        .into_iter()
        .find(|path| path.exists())
        .unwrap()
}

/// In a child: makes three calls, reports the admitted count and the directory, and waits.
fn run_worker() -> bool {
    let Some(argument) = get_child_argument() else { return false };
    let (supervisor_pid, label) = argument.split_once(' ').unwrap();
    join_pool(supervisor_pid.parse().unwrap(), label);
    eprintln!("{}\n{}", count_admitted(3), find_pool_directory().display());
    wait_for_parent();
    true
}

/// Returns the worker, its admitted count and the pool's directory.
fn start_worker(supervisor_pid: u32, label: &str) -> (ChildProcess, u32, PathBuf) {
    let mut worker = ChildProcess::spawn_test(&format!("{supervisor_pid} {label}"));
    let (admitted_count, directory) = (worker.read_report(), worker.read_report());
    (worker, admitted_count.parse().expect(&directory), directory.into())
}

/// The process that this test's worker started to remove `directory`.
fn find_cleanup_pid(directory: &Path) -> Option<i32> {
    fs::read_dir("/proc").unwrap().find_map(|entry| {
        let entry = entry.ok()?;
        let command_line = fs::read_to_string(entry.path().join("cmdline")).ok()?;
        let is_cleanup = command_line.contains(&format!("pool-cleanup\0{}\0", directory.display()));
        entry.file_name().to_str()?.parse().ok().filter(|_| is_cleanup)
    })
}

#[test]
fn usage_is_shared_within_a_pool_until_its_supervisor_ends() {
    if run_worker() {
        return;
    }
    let supervisors = [start_supervisor(), start_supervisor()];
    let [first_pid, second_pid] = [0, 1].map(|index| supervisors[index].process.id());
    // Each worker is killed before the next starts.
    let pools =
        [(first_pid, "a"), (first_pid, "a"), (first_pid, "b"), (second_pid, "a"), (first_pid, "a")];
    let results = pools.map(|(supervisor_pid, label)| {
        let (_, admitted_count, directory) = start_worker(supervisor_pid, label);
        remove_ended_pools();
        (admitted_count, directory)
    });
    assert_eq!(results.each_ref().map(|result| result.0), [3, 2, 3, 3, 0]);
    drop(supervisors);
    wait_until("the cleanup processes have removed the storage and ended", || {
        results
            .iter()
            .all(|(_, directory)| !directory.exists() && find_cleanup_pid(directory).is_none())
    });
}

#[test]
fn killed_pool_is_removed_by_the_next_process_once_it_has_no_workers() {
    if run_worker() {
        return;
    }
    let supervisor = start_supervisor();
    let supervisor_pid = supervisor.process.id();
    let (worker, _, directory) = start_worker(supervisor_pid, "");
    // SAFETY: no pointers.
    assert_eq!(unsafe { libc::kill(find_cleanup_pid(&directory).unwrap(), libc::SIGKILL) }, 0);
    drop(supervisor);
    remove_ended_pools();
    assert!(directory.exists(), "an orphaned worker still uses it");
    drop(worker);
    remove_ended_pools();
    assert!(!directory.exists());
}

#[test]
fn cleanup_process_inherits_no_listening_socket() {
    if get_child_argument().is_none() {
        return drop(ChildProcess::spawn_test("").finish());
    }
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    // SAFETY: no pointers. Servers make their sockets inheritable, for their workers.
    assert_eq!(unsafe { libc::fcntl(listener.as_raw_fd(), libc::F_SETFD, 0) }, 0);
    join_pool(std::process::id(), "");
    assert_eq!(count_admitted(1), 1);
    assert!(find_cleanup_pid(&find_pool_directory()).is_some());
    let address = listener.local_addr().unwrap();
    drop(listener);
    TcpListener::bind(address).unwrap();
}

#[test]
fn first_join_wins_unless_the_pool_is_replaced() {
    if get_child_argument().is_none() {
        return drop(ChildProcess::spawn_test("").finish());
    }
    assert!(get_pool_store().is_none() && get_pool_id().is_none());
    join_pool(std::process::id(), "outer");
    assert_eq!(count_admitted(3), 3);
    join_pool(std::process::id(), "inner");
    assert_eq!(count_admitted(3), 2);
    replace_pool(std::process::id(), "inner");
    assert_eq!(count_admitted(3), 3);
}

#[test]
fn pool_grows_after_a_worker_loses_access_to_its_directory() {
    if get_child_argument().is_none() {
        let directory = PathBuf::from(ChildProcess::spawn_test("").finish());
        let _ = fs::set_permissions(&directory, fs::Permissions::from_mode(0o700));
        return wait_until("the storage is removed", || {
            (remove_ended_pools(), !directory.exists()).1
        });
    }
    join_pool(std::process::id(), "");
    assert_eq!(count_admitted(3), 3);
    eprintln!("{}", find_pool_directory().display());
    fs::set_permissions(find_pool_directory(), fs::Permissions::from_mode(0o000)).unwrap();
    // SAFETY: no pointers. Only root can change its user, and only root needs to.
    unsafe { libc::setuid(65534) };
    assert_ne!(get_user_id(), 0);
    let limiter = build_pool_limiter();
    assert!((0..5000).all(|key| limiter.try_acquire(key).unwrap().allowed()));
    assert_eq!(count_admitted(3), 2);
}

#[test]
fn pool_uses_the_temporary_directory_if_dev_shm_is_small_or_unusable() {
    if get_child_argument().is_some() {
        join_pool(std::process::id(), "");
        let limiter = build_pool_limiter();
        assert!((0..10_000).all(|key| limiter.try_acquire(key).unwrap().allowed()));
        return assert!(get_pool_store().unwrap().used_bytes() > Some(1 << 20));
    }
    let planted_directory = "mount -t tmpfs tmpfs /dev/shm && mkdir -m 777 /dev/shm/paceline-0";
    for mounts in ["mount -t tmpfs -o size=1m tmpfs /dev/shm", planted_directory] {
        let mounts = format!("{mounts} && mount -t tmpfs -o size=64m tmpfs /tmp");
        ChildProcess::spawn_test_with_mounts(&mounts, "").finish();
    }
}

#[test]
fn pool_gives_a_store_error_if_nothing_can_be_mapped() {
    if get_child_argument().is_some() {
        join_pool(std::process::id(), "");
        return assert_error(build_pool_limiter().try_acquire("k"), ErrorKind::Store, "Read-only");
    }
    let mounts = "mount -t tmpfs -o ro tmpfs /dev/shm && mount -t tmpfs -o ro tmpfs /tmp";
    ChildProcess::spawn_test_with_mounts(mounts, "").finish();
}
