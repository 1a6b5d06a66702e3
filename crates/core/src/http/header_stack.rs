//! The combined headers of several limiters on one request.

use std::cmp::Reverse;
use std::time::SystemTime;

use smallvec::SmallVec;

use super::headers::{FieldValue, Header, HeaderValues, Headers};

/// The header values of each limiter that ran on one request, in order.
#[derive(Clone, Debug, Default)]
pub struct HeaderStack(SmallVec<[(Headers, HeaderValues); 1]>);

impl HeaderStack {
    /// Adds the values of the limiter that ran last.
    #[inline]
    pub fn push(&mut self, headers: &Headers, values: HeaderValues) {
        self.0.push((headers.clone(), values));
    }

    /// Adds the values of limiters that ran later.
    pub fn append(&mut self, later: Self) {
        self.0.extend(later.0);
    }

    /// Calls `set` at most once for each header. A header that lists named policies has every
    /// limiter's. Any other is from the most restrictive limiter that sends it.
    #[inline]
    pub fn for_each(&self, now: SystemTime, mut set: impl FnMut(Header, FieldValue<'_>)) {
        match &*self.0 {
            [(headers, values)] => headers.for_each(*values, now, set),
            _ => self.for_each_merged(now, &mut set),
        }
    }

    fn for_each_merged(&self, now: SystemTime, set: &mut dyn FnMut(Header, FieldValue<'_>)) {
        let mut is_set = [false; Header::ALL.len()];
        for list_header in [Header::Policy, Header::RateLimit] {
            let mut members = Vec::new();
            for (headers, values) in self.0.iter().filter(|(headers, _)| headers.names_policy()) {
                headers.for_each(*values, now, |header, value| {
                    members.extend((header == list_header).then(|| value.to_string()));
                });
            }
            if !members.is_empty() {
                is_set[list_header as usize] = true;
                set(list_header, FieldValue::Text(&members.join(", ")));
            }
        }
        // The sort is stable, so among equals the limiter that ran last comes first.
        let mut entries: Vec<_> = self.0.iter().rev().collect();
        entries.sort_by_key(|(_, values)| Reverse(values.compute_rank()));
        for (headers, values) in entries {
            headers.for_each(*values, now, |header, value| {
                if !std::mem::replace(&mut is_set[header as usize], true) {
                    set(header, value);
                }
            });
        }
    }
}
