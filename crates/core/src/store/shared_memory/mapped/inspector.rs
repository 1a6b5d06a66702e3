//! Recorded limits and raw records, for the `paceline` command.

use std::collections::BTreeSet;
use std::time::Duration;

use futures_lite::future::block_on;

use super::attachment::Attachment;
use super::entry::{RowKind, compute_keyspace_id};
use super::error::SegmentResult;
use super::rows::{Row, transact_rows};
use super::scan::scan_keys;
use super::segment::{PAGE_BYTES, Segment};
use crate::error::Result;
use crate::store::inspector::{Finding, Inspector, LIMITS_KEYSPACE, StoredRule};
use crate::store::operation::IoMode;
use crate::store::record::{Record, RowTransaction};

/// A long name is abbreviated in its row's key, so the value holds the name too.
type NameAndLimit = (String, String);

impl Attachment {
    fn run_blocking<T>(&self, work: impl Fn(&Segment) -> SegmentResult<T>) -> Result<T> {
        block_on(self.run(IoMode::Blocking, work))
    }

    fn load_name_and_limit(&self, prefix: &str, key: &str) -> Result<Option<NameAndLimit>> {
        self.run_blocking(|segment| {
            let row = create_limit_row(segment, prefix, key);
            transact_rows(segment, &self.clock, &mut [row], |rows, _| {
                let is_live = rows.load_expiry(0)? > rows.get_unix_time();
                Ok(rows.load_value(0)?.filter(|_| is_live))
            })
        })
    }
}

fn create_limit_row<'a>(segment: &Segment, prefix: &str, name: &'a str) -> Row<'a> {
    Row::new(segment, compute_keyspace_id(prefix, LIMITS_KEYSPACE), RowKind::Limit, name)
}

impl Inspector for Attachment {
    fn record_limit(&self, prefix: &str, name: &str, text: &str, ttl: Duration) -> bool {
        let work = |segment: &Segment| {
            let row = create_limit_row(segment, prefix, name);
            transact_rows(segment, &self.clock, &mut [row], |rows, _| {
                let expires_at = rows.get_unix_time() + ttl.as_micros() as u64;
                rows.save_value(0, &(name, text), expires_at)
            })
        };
        self.attempt(work).is_ok()
    }

    fn load_limit(&self, prefix: &str, name: &str) -> Result<Option<String>> {
        Ok(self.load_name_and_limit(prefix, name)?.map(|(_, text)| text))
    }

    /// A row holds only a digest of its limiter's name, so these are the recorded names.
    fn list_names(&self, prefix: &str, _on_progress: &dyn Fn(u64)) -> Result<BTreeSet<String>> {
        let keyspace = (compute_keyspace_id(prefix, LIMITS_KEYSPACE), RowKind::Limit);
        let (mut names, mut cursor) = (BTreeSet::new(), Some(Vec::new()));
        while let Some(position) = cursor {
            let page = self.run_blocking(|segment| {
                scan_keys(segment, keyspace, &position, usize::MAX, self.clock.unix_time())
            })?;
            for key in page.keys {
                names.extend(self.load_name_and_limit(prefix, &key)?.map(|(name, _)| name));
            }
            cursor = page.next_cursor;
        }
        Ok(names)
    }

    fn read_rules(
        &self,
        prefix: &str,
        name: &str,
        keys: &[String],
    ) -> Result<Vec<Vec<StoredRule>>> {
        let keyspace_id = compute_keyspace_id(prefix, name);
        let read_key = |segment: &Segment, key: &str| {
            let row = Row::new(segment, keyspace_id, RowKind::Limiter, key);
            transact_rows(segment, &self.clock, &mut [row], |rows, _| {
                let mut record = Record::default();
                rows.load_record(0, &mut record).map(|_| record.list_rules())
            })
        };
        keys.iter().map(|key| self.run_blocking(|segment| read_key(segment, key))).collect()
    }

    fn exists(&self) -> bool {
        // A directory that cannot be used gives its own error at the first call.
        self.locate_file().map_or(true, |path| path.exists())
    }

    fn diagnose(&self, _prefix: &str) -> Result<Vec<Finding>> {
        self.run_blocking(|segment| {
            let (used_bytes, shard_count) = (segment.get_used_bytes(), segment.shard_count);
            let mut findings = vec![
                Finding::new(
                    "topology",
                    format!("shared memory in {:?}, {shard_count} shards", segment.path),
                ),
                Finding::new("eviction", "none: a full store refuses new keys"),
                Finding::new("persistence", "none across a reboot"),
            ];
            if let Some(free_bytes) = segment.count_free_pages()?.map(|count| count * PAGE_BYTES) {
                let description =
                    format!("{used_bytes} bytes in use, {free_bytes} free on its file system");
                findings.push(
                    Finding::new("capacity", description).problem_if(free_bytes < used_bytes / 4),
                );
            }
            Ok(findings)
        })
    }
}
