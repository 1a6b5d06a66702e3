//! Child processes. Each is a copy of the current test, which checks `get_child_argument` first.

use std::io::{BufRead, BufReader};
use std::process::{Child, ChildStderr, Command, Stdio};

const ARGUMENT_VARIABLE: &str = "PACELINE_TEST_CHILD";

/// `Some` in a child process.
pub fn get_child_argument() -> Option<String> {
    std::env::var(ARGUMENT_VARIABLE).ok()
}

/// Blocks a child until its parent closes its standard input.
pub fn wait_for_parent() {
    std::io::read_to_string(std::io::stdin()).unwrap();
}

/// Killed when dropped. It reports on standard error, which the test harness does not use.
pub struct ChildProcess {
    pub process: Child,
    pub reports: BufReader<ChildStderr>,
}

impl ChildProcess {
    pub fn spawn(command: &mut Command) -> Self {
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut process = command.spawn().unwrap();
        Self { reports: BufReader::new(process.stderr.take().unwrap()), process }
    }

    pub fn spawn_test(argument: &str) -> Self {
        Self::spawn_test_with(Command::new(std::env::current_exe().unwrap()), argument)
    }

    /// Runs the shell commands of `mounts`, and then the child, in a private mount namespace.
    pub fn spawn_test_with_mounts(mounts: &str, argument: &str) -> Self {
        let mut command = Command::new("unshare");
        // The test binary is opened first, since a mount may hide its directory.
        let script = format!("exec 3<\"$0\" && {mounts} && exec /proc/self/fd/3 \"$@\"");
        command.args(["--map-root-user", "--mount", "sh", "-c", &script]);
        command.arg(std::env::current_exe().unwrap()).env_remove("TMPDIR");
        Self::spawn_test_with(command, argument)
    }

    fn spawn_test_with(mut command: Command, argument: &str) -> Self {
        command.args(["--exact", "--nocapture", std::thread::current().name().unwrap()]);
        Self::spawn(command.env(ARGUMENT_VARIABLE, argument))
    }

    pub fn read_report(&mut self) -> String {
        let mut line = String::new();
        self.reports.read_line(&mut line).unwrap();
        line.trim_end().into()
    }

    pub fn send_signal(&self, signal: i32) {
        // SAFETY: no pointers. The child has not been reaped, so the pid is still its own.
        assert_eq!(unsafe { libc::kill(self.process.id() as i32, signal) }, 0);
    }

    /// Lets the child end, and returns the rest of its reports.
    #[track_caller]
    pub fn finish(mut self) -> String {
        drop(self.process.stdin.take());
        let reports = std::io::read_to_string(&mut self.reports).unwrap();
        assert!(self.process.wait().unwrap().success(), "{reports}");
        reports.trim_end().into()
    }
}

impl Drop for ChildProcess {
    fn drop(&mut self) {
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}
