//! `check`.

use std::path::Path;

use paceline::inspection::explain_limit;
use paceline::{Limit, Policy};
use serde_json::{Value, json};

use crate::error::CommandResult;
use crate::output::{Report, format_table, quote_if_needed};

pub fn check_limit_or_policy(argument: &str) -> CommandResult<Report> {
    let path = Path::new(argument);
    if path.is_file() || path.extension().is_some_and(|extension| extension == "toml") {
        return check_policy(path);
    }
    let limit: Limit = argument.parse()?;
    let rows = explain_limit(&limit).into_iter().map(Vec::from).collect();
    Ok(Report::new(format_table(&["RULE", "MEANING"], rows), convert_to_json(&limit)))
}

fn convert_to_json(limit: &Limit) -> Value {
    let rules = explain_limit(limit)
        .into_iter()
        .map(|[rule, meaning]| json!({ "rule": rule, "meaning": meaning }));
    json!({ "limit": limit.to_string(), "rules": Vec::from_iter(rules) })
}

/// Builds every limiter, as the application would. That connects to no store.
fn check_policy(path: &Path) -> CommandResult<Report> {
    let policy = Policy::load(path)?;
    let (mut rows, mut objects, mut store_url) = (Vec::new(), Vec::new(), String::new());
    for name in policy.list_names() {
        let limiter = policy.limiter(&name)?;
        let mut name_cell = Some(quote_if_needed(&name));
        for [rule, meaning] in explain_limit(&limiter.limit()) {
            rows.push(vec![name_cell.take().unwrap_or_default(), rule, meaning]);
        }
        let mut object = convert_to_json(&limiter.limit());
        object["name"] = name.into();
        objects.push(object);
        store_url = limiter.store().to_string();
    }
    let table = format_table(&["LIMITER", "DEFAULT RULE", "MEANING"], rows);
    Ok(Report::new(
        format!("store: {store_url}\n{table}"),
        json!({ "store": store_url, "limiters": objects }),
    ))
}
