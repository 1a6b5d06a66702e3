//! Detects edits by polling the path, which follows renames and symlink swaps on any file system.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use super::document::{Source, read_bytes};
use super::state::PolicyState;
use crate::Result;
use crate::runtime::log::{Level, log};
use crate::runtime::scheduler;

const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Differs between any two versions of a file. All `None` while there is no file.
#[derive(Clone, Copy, Default, PartialEq)]
struct FileFingerprint {
    modified_at_and_length: Option<(SystemTime, u64)>,
    /// Detects a replacement with the same length and modification time.
    inode_and_ctime: Option<(u64, i64, i64)>,
}

impl FileFingerprint {
    fn read(path: &Path) -> Self {
        let Ok(metadata) = fs::metadata(path) else { return Self::default() };
        #[cfg(unix)]
        let inode_and_ctime = {
            use std::os::unix::fs::MetadataExt;
            Some((metadata.ino(), metadata.ctime(), metadata.ctime_nsec()))
        };
        #[cfg(not(unix))]
        let inode_and_ctime = None;
        let modified_at_and_length = metadata.modified().ok().map(|time| (time, metadata.len()));
        Self { modified_at_and_length, inode_and_ctime }
    }
}

struct PolicyWatcher {
    state: Arc<PolicyState>,
    /// The text in force, or `None` after a failed reload, so that the recovery is logged.
    text: Option<String>,
    last_polled: FileFingerprint,
    last_read: Option<FileFingerprint>,
    /// The version that the last warning was about.
    last_reported: Option<FileFingerprint>,
}

/// Watches the file for as long as its policy or one of its limiters is alive.
pub(super) fn start_watching(state: Arc<PolicyState>, text: String) {
    let last_polled = FileFingerprint::read(&state.path);
    let mut watcher = PolicyWatcher {
        state,
        text: Some(text),
        last_polled,
        last_read: None,
        last_reported: None,
    };
    scheduler::schedule_periodic(POLL_INTERVAL, move || {
        watcher.poll_file();
        Arc::strong_count(&watcher.state) > 1 || watcher.state.has_limiters_in_use()
    });
}

impl PolicyWatcher {
    fn poll_file(&mut self) {
        let fingerprint = FileFingerprint::read(&self.state.path);
        // A partly written file can be valid TOML, so a version must be unchanged for one interval.
        let is_stable = std::mem::replace(&mut self.last_polled, fingerprint) == fingerprint;
        if !is_stable || self.last_read == Some(fingerprint) {
            return;
        }
        let bytes = read_bytes(&self.state.path);
        if FileFingerprint::read(&self.state.path) != fingerprint {
            return;
        }
        // A read can fail for a cause outside the file, such as a lack of descriptors: retry it.
        let was_read = bytes.is_ok();
        self.last_read = was_read.then_some(fingerprint);
        match bytes.and_then(|bytes| self.reload_policy(&bytes)) {
            Ok(()) => self.last_reported = None,
            Err(error) => {
                self.text = None;
                if self.last_reported.replace(fingerprint) != Some(fingerprint) || was_read {
                    log(Level::Warning, &format!("{error}; keeping the last good version"));
                }
            }
        }
    }

    fn reload_policy(&mut self, bytes: &[u8]) -> Result<()> {
        let source = Source::decode(&self.state.path, bytes)?;
        if self.text.as_ref() != Some(&source.text) {
            self.state.apply_edit(&source)?;
            self.text = Some(source.text);
            log(Level::Info, &format!("reloaded policy {:?}", self.state.path));
        }
        Ok(())
    }
}
