//! A limit is a set of rules.

use std::cell::RefCell;
use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use ahash::AHashMap;
use smallvec::SmallVec;

use super::rule::Rule;
use crate::error::{Error, Result};

/// The latest time and the longest wait (142 years), so that their sum is exact in Lua.
pub(crate) const MAX_TIME_MICROS: u64 = 1 << 52;
const MAX_RULES: usize = 16;
const MAX_CACHED_TEXTS: usize = 1024;

/// Rules that must all allow a call. Parse one from text such as `"10/s; 1000/day"`.
#[derive(Clone)]
pub struct Limit(Arc<LimitInner>);

struct LimitInner {
    id: u64,
    needs_unix_time: bool,
    rules: SmallVec<[Rule; 1]>,
    /// The `concurrent` rule. Its holders are stored apart from the usage of `rules`.
    slot_limit: Option<Limit>,
}

impl Limit {
    /// A limit of up to 16 rules, no two of one kind and period.
    pub fn new(rules: impl IntoIterator<Item = Rule>) -> Result<Self> {
        let rules: SmallVec<_> = rules.into_iter().take(MAX_RULES + 1).collect();
        if rules.is_empty() {
            return Err(Error::config(
                "a limit needs a rule: to allow everything, write unlimited",
            ));
        }
        if rules.len() > MAX_RULES {
            return Err(Error::config(format!("a limit has at most {MAX_RULES} rules")));
        }
        for (index, rule) in rules.iter().enumerate() {
            if let Some(duplicate) =
                rules[..index].iter().find(|r: &&Rule| r.shares_usage_with(rule))
            {
                return Err(Error::config(format!(
                    "{duplicate} and {rule} have the same kind and period: keep one of them"
                )));
            }
        }
        Ok(Self::from_valid_rules(rules))
    }

    /// The limit that allows everything and stores nothing.
    pub fn unlimited() -> Self {
        Self::from_parts(SmallVec::new(), None)
    }

    fn from_valid_rules(mut rules: SmallVec<[Rule; 1]>) -> Self {
        let slot_rule = rules.iter().position(Rule::is_concurrent).map(|index| rules.remove(index));
        Self::from_parts(rules, slot_rule.map(|rule| Self::from_parts([rule].into(), None)))
    }

    fn from_parts(rules: SmallVec<[Rule; 1]>, slot_limit: Option<Self>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        let needs_unix_time = rules.iter().any(|rule| rule.calendar.is_some());
        Self(Arc::new(LimitInner {
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            needs_unix_time,
            rules,
            slot_limit,
        }))
    }

    /// Like `text.parse()`, but caches recent texts. For text that arrives with each call.
    pub fn cached(text: &str) -> Result<Self> {
        thread_local!(static CACHE: RefCell<AHashMap<Box<str>, Limit>> = RefCell::default());
        CACHE.with_borrow_mut(|cache| {
            if let Some(limit) = cache.get(text) {
                return Ok(limit.clone());
            }
            let limit: Self = text.parse()?;
            if cache.len() == MAX_CACHED_TEXTS {
                cache.clear();
            }
            cache.insert(text.into(), limit.clone());
            Ok(limit)
        })
    }

    /// A number that this limit and its clones share with no other limit of the process.
    #[inline]
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The rate rules, in the order given. `unlimited` has none, and a `concurrent` rule is not one.
    #[inline]
    pub fn rules(&self) -> &[Rule] {
        &self.0.rules
    }

    /// The count of the `concurrent` rule, if there is one.
    #[inline]
    pub fn max_concurrent(&self) -> Option<u64> {
        self.slot_limit().map(|limit| limit.rules()[0].count)
    }

    /// A limit whose only rule is this limit's `concurrent` rule.
    #[inline]
    pub(crate) fn slot_limit(&self) -> Option<&Self> {
        self.0.slot_limit.as_ref()
    }

    #[inline]
    pub(crate) fn needs_unix_time(&self) -> bool {
        self.0.needs_unix_time
    }
}

impl From<Rule> for Limit {
    fn from(rule: Rule) -> Self {
        Self::from_valid_rules([rule].into())
    }
}

impl PartialEq for Limit {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
            || (self.rules(), self.slot_limit()) == (other.rules(), other.slot_limit())
    }
}

impl Eq for Limit {}

impl fmt::Display for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut rules = self.rules().iter().chain(self.slot_limit().map_or(&[][..], Self::rules));
        let Some(first) = rules.next() else {
            return f.write_str("unlimited");
        };
        write!(f, "{first}")?;
        rules.try_for_each(|rule| write!(f, "; {rule}"))
    }
}

impl fmt::Debug for Limit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Limit({self})")
    }
}

/// Limit text, or a value that already is a limit.
pub trait IntoLimit {
    /// Parses or converts `self`.
    fn into_limit(self) -> Result<Limit>;
}

impl<T: Into<Limit>> IntoLimit for T {
    fn into_limit(self) -> Result<Limit> {
        Ok(self.into())
    }
}

impl IntoLimit for &str {
    fn into_limit(self) -> Result<Limit> {
        self.parse()
    }
}

impl IntoLimit for &String {
    fn into_limit(self) -> Result<Limit> {
        self.parse()
    }
}

impl IntoLimit for String {
    fn into_limit(self) -> Result<Limit> {
        self.parse()
    }
}
