//! `top` and `get`.

use std::cmp::Ordering;
use std::io::{self, IsTerminal, Write};
use std::time::{Duration, Instant};

use paceline::inspection::{LimiterView, StoredUsage};
use paceline::{KeyQuery, Usage};
use serde_json::{Value, json};

use crate::arguments::{KeyArguments, LimitOptions, StoreOptions, TopOptions};
use crate::error::{CommandError, CommandResult};
use crate::output::{Progress, Report, format_duration, format_table, quote_if_needed};
use crate::target::{LimitSource, find_limiter, format_name, list_names, open_store};

const BAR_WIDTH: u64 = 10;
const MIN_WATCH_INTERVAL: Duration = Duration::from_secs(1);
const CLEAR_SCREEN: &str = "\x1b[H\x1b[2J";
const LIMIT_HINT: &str = "give --limit or --policy";

struct RuleRow {
    rule: String,
    used: u64,
    /// `None` if it is unknown.
    limit: Option<u64>,
    reset_after: Duration,
}

struct KeyRow {
    limiter: String,
    key: String,
    rules: Vec<RuleRow>,
    blocked_for: Duration,
    /// `None` if that depends on an unknown limit.
    is_limited: Option<bool>,
}

impl RuleRow {
    fn format_bar(&self) -> String {
        let Some(limit) = self.limit else { return String::new() };
        // Only a rule with nothing remaining fills the bar.
        let filled = (self.used.min(limit) * BAR_WIDTH).checked_div(limit).unwrap_or(BAR_WIDTH);
        format!("[{:.<width$}]", "#".repeat(filled as usize), width = BAR_WIDTH as usize)
    }

    fn to_json(&self) -> Value {
        json!({
            "rule": self.rule,
            "limit": self.limit,
            "used": self.used,
            "remaining": self.limit.map(|limit| limit.saturating_sub(self.used)),
            "reset_after": self.reset_after.as_secs_f64(),
        })
    }
}

impl KeyRow {
    fn from_usage(view: &LimiterView<'_>, key: String, usage: Usage) -> Self {
        let rules = usage.rules.iter().map(|rule| RuleRow {
            rule: rule.rule.to_string(),
            used: rule.used,
            limit: Some(rule.limit),
            reset_after: rule.reset_after,
        });
        let (blocked_for, is_limited) = (usage.blocked_for, Some(usage.is_limited()));
        Self {
            limiter: format_name(view.name()),
            key,
            rules: rules.collect(),
            blocked_for,
            is_limited,
        }
    }

    fn from_stored_usage(view: &LimiterView<'_>, key: String, usage: StoredUsage) -> Self {
        let rules = usage.rules.into_iter().map(|rule| RuleRow {
            rule: rule.rule,
            used: rule.used,
            limit: None,
            reset_after: rule.reset_after,
        });
        let (blocked_for, is_limited) =
            (usage.blocked_for, (!usage.blocked_for.is_zero()).then_some(true));
        Self {
            limiter: format_name(view.name()),
            key,
            rules: rules.collect(),
            blocked_for,
            is_limited,
        }
    }

    /// Blocked keys come first, then the largest share of a limit, then the largest usage.
    fn compare_rank(&self, other: &Self) -> Ordering {
        let get_rank = |row: &Self| {
            let shares = row
                .rules
                .iter()
                .filter_map(|rule| Some(rule.used as f64 / rule.limit?.max(1) as f64));
            (
                !row.blocked_for.is_zero(),
                shares.fold(0.0, f64::max),
                row.rules.iter().map(|rule| rule.used).max(),
            )
        };
        let by_rank = get_rank(other).partial_cmp(&get_rank(self)).unwrap_or(Ordering::Equal);
        by_rank.then_with(|| (&self.limiter, &self.key).cmp(&(&other.limiter, &other.key)))
    }

    fn to_json(&self) -> Value {
        json!({
            "limiter": self.limiter,
            "key": self.key,
            "limited": self.is_limited,
            "blocked_for": self.blocked_for.as_secs_f64(),
            "rules": Vec::from_iter(self.rules.iter().map(RuleRow::to_json)),
        })
    }

    /// One line for each rule.
    fn format_lines(&self) -> Vec<Vec<String>> {
        let status = match self.is_limited {
            _ if !self.blocked_for.is_zero() => {
                format!("blocked for {}", format_duration(self.blocked_for))
            }
            Some(true) => "limited".into(),
            _ => String::new(),
        };
        let format_rule = |rule: &RuleRow| {
            [
                rule.rule.clone(),
                rule.used.to_string(),
                rule.format_bar(),
                format_duration(rule.reset_after),
            ]
        };
        let mut rule_cells: Vec<_> = self.rules.iter().map(format_rule).collect();
        if rule_cells.is_empty() {
            rule_cells.push(["", "0", "", ""].map(String::from));
        }
        let mut key_cells =
            Some([quote_if_needed(&self.limiter), quote_if_needed(&self.key), status]);
        let format_line = |cells: [String; 4]| {
            let [limiter, key, status] = key_cells.take().unwrap_or_default();
            [limiter, key].into_iter().chain(cells).chain([status]).collect()
        };
        rule_cells.into_iter().map(format_line).collect()
    }
}

/// `notes` say which limits are unknown.
fn format_rows(rows: &[KeyRow], notes: &[String]) -> String {
    let headings = ["LIMITER", "KEY", "RULE", "USED", "", "RESETS IN", "STATUS"];
    let table = match rows {
        [] => "no keys".into(),
        _ => format_table(&headings, rows.iter().flat_map(KeyRow::format_lines).collect()),
    };
    notes.iter().fold(table, |text, note| format!("{text}\n{note}: {LIMIT_HINT}"))
}

pub fn get_key_usage(
    options: &StoreOptions,
    KeyArguments { name, key }: &KeyArguments,
    limits: &LimitOptions,
) -> CommandResult<Report> {
    let store = open_store(options, limits.policy.as_deref())?;
    let source = LimitSource::new(limits, &store)?;
    let view = find_limiter(&store, name, Some(key))?;
    let (row, note) = match source.build_limiter(&view)? {
        Ok(limiter) => (KeyRow::from_usage(&view, key.clone(), limiter.get_usage(key)?), None),
        Err(note) => {
            let usage = view.read_stored_usages(std::slice::from_ref(key))?.remove(0);
            (KeyRow::from_stored_usage(&view, key.clone(), usage), Some(note))
        }
    };
    let json = row.to_json();
    Ok(Report::new(format_rows(&[row], note.as_slice()), json))
}

fn keep_top_rows(rows: &mut Vec<KeyRow>, max_count: usize) {
    // A scan can return a key twice.
    rows.sort_by(|a, b| (&a.limiter, &a.key).cmp(&(&b.limiter, &b.key)));
    rows.dedup_by(|a, b| (&a.limiter, &a.key) == (&b.limiter, &b.key));
    rows.sort_by(KeyRow::compare_rank);
    rows.truncate(max_count);
}

/// Adds a limiter's keys to `rows` without knowing their limit.
fn scan_stored_usages(
    view: &LimiterView<'_>,
    options: &TopOptions,
    progress: &Progress,
    rows: &mut Vec<KeyRow>,
) -> paceline::Result<()> {
    let mut key_count = 0;
    view.visit_keys(|keys| {
        let usages = view.read_stored_usages(&keys)?;
        key_count += keys.len() as u64;
        let is_listed = |usage: &StoredUsage| {
            !(usage.blocked_for.is_zero() && (options.limited || usage.rules.is_empty()))
        };
        let listed = keys.into_iter().zip(usages).filter(|(_, usage)| is_listed(usage));
        rows.extend(listed.map(|(key, usage)| KeyRow::from_stored_usage(view, key, usage)));
        if rows.len() > 2 * options.count as usize {
            keep_top_rows(rows, options.count as usize);
        }
        progress.report_count(key_count);
        Ok(())
    })
}

pub fn list_top_keys(store_options: &StoreOptions, options: &TopOptions) -> CommandResult<Report> {
    if options.limits.limit.is_some() && options.name.is_none() {
        return Err(CommandError::Usage("--limit applies to one limiter: give its NAME".into()));
    }
    let store = open_store(store_options, options.limits.policy.as_deref())?;
    let source = LimitSource::new(&options.limits, &store)?;
    let views = match &options.name {
        Some(name) => vec![find_limiter(&store, name, None)?],
        None => list_names(&store)?.iter().map(|name| store.open_limiter(name)).collect(),
    };
    let (mut rows, mut notes, max_count) = (Vec::new(), Vec::new(), options.count as usize);
    for view in &views {
        let progress = Progress::new(&format_name(view.name()));
        match source.build_limiter(view)? {
            Ok(limiter) => {
                let report_count = |key_count| progress.report_count(key_count);
                let query = KeyQuery::default().limited_only(options.limited).max_count(max_count);
                let usages = limiter.list_keys(query.on_progress(&report_count))?;
                rows.extend(
                    usages.into_iter().map(|(key, usage)| KeyRow::from_usage(view, key, usage)),
                );
            }
            Err(note) => {
                scan_stored_usages(view, options, &progress, &mut rows)?;
                notes.push(if options.limited {
                    note + ", so only its blocked keys are listed"
                } else {
                    note
                });
            }
        }
        keep_top_rows(&mut rows, max_count);
    }
    let json = json!({ "keys": Vec::from_iter(rows.iter().map(KeyRow::to_json)), "notes": notes });
    Ok(Report::new(format_rows(&rows, &notes), json))
}

/// Returns only an error. With `is_json` it prints one line for each scan.
pub fn watch_top_keys(
    store_options: &StoreOptions,
    options: &TopOptions,
    is_json: bool,
) -> CommandResult<Report> {
    loop {
        let started_at = Instant::now();
        let report = list_top_keys(store_options, options)?;
        if !is_json && io::stdout().is_terminal() {
            io::stdout().write_all(CLEAR_SCREEN.as_bytes())?;
        }
        report.print(is_json)?;
        // A large store spends at most a fifth of its time on the scans.
        std::thread::sleep(MIN_WATCH_INTERVAL.max(started_at.elapsed() * 4));
    }
}
