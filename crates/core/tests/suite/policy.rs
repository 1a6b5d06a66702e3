//! Policy files, and their reloading.

use std::fs;
use std::path::PathBuf;

use paceline::testing::Scope;
use paceline::{ErrorKind, Limiter, Policy};
use tempfile::TempDir;

use crate::file_store::{CHILD_ARGUMENT, exhaust_descriptors, run_child};
use crate::support::{
    MEMORY, RedisServer, StoreFixture, assert_error, find_free_port, find_log_lines,
    for_each_store, secs, wait_until,
};

fn format_policy(acme: u64) -> String {
    format!(
        "[limiters.api]\nlimit = \"2/day\"\nkeys = {{ acme = \"{acme}/day\", 7 = \"unlimited\" }}\n"
    )
}

struct PolicyFile {
    directory: TempDir,
    path: PathBuf,
}

impl PolicyFile {
    fn new(contents: impl AsRef<[u8]>) -> Self {
        let directory = TempDir::new().unwrap();
        let file = Self { path: directory.path().join("limits.toml"), directory };
        assert!(file.find_log_lines().is_empty());
        file.write(contents);
        file
    }

    fn write(&self, contents: impl AsRef<[u8]>) {
        fs::write(&self.path, contents).unwrap();
    }

    fn load(&self, fixture: &StoreFixture) -> Policy {
        Policy::load_with(&self.path, Some(fixture.store.clone()), Scope::global()).unwrap()
    }

    fn load_api_limiter(&self) -> Limiter {
        self.load(&StoreFixture::new(MEMORY)).limiter("api").unwrap()
    }

    fn find_log_lines(&self) -> Vec<String> {
        find_log_lines(self.directory.path().to_str().unwrap())
    }

    fn wait_for_log(&self, expected: &str) {
        wait_until(expected, || {
            self.find_log_lines().last().is_some_and(|line| line.contains(expected))
        });
    }
}

fn get_limit(limiter: &Limiter, key: &str) -> u64 {
    limiter.peek(key).unwrap().limit()
}

#[test]
fn edit_changes_limits_and_keeps_usage() {
    for_each_store(|fixture| {
        let file = PolicyFile::new(format_policy(5));
        let api = file.load(fixture).limiter("api").unwrap();
        assert_eq!(["acme", "7", "other"].map(|key| get_limit(&api, key)), [5, u64::MAX, 2]);
        api.try_acquire(("acme", 4)).unwrap();
        file.write(format_policy(8).replace("2/day", "3/day"));
        file.wait_for_log("reloaded");
        assert_eq!((api.peek("acme").unwrap().remaining(), get_limit(&api, "other")), (4, 3));
    });
}

#[test]
fn rename_with_equal_size_and_mtime_is_detected() {
    let file = PolicyFile::new(format_policy(5));
    let (api, temporary) = (file.load_api_limiter(), file.directory.path().join("temporary"));
    let modified = fs::metadata(&file.path).unwrap().modified().unwrap();
    for acme in [6, 7] {
        fs::write(&temporary, format_policy(acme)).unwrap();
        fs::File::open(&temporary).unwrap().set_modified(modified).unwrap();
        fs::rename(&temporary, &file.path).unwrap();
        wait_until("the edit is applied", || get_limit(&api, "acme") == acme);
    }
}

#[cfg(unix)]
#[test]
fn kubernetes_symlink_swap_is_detected() {
    use std::os::unix::fs::symlink;

    let file = PolicyFile::new("");
    let join = |name: &str| file.directory.path().join(name);
    let publish = |acme: u64| {
        fs::create_dir(join(&acme.to_string())).unwrap();
        fs::write(join(&format!("{acme}/limits.toml")), format_policy(acme)).unwrap();
        symlink(acme.to_string(), join("..new")).unwrap();
        fs::rename(join("..new"), join("..data")).unwrap();
    };
    publish(5);
    fs::remove_file(&file.path).unwrap();
    symlink("..data/limits.toml", &file.path).unwrap();
    let api = file.load_api_limiter();
    publish(6);
    wait_until("the edit is applied", || get_limit(&api, "acme") == 6);
}

/// A file, and a substring of its error.
const BAD_FILES: [(&[u8], &str); 19] = [
    (b"[limiters.api]\nlimit = '1/s'\nblock_for = -1", "line 3: block_for must be seconds"),
    (b"[limiters.api]\nlimit = '1/s'\nblock_for = '1 month'", "line 3: block_for must be seconds"),
    (b"[limiters.api]\nlimit = '1/s'\nblock_for = inf", "at most 142 years"),
    (b"[limiters.api]\nlimit = '1/s'\npermit_ttl = 0", "from 100 ms to 1 day"),
    (b"[limiters.api]\nlimit = '1/s'\nlease = 'yes'", "lease must be true or false"),
    (b"[limiters.api]\nlimit = '1/s'\nmax_waiting = -1", "max_waiting must be 0 or more"),
    (b"[limiters.api]\nlimit = '1/s'\non_store_error = 'open'", "line 3: "),
    (
        b"[limiters.api]\nlimit = '1/s'\nkeys = { a = '1 concurrent' }",
        "only if the limiter's limit",
    ),
    (b"[limiters.api]\nlimit =\xc2\xa0'1/s'", "found '\\u{a0}'"),
    (b"[limiters.api]\nlimit = \"2/da", "line 2"),
    (b"", "line 1: no limiters"),
    (b"\n[limiters.api]\n", "line 2: this limiter has no limit"),
    (b"[limiters.api]\nlimit = '1/s'\nlimt = '2/s'", "line 3: unknown field \"limt\""),
    (b"stor = 'redis://:hunter2@localhost'", "line 1: unknown field \"stor\""),
    (b"\n\n\nstore = redis://:hunter2@localhost", "line 4"),
    (b"[limiters.api]\r\nlimit = 60\r\n", "line 2: a limit must be text in quotes, found integer"),
    (b"[limiters.api]\nlimit = '1/s'\n[limiters.api.keys]\na = '10/month'", "line 4: bad limit"),
    (b"[limiters.api]\nlimit = '1/s'\nkeys = { 10.0.0.1 = '2/s' }", "has a dot in quotes"),
    (
        b"[limiters.api]\nlimit = '1/s'\nkeys = { 'caf\xe9' = '2/s' }",
        "line 3: the text is not UTF-8",
    ),
];

#[test]
fn load_rejects_an_invalid_file() {
    for (contents, expected) in BAD_FILES {
        let result = Policy::load(&PolicyFile::new(contents).path);
        assert!(!format!("{result:?}").contains("hunter2"), "{result:?}");
        assert_error(result, ErrorKind::Config, expected);
    }
    let file = PolicyFile::new(format!("\nstore = 'mysql://'\n{}", format_policy(5)));
    assert_error(Policy::load(&file.path), ErrorKind::Config, "line 2");
    assert_error(Policy::load(file.directory.path()), ErrorKind::Config, "not a regular file");
    assert_error(Policy::load(file.path.with_extension("none")), ErrorKind::Config, "limits.none");
}

#[test]
fn invalid_edit_is_logged_once_and_keeps_the_last_good_version() {
    let conflicts: [(&[u8], &str); 3] = [
        (b"[limiters.web]\nlimit = '1/s'", "\"api\" is in use but missing"),
        (b"[limiters.api]\nlimit = '1/s'\nblock_for = 5", "changing its options takes a restart"),
        (
            b"[limiters.api]\nlimit = '1/s; 2 concurrent'",
            "adding a concurrent rule takes a restart",
        ),
    ];
    let edit = |(contents, expected)| {
        let file = PolicyFile::new(format_policy(5));
        let api = file.load_api_limiter();
        file.write(contents);
        (file, api, expected)
    };
    for (file, api, expected) in Vec::from_iter(BAD_FILES.into_iter().chain(conflicts).map(edit)) {
        file.wait_for_log(expected);
        assert_eq!((get_limit(&api, "acme"), file.find_log_lines().len()), (5, 1));
    }
}

#[test]
fn recreated_file_is_reloaded_with_its_new_limiter() {
    let file = PolicyFile::new(format_policy(5));
    let policy = file.load(&StoreFixture::new(MEMORY));
    assert_error(policy.limiter("web"), ErrorKind::Config, "it has [\"api\"]");
    fs::remove_file(&file.path).unwrap();
    file.wait_for_log("cannot read");
    assert_eq!(get_limit(&policy.limiter("api").unwrap(), "acme"), 5);
    file.write(format_policy(6) + "[limiters.web]\nlimit = '9/s'");
    file.wait_for_log("reloaded");
    assert_eq!(get_limit(&policy.limiter("web").unwrap(), "acme"), 9);
}

#[test]
fn store_is_read_from_the_file_and_cannot_change() {
    let server = RedisServer::start();
    let file = PolicyFile::new(format!("store = '{}'\n{}", server.url(), format_policy(5)));
    let api = Policy::load(&file.path).unwrap().limiter("api").unwrap();
    api.try_acquire("acme").unwrap();
    assert_eq!(server.count_usage_keys(), 1);
    file.write(format_policy(6));
    file.wait_for_log("takes a restart");
    assert_eq!(get_limit(&api, "acme"), 5);
}

#[test]
fn byte_order_mark_crlf_and_utf16_are_accepted() {
    let text =
        format!("\u{feff}{}", format_policy(5).replace("acme", "'café'").replace('\n', "\r\n"));
    let utf16 = text.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for contents in [text.into_bytes(), utf16] {
        assert_eq!(get_limit(&PolicyFile::new(contents).load_api_limiter(), "café"), 5);
    }
}

#[test]
fn file_holds_120_000_keys_and_at_most_16_mib() {
    let keys: String =
        (1..=120_000).map(|n| format!("account-{n:036} = '{}/minute'\n", n % 7)).collect();
    let file =
        PolicyFile::new(format!("[limiters.api]\nlimit = '9/s'\n[limiters.api.keys]\n{keys}"));
    assert_eq!(
        get_limit(&file.load_api_limiter(), &format!("account-{:036}", 120_000)),
        120_000 % 7
    );
    fs::File::create(&file.path).unwrap().set_len(1 << 32).unwrap();
    assert_error(Policy::load(&file.path), ErrorKind::Config, "larger than 16 MiB");
}

#[test]
fn options_come_from_the_file_and_the_builder_overrides_them() {
    for block_for in ["900", "900.0", "'15m'"] {
        let file = PolicyFile::new(format!(
            "[limiters.api]\nlimit = '1/s'\nblock_for = {block_for}\nmax_waiting = 0\nlease = false"
        ));
        let policy = file.load(&StoreFixture::new(MEMORY));
        let from_file = policy.limiter("api").unwrap();
        let overridden = policy.builder("api").unwrap().block_for(secs(60)).build().unwrap();
        for (limiter, key, expected) in [(&from_file, "a", 900), (&overridden, "b", 60)] {
            from_file.try_acquire(key).unwrap();
            assert_eq!(limiter.try_acquire(key).unwrap().retry_after(), secs(expected));
        }
        assert_error(from_file.acquire("a"), ErrorKind::RateLimited, "retry after");
    }
}

#[test]
fn on_store_error_comes_from_the_file() {
    let file = PolicyFile::new(format!(
        "store = 'redis://127.0.0.1:{}'\n[limiters.api]\nlimit = '1/s'\non_store_error = 'allow'",
        find_free_port()
    ));
    let api = Policy::load(&file.path).unwrap().limiter("api").unwrap();
    assert!(
        api.try_acquire("acme").is_ok_and(|decision| decision.allowed() && decision.degraded())
    );
}

#[test]
fn edit_made_during_a_descriptor_shortage_is_applied_after_it() {
    if std::env::var_os(CHILD_ARGUMENT).is_none() {
        return run_child(
            "policy::edit_made_during_a_descriptor_shortage_is_applied_after_it",
            "1",
        );
    }
    let file = PolicyFile::new(format_policy(5));
    let (api, temporary) = (file.load_api_limiter(), file.directory.path().join("temporary"));
    fs::write(&temporary, format_policy(6)).unwrap();
    let descriptors = exhaust_descriptors();
    fs::rename(&temporary, &file.path).unwrap();
    file.wait_for_log("Too many open files");
    drop(descriptors);
    file.wait_for_log("reloaded");
    assert_eq!((get_limit(&api, "acme"), file.find_log_lines().len()), (6, 2));
}
