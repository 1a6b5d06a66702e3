//! Runs the binary on stores that this process writes to as an application would.

#[allow(dead_code, unused_imports, reason = "shared with the core's tests")]
#[path = "../../core/tests/suite/support/mod.rs"]
mod support;

use std::io::{BufRead, BufReader};
use std::process::{Command, Stdio};
use std::time::SystemTime;

use paceline::bindings::{get_pool_store, join_pool};
use paceline::{Claim, Limit, Limiter, ManualClock, Store};
use serde_json::{Value, json};
use support::secure_server::{PASSWORD_IN_URL, add_data_user};
use support::{
    MEMORY, RedisServer, TEST_TIMEOUT, generate_unique_name, list_store_urls, secs, wait_until,
};

struct Output {
    exit_code: i32,
    stdout: String,
    stderr: String,
}

fn build_command(arguments: &[&str]) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_paceline"));
    command.env_remove("PACELINE_STORE").args(arguments);
    command
}

fn run_command(command: &mut Command) -> Output {
    let output = command.output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    Output { exit_code: output.status.code().unwrap(), stdout, stderr }
}

impl Output {
    #[track_caller]
    fn assert_contains(&self, exit_code: i32, expected: &str) {
        let text = format!("{}{}", self.stdout, self.stderr);
        assert!(
            self.exit_code == exit_code && text.contains(expected),
            "exit {}: {text}",
            self.exit_code
        );
    }
}

/// One application's part of a store.
struct Application {
    url: String,
    prefix: String,
    store: Store,
}

impl Application {
    fn new(url: &str) -> Self {
        let prefix = generate_unique_name("test");
        let store = Store::builder(url).prefix(&prefix).timeout(TEST_TIMEOUT).build().unwrap();
        Self { url: url.into(), prefix, store }
    }

    fn build_limiter(&self, name: &str, limit: &str) -> Limiter {
        Limiter::builder(limit).name(name).store(self.store.clone()).build().unwrap()
    }

    fn run(&self, arguments: &[&str]) -> Output {
        let mut command = build_command(arguments);
        run_command(
            command
                .args(["--prefix", &self.prefix, "--timeout=30s"])
                .env("PACELINE_STORE", &self.url),
        )
    }

    #[track_caller]
    fn query(&self, arguments: &[&str]) -> Value {
        let output = self.run(&[arguments, &["--json"]].concat());
        assert_eq!(output.exit_code, 0, "{}: {}", self.url, output.stderr);
        serde_json::from_str(&output.stdout).unwrap()
    }

    /// Redis records a limit in the background.
    fn wait_for_limit(&self, name: &str, expected: Value) {
        wait_until("the limit is recorded", || {
            let limiters = self.query(&["limiters"]);
            let found = limiters.as_array().unwrap().iter().find(|limiter| limiter["name"] == name);
            found.is_some_and(|found| json!([found["limit"], found["has_key_limits"]]) == expected)
        });
    }
}

fn for_each_application(test: impl Fn(&Application)) {
    for url in list_store_urls().iter().filter(|url| *url != MEMORY) {
        println!("on {url}");
        test(&Application::new(url));
    }
}

fn select_fields(objects: &Value, fields: &[&str]) -> Value {
    let select =
        |object: &Value| Value::from_iter(fields.iter().map(|field| object[field].clone()));
    objects.as_array().unwrap().iter().map(select).collect()
}

#[test]
fn operator_finds_a_limited_key_and_unblocks_it_with_its_quota_intact() {
    for_each_application(|app| {
        let api = app.build_limiter("GET /users/{id}: 100%", "5/hour; 100/month calendar");
        let name = api.name().unwrap();
        (0..300).for_each(|key| assert!(api.try_acquire(key).unwrap().allowed()));
        api.try_acquire(("acme", 3)).unwrap();
        api.try_acquire(("spent", 5)).unwrap();
        app.wait_for_limit(name, json!(["5/hour; 100/month calendar UTC", false]));
        app.run(&["block", name, "acme", "15m"]).assert_contains(0, "acme is blocked for 15m");
        assert!(api.try_acquire("acme").unwrap().retry_after() > secs(800));

        let limited = app.query(&["top", "--limited"]);
        assert_eq!(
            select_fields(&limited["keys"], &["key", "limited"]),
            json!([["acme", true], ["spent", true]])
        );
        assert_eq!(app.query(&["top", name, "-n", "7"])["keys"].as_array().unwrap().len(), 7);
        assert_eq!(app.query(&["unblock", name, "acme"])["changed"], true);
        assert_eq!(app.query(&["unblock", name, "acme"])["changed"], false);
        let usage = app.query(&["get", name, "acme"]);
        assert_eq!(
            select_fields(&usage["rules"], &["used", "remaining"]),
            json!([[3, 2], [3, 97]])
        );
        app.run(&["get", name, "spent"]).assert_contains(0, "[##########]");
        assert_eq!(app.query(&["reset", name, "acme"])["changed"], true);
        assert_eq!(api.try_acquire("acme").unwrap().used(), 1);
        for arguments in [&["top", "apj"][..], &["get", "apj", "k"], &["block", "apj", "k", "1s"]] {
            app.run(arguments).assert_contains(2, &format!("no limiter \"apj\": it has {name}"));
        }
    });
}

#[test]
fn usage_with_no_recorded_limit_is_shown_and_no_limit_is_guessed() {
    for_each_application(|app| {
        // Like version 0.1.0, a store on a manual clock records no limit.
        let clock = ManualClock::new(SystemTime::now()).unwrap();
        let store = Store::builder(&app.url).prefix(&app.prefix).clock(clock).timeout(TEST_TIMEOUT);
        let old = Application {
            store: store.build().unwrap(),
            url: app.url.clone(),
            prefix: app.prefix.clone(),
        };
        let limit = "9/hour; 9/day burst 9; 9/2h fixed; 9/year calendar Asia/Tokyo";
        let (several, single) =
            (old.build_limiter("api", limit), old.build_limiter("one", "9/year calendar"));
        for (limiter, key, cost) in [(&several, "a", 4), (&several, "b", 9), (&single, "a", 2)] {
            assert!(limiter.try_acquire((key, cost)).unwrap().allowed());
        }
        let rules = &app.query(&["get", "api", "a"])["rules"];
        let mut rules =
            select_fields(rules, &["rule", "used", "limit"]).as_array().unwrap().clone();
        rules.sort_by_key(Value::to_string);
        let expected = ["?/2h fixed", "?/? calendar", "?/day burst ?", "?/hour"]
            .map(|rule| json!([rule, 4, null]));
        assert_eq!(rules, expected);
        assert_eq!(app.query(&["get", "one", "a"])["rules"][0]["used"], 2);
        app.run(&["get", "api", "a"])
            .assert_contains(0, "no recorded limit for api: give --limit or --policy");
        assert_eq!(app.query(&["get", "api", "b", "--limit", limit])["limited"], true);
        // Shared memory has always recorded limits, and stores only a digest of a name.
        if !app.url.starts_with("shm") {
            assert_eq!(
                select_fields(&app.query(&["limiters"]), &["name", "limit"]),
                json!([["api", null], ["one", null]])
            );
            let keys = select_fields(&app.query(&["top", "api"])["keys"], &["key", "limited"]);
            assert_eq!(keys, json!([["b", null], ["a", null]]));
        }
    });
}

#[test]
fn keys_with_their_own_limit_take_it_from_a_policy_file() {
    let directory = tempfile::tempdir().unwrap();
    let app = Application::new(&format!("file://{}", directory.path().display()));
    let path = directory.path().join("limits.toml");
    std::fs::write(&path, "[limiters.api]\nlimit = '2/hour'\nkeys = { acme = '50/hour' }").unwrap();
    let (api, own_limit) =
        (app.build_limiter("api", "2/hour"), "50/hour".parse::<Limit>().unwrap());
    api.try_acquire(("guest", 2)).unwrap();
    app.wait_for_limit("api", json!(["2/hour", false]));
    api.try_acquire(Claim::new("acme").cost(30).limit(&own_limit)).unwrap();
    let lookup = Limiter::builder("1/hour").limit_for(|_| Ok::<_, String>(None)).name("plans");
    lookup.store(app.store.clone()).build().unwrap().try_acquire("k").unwrap();
    app.wait_for_limit("api", json!(["2/hour", true]));
    app.wait_for_limit("plans", json!(["1/hour", true]));

    app.run(&["top", "api", "--limited"]).assert_contains(0, "only its blocked keys are listed");
    assert_eq!(app.query(&["get", "api", "acme"])["limited"], Value::Null);
    let top = app.query(&["top", "api", "--policy", path.to_str().unwrap()]);
    assert_eq!(
        select_fields(&top["keys"], &["key", "limited"]),
        json!([["guest", true], ["acme", false]])
    );
    assert_eq!(top["keys"][1]["rules"][0]["remaining"], 20);
    // The command records none of the limits that it is given.
    app.run(&["get", "api", "acme", "--limit", "7/s"]).assert_contains(0, "7/s");
    app.wait_for_limit("api", json!(["2/hour", true]));
}

#[test]
fn keys_and_names_are_escaped_in_tables_and_json() {
    let directory = tempfile::tempdir().unwrap();
    let app = Application::new(&format!("shm://test?directory={}", directory.path().display()));
    let text = "\x1b[2J\u{9b}\u{202e}\n\x7f 北京";
    app.build_limiter(text, "5/hour").try_acquire(text).unwrap();
    for arguments in [
        &["top"][..],
        &["top", "--json"],
        &["limiters"],
        &["reset", "x", "k"],
        &["unblock", text, text],
    ] {
        let Output { stdout, stderr, .. } = app.run(arguments);
        let output = stdout + &stderr;
        assert!(
            output.contains("北京") && !output.contains(['\x1b', '\u{9b}', '\u{202e}', '\x7f']),
            "{output}"
        );
    }
    assert_eq!(app.query(&["top"])["keys"][0]["key"], text);
}

#[test]
fn get_works_where_the_acl_forbids_scanning() {
    let server = RedisServer::start();
    add_data_user(&server);
    let user: Vec<String> = server.query(&["ACL", "USERS"]);
    let user = user.iter().find(|user| *user != "default").unwrap();
    server.query::<()>(&["ACL", "SETUSER", user, "-scan"]);
    let app = Application::new(&format!("redis://{user}:{PASSWORD_IN_URL}@{}", server.address()));
    app.build_limiter("api", "5/hour").try_acquire("k").unwrap();
    wait_until("the limit is recorded", || {
        app.query(&["get", "api", "k"])["rules"][0]["remaining"] == 4
    });
    app.run(&["top", "api"]).assert_contains(1, "scan");
    app.run(&["get", "other", "k"])
        .assert_contains(0, "cannot verify that the limiter \"other\" exists");
    assert!(!app.run(&["doctor"]).stdout.contains("hunter2"));
}

#[test]
fn doctor_reports_topology_eviction_and_an_outage() {
    for_each_application(|app| {
        app.build_limiter("api", "5/hour").try_acquire("k").unwrap();
        let findings = app.query(&["doctor"]);
        let subjects = select_fields(&findings, &["subject"]).to_string();
        assert!(
            ["latency", "topology", "eviction", "persistence", "decisions"]
                .iter()
                .all(|s| subjects.contains(s))
        );
        assert_eq!(
            findings.to_string().contains("a cluster of 3 masters"),
            app.url.contains("+cluster")
        );
        app.wait_for_limit("api", json!(["5/hour", false]));
    });
    let server =
        RedisServer::start_with(&["--maxmemory", "100mb", "--maxmemory-policy", "allkeys-lru"]);
    let app = Application::new(&server.url());
    app.run(&["doctor"]).assert_contains(1, "set maxmemory-policy to noeviction");
    drop(server);
    app.run(&["doctor"]).assert_contains(1, "PROBLEM");
}

#[test]
fn live_worker_pool_is_listed_with_its_unnamed_limiters() {
    join_pool(std::process::id(), "");
    let unnamed = Limiter::builder("3/hour").pool_identity("app.py:login").build().unwrap();
    (0..4).for_each(|_| drop(unnamed.try_acquire("alice").unwrap()));
    let url = format!("pool://{}", std::process::id());
    let app = Application {
        url: url.clone(),
        prefix: "paceline".into(),
        store: get_pool_store().unwrap(),
    };
    app.run(&["stores"]).assert_contains(0, &url);
    run_command(&mut build_command(&["top"])).assert_contains(2, &url);
    let limiter = &app.query(&["limiters"])[0];
    assert_eq!(limiter["identity"], "app.py:login");
    assert_eq!(app.query(&["top", "--limited"])["keys"][0]["key"], "alice");
    app.run(&["reset", limiter["name"].as_str().unwrap(), "alice"]).assert_contains(0, "is reset");
    assert!(unnamed.try_acquire("alice").unwrap().allowed());
}

#[test]
fn watch_prints_each_scan_and_ends_when_its_reader_does() {
    let directory = tempfile::tempdir().unwrap();
    let app = Application::new(&format!("file://{}", directory.path().display()));
    let api = app.build_limiter("api", "1000/hour");
    api.try_acquire("k").unwrap();
    let arguments = ["top", "--watch", "--json", "--store", &app.url, "--prefix", &app.prefix];
    let mut process = build_command(&arguments).stdout(Stdio::piped()).spawn().unwrap();
    let mut counts = BufReader::new(process.stdout.take().unwrap()).lines().map(|line| {
        serde_json::from_str::<Value>(&line.unwrap()).unwrap()["keys"][0]["rules"][0]["used"]
            .clone()
    });
    assert_eq!(counts.next().unwrap(), 1);
    api.try_acquire("k").unwrap();
    assert!(counts.by_ref().take(30).any(|used| used == 2));
    drop(counts);
    assert!(process.wait().unwrap().success());
}

#[test]
fn check_explains_limits_and_policy_files() {
    let check = |argument: &str| run_command(&mut build_command(&["check", argument]));
    check("10 RPM; 8 concurrent").assert_contains(0, "at most 10 in any interval of 1m");
    check("5/month calendar from 2027-01-31").assert_contains(0, "the current one ends at");
    check("5 per fortnight").assert_contains(2, "fortnight");
    check("missing.toml").assert_contains(2, "cannot read policy");
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("limits");
    std::fs::write(&path, "[limiters.api]\nlimit = '2/s burst 9'").unwrap();
    check(path.to_str().unwrap()).assert_contains(0, "up to 9 at once");
    std::fs::write(&path, "[limiters.api]\nlimit = '2/s'\nkeys = { a = 'x' }").unwrap();
    check(path.to_str().unwrap()).assert_contains(2, "line 3");
}

#[test]
fn bad_arguments_exit_with_2_and_create_no_store() {
    let directory = tempfile::tempdir().unwrap();
    let missing = directory.path().join("typo");
    for (arguments, expected) in [
        (
            &["limiters", "--store", &format!("file://{}", missing.display())][..],
            "there is no store at",
        ),
        (
            &[
                "limiters",
                "--store",
                &format!("shm://typo?directory={}", directory.path().display()),
            ],
            "there is no store at",
        ),
        (&["limiters", "--store", MEMORY], "private to the process"),
        (&["limiters", "--store", "pool://0"], "no worker pool"),
        (&["block", "api", "k", "soon"], "soon"),
        (&["top", "--limit", "5/s"], "give its NAME"),
        (&["stats"], "Usage"),
    ] {
        run_command(&mut build_command(arguments)).assert_contains(2, expected);
    }
    assert!(!missing.exists());
    let help =
        run_command(build_command(&["--help"]).env("PACELINE_STORE", "redis://:secret@localhost"));
    help.assert_contains(0, "Exit codes");
    assert!(!help.stdout.contains("secret"));
}

/// The words of `text`, with each duration replaced, since those depend on the time.
fn list_stable_words(text: &str) -> Vec<&str> {
    let is_duration = |word: &str| {
        word.starts_with(|first: char| first.is_ascii_digit())
            && word.ends_with(['d', 'h', 'm', 's'])
            && word
                .chars()
                .all(|character| character.is_ascii_digit() || "dhms".contains(character))
    };
    text.split_whitespace().map(|word| if is_duration(word) { "DURATION" } else { word }).collect()
}

#[test]
fn manual_shows_the_real_output() {
    let server = RedisServer::start();
    let (url, prefix) = (server.url(), "paceline".into());
    let app = Application {
        store: Store::builder(&url).timeout(TEST_TIMEOUT).build().unwrap(),
        url,
        prefix,
    };
    let api = app.build_limiter("api", "60/minute; 1000/month calendar");
    for claim in [("acme", 42), ("globex", 60), ("initech", 7)] {
        api.try_acquire(claim).unwrap();
    }
    api.block("acme", secs(900)).unwrap();
    app.build_limiter("login", "5/minute").try_acquire("192.0.2.7").unwrap();
    let (exports, plan) = (app.build_limiter("exports", "10/day"), "100/day".parse().unwrap());
    exports.try_acquire(Claim::new("acme").cost(30).limit(&plan)).unwrap();

    let blocks = include_str!("../../../docs/operations.md").split("```console\n").skip(1);
    let examples =
        blocks.flat_map(|block| block.split("```").next().unwrap().split("$ paceline ").skip(1));
    let checked = examples.map(|example| {
        let (arguments, expected) = example.split_once('\n').unwrap();
        let mut shell = Command::new("sh");
        shell.args(["-c", &format!("\"$0\" {arguments}"), env!("CARGO_BIN_EXE_paceline")]);
        let output = run_command(shell.env("PACELINE_STORE", &app.url));
        assert_eq!(list_stable_words(&output.stdout), list_stable_words(expected), "{arguments}");
    });
    assert_eq!(checked.count(), 7);
}
