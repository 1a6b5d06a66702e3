//! `stores` and `limiters`.

use paceline::bindings::remove_ended_pools;
use paceline::inspection::list_local_stores;
use serde_json::{Value, json};

use crate::arguments::StoreOptions;
use crate::error::CommandResult;
use crate::output::{Report, format_table, quote_if_needed};
use crate::target::{format_name, list_names, open_store};

/// `None` where the system does not show it.
fn read_command_line(pid: u32) -> Option<String> {
    let bytes = std::fs::read(format!("/proc/{pid}/cmdline")).ok()?;
    Some(String::from_utf8_lossy(&bytes).replace('\0', " ").trim_end().into())
}

pub fn list_stores() -> Report {
    remove_ended_pools();
    let (rows, objects): (Vec<_>, Vec<Value>) = (list_local_stores().into_iter())
        .map(|store| {
            let command = store.supervisor_pid.and_then(read_command_line);
            let object = json!({
                "url": store.url,
                "path": store.path.to_string_lossy(),
                "bytes": store.allocated_bytes,
                "supervisor_pid": store.supervisor_pid,
                "supervisor_command": command,
            });
            let size = format!("{} KiB", store.allocated_bytes.div_ceil(1024));
            (vec![store.url, size, command.unwrap_or_default()], object)
        })
        .unzip();
    if rows.is_empty() {
        let text =
            "this user has no shm:// store or worker pool on this host: run as the server's user";
        return Report::new(text, objects);
    }
    Report::new(format_table(&["STORE", "SIZE", "SUPERVISOR"], rows), objects)
}

pub fn list_limiters(options: &StoreOptions) -> CommandResult<Report> {
    let store = open_store(options, None)?;
    let (mut rows, mut objects) = (Vec::new(), Vec::new());
    for stored_name in list_names(&store)? {
        let recorded = store.open_limiter(&stored_name).load_limit()?;
        let (name, identity) = (format_name(&stored_name), stored_name.strip_prefix('\0'));
        let limit = recorded.as_ref().map(|recorded| recorded.limit.to_string());
        let has_key_limits = recorded.map(|recorded| recorded.has_key_limits);
        objects.push(json!({ "name": name, "limit": limit, "has_key_limits": has_key_limits, "identity": identity }));
        let notes =
            [identity, (has_key_limits == Some(true)).then_some("keys can have their own limit")];
        rows.push(vec![
            quote_if_needed(&name),
            limit.unwrap_or_else(|| "not recorded".into()),
            notes.into_iter().flatten().collect::<Vec<_>>().join("; "),
        ]);
    }
    if rows.is_empty() {
        return Ok(Report::new(
            format!("{} has no limiters with this --prefix", store.store()),
            objects,
        ));
    }
    Ok(Report::new(format_table(&["LIMITER", "LIMIT", "NOTES"], rows), objects))
}
