//! What distinguishes one worker pool from every other, now and later.

use std::fmt;

/// A pid is reused, and is meaningful only in its namespace, so the supervisor is identified by
/// all three fields. One that the system does not provide is 0.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct PoolIdentity {
    pub supervisor_pid: u32,
    /// In clock ticks since boot.
    start_time: u64,
    /// A digest of the boot id and the pid namespace.
    pid_scope: u64,
    label_digest: u64,
}

#[derive(Debug, PartialEq)]
pub(super) enum SupervisorStatus {
    Running,
    Ended,
    /// It belongs to another pid namespace or boot, or the system cannot tell.
    Unknown,
}

fn compute_digest(text: &str) -> u64 {
    u64::from_le_bytes(blake2b_simd::blake2b(text.as_bytes()).as_array().as_chunks().0[0])
}

/// Returns the state and start time, which are fields 3 and 22 of `/proc/PID/stat`.
fn read_process_status(pid: u32) -> Option<(String, u64)> {
    let status = std::fs::read(format!("/proc/{pid}/stat")).ok()?;
    // Field 2 is the command name in parentheses, and may contain any byte.
    let mut fields =
        str::from_utf8(status.rsplit(|&byte| byte == b')').next()?).ok()?.split_whitespace();
    Some((fields.next()?.into(), fields.nth(18)?.parse().ok()?))
}

fn get_pid_scope() -> u64 {
    let boot_id = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    let pid_namespace = std::fs::read_link("/proc/self/ns/pid").unwrap_or_default();
    compute_digest(&format!("{boot_id}{}", pid_namespace.display()))
}

impl PoolIdentity {
    pub fn new(supervisor_pid: u32, label: &str) -> Self {
        Self {
            supervisor_pid,
            start_time: read_process_status(supervisor_pid).map_or(0, |status| status.1),
            pid_scope: get_pid_scope(),
            label_digest: compute_digest(label),
        }
    }

    /// The inverse of `to_string`. Later releases must keep this format, to remove our pools.
    pub fn parse(text: &str) -> Option<Self> {
        let ["pool", pid, start_time, pid_scope, label_digest] =
            text.split('-').collect::<Vec<_>>()[..]
        else {
            return None;
        };
        Some(Self {
            supervisor_pid: pid.parse().ok()?,
            start_time: start_time.parse().ok()?,
            pid_scope: u64::from_str_radix(pid_scope, 16).ok()?,
            label_digest: u64::from_str_radix(label_digest, 16).ok()?,
        })
    }

    pub fn get_digest(&self) -> u64 {
        compute_digest(&self.to_string())
    }

    pub fn get_supervisor_status(&self) -> SupervisorStatus {
        if self.pid_scope != get_pid_scope() {
            return SupervisorStatus::Unknown;
        }
        match read_process_status(self.supervisor_pid) {
            Some((state, start_time))
                if state != "Z" && [0, start_time].contains(&self.start_time) =>
            {
                SupervisorStatus::Running
            }
            Some(_) => SupervisorStatus::Ended,
            // There is no `/proc`, or it hides the processes of other users.
            #[cfg(unix)]
            None => {
                match crate::store::shared_memory::system::is_process_alive(self.supervisor_pid) {
                    true => SupervisorStatus::Running,
                    false => SupervisorStatus::Ended,
                }
            }
            #[cfg(not(unix))]
            None => SupervisorStatus::Unknown,
        }
    }
}

impl fmt::Display for PoolIdentity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { supervisor_pid, start_time, pid_scope, label_digest } = self;
        write!(f, "pool-{supervisor_pid}-{start_time}-{pid_scope:016x}-{label_digest:016x}")
    }
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use super::*;

    #[test]
    fn supervisor_status_detects_pid_reuse_and_other_namespaces() {
        let identity = PoolIdentity::new(std::process::id(), "app");
        assert_eq!(PoolIdentity::parse(&identity.to_string()), Some(identity));
        assert_eq!(identity.get_supervisor_status(), SupervisorStatus::Running);
        let earlier_process = PoolIdentity { start_time: identity.start_time - 1, ..identity };
        assert_eq!(earlier_process.get_supervisor_status(), SupervisorStatus::Ended);
        let other_container = PoolIdentity { pid_scope: !identity.pid_scope, ..identity };
        assert_eq!(other_container.get_supervisor_status(), SupervisorStatus::Unknown);
    }
}
