//! The default `max_bytes`, derived from the memory limit of the process.

use std::fs::read_to_string;
use std::path::Path;

use crate::store::backend::DEFAULT_MAX_BYTES;

/// A quarter of the process's memory limit, and at most [`DEFAULT_MAX_BYTES`].
pub(crate) fn compute_default_max_bytes() -> usize {
    let membership = read_to_string("/proc/self/cgroup").unwrap_or_default();
    let cgroup_limit = read_cgroup_limit(Path::new("/sys/fs/cgroup"), &membership);
    let limits = cgroup_limit.into_iter().chain(read_resource_limit());
    limits.map(|limit| limit / 4).fold(DEFAULT_MAX_BYTES as u64, u64::min) as usize
}

/// The lowest limit of the cgroups in `membership` (the text of `/proc/self/cgroup`) and their
/// ancestors. A container may have its own cgroup mounted at `root`, which is the last ancestor.
fn read_cgroup_limit(root: &Path, membership: &str) -> Option<u64> {
    let read_lowest_limit = |line: &str| {
        let (controllers, cgroup) = line.split_once(':')?.1.split_once(":/")?;
        let (mount, file_name) = match controllers {
            "" => (root.to_owned(), "memory.max"),
            "memory" => (root.join("memory"), "memory.limit_in_bytes"),
            _ => return None,
        };
        let read_limit = |cgroup: &Path| {
            read_to_string(mount.join(cgroup).join(file_name)).ok()?.trim().parse::<u64>().ok()
        };
        Path::new(cgroup).ancestors().filter_map(read_limit).min()
    };
    membership.lines().filter_map(read_lowest_limit).min()
}

/// The lower of the soft limits on address space and data.
#[cfg(unix)]
#[allow(clippy::unnecessary_cast, reason = "rlim_t differs between platforms")]
fn read_resource_limit() -> Option<u64> {
    let read_limit = |resource| {
        let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
        // SAFETY: `limit` is valid for writes.
        let status = unsafe { libc::getrlimit(resource, &mut limit) };
        (status == 0 && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur as u64)
    };
    [libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().filter_map(read_limit).min()
}

#[cfg(not(unix))]
fn read_resource_limit() -> Option<u64> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn read_cgroup_limit_returns_lowest_limit_of_ancestors() {
        let root = tempfile::tempdir().unwrap();
        let write_file = |path: &str, text: &str| {
            let path = root.path().join(path);
            std::fs::create_dir_all(path.parent().unwrap()).unwrap();
            std::fs::write(path, text).unwrap();
        };
        let read_limit = |membership| read_cgroup_limit(root.path(), membership);
        write_file("system.slice/app.service/memory.max", "max\n");
        assert_eq!(read_limit("0::/system.slice/app.service\n"), None);
        write_file("system.slice/memory.max", "400000000\n");
        write_file("memory.max", "900000000\n");
        assert_eq!(read_limit("0::/system.slice/app.service\n"), Some(400_000_000));
        assert_eq!(read_limit("0::/\n"), Some(900_000_000));
        write_file("memory/memory.limit_in_bytes", "300000000\n");
        assert_eq!(read_limit("5:cpu,cpuacct:/\n4:memory:/docker/1f2e\n"), Some(300_000_000));
        assert_eq!(read_limit(""), None);
    }
}
