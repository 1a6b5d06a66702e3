//! URLs, permissions, the fallback, and files that disappear.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::Path;

use paceline::{ErrorKind, Limiter, Store};

use super::child::{ChildProcess, get_child_argument};
use super::{TestSegment, build_limiter, get_user_id};
use crate::support::{assert_error, find_log_lines, secs};

/// The mapping reports a bad directory at the first call, and the fallback when it is opened.
#[track_caller]
fn assert_both_engines_fail(url: &str, message: &str) {
    assert_error(
        build_limiter("1/s", Store::builder(url)).try_acquire("k"),
        ErrorKind::Store,
        message,
    );
    assert_error(Store::open(&format!("{url}&engine=file")), ErrorKind::Store, message);
}

#[test]
fn invalid_url_is_a_config_error() {
    let long_name = format!("shm://{}", "n".repeat(101));
    for url in ["shm://", "shm:///a", "shm://a/b", "shm://a:1", "shm://u@a", "shm://é", &long_name]
    {
        assert_error(Store::open(url), ErrorKind::Config, "shm://NAME");
    }
    for url in ["shm://a?size=1", "shm://a?directory=relative", "shm://a?engine=lmdb"] {
        assert_error(Store::open(url), ErrorKind::Config, url.split_once('?').unwrap().1);
    }
    let unnamed = Limiter::builder("1/s").store(Store::open("shm://app").unwrap());
    assert_error(unnamed.build(), ErrorKind::Config, "name");
}

#[test]
fn directory_and_file_are_private() {
    let segment = TestSegment::new();
    build_limiter("1/s", segment.build_store()).try_acquire("k").unwrap();
    let get_mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(get_mode(&segment.get_user_directory()), 0o700);
    let files = fs::read_dir(segment.get_user_directory()).unwrap();
    assert_eq!(files.map(|file| get_mode(&file.unwrap().path())).collect::<Vec<_>>(), [0o600]);
}

#[test]
fn directory_of_another_user_is_refused() {
    if let Some(url) = get_child_argument() {
        return assert_both_engines_fail(
            &url,
            "belongs to user 65534, not to this process's user 0",
        );
    }
    // The child is user 0 of a user namespace, in which every other owner appears as 65534.
    let segment = TestSegment::new();
    let planted = segment.root.path().join("paceline-0");
    fs::create_dir(&planted).unwrap();
    let mounts = match get_user_id() {
        0 => chown(&planted, Some(1234), None).map(|()| "true".into()).unwrap(),
        _ => format!("mount --rbind /usr {}", planted.display()),
    };
    ChildProcess::spawn_test_with_mounts(&mounts, &segment.get_url()).finish();
    assert_eq!(fs::read_dir(planted).unwrap().count(), 0);
}

#[test]
fn directory_that_others_can_access_is_refused() {
    let segment = TestSegment::new();
    fs::create_dir(segment.get_user_directory()).unwrap();
    fs::set_permissions(segment.get_user_directory(), Permissions::from_mode(0o770)).unwrap();
    assert_both_engines_fail(&segment.get_url(), "has mode 770");
}

#[test]
fn symbolic_links_are_not_followed() {
    let (segment, target) = (TestSegment::new(), TestSegment::new());
    build_limiter("1/s", target.build_store()).try_acquire("k").unwrap();
    symlink(target.get_user_directory(), segment.get_user_directory()).unwrap();
    assert_both_engines_fail(&segment.get_url(), "is a symbolic link");

    let link = target.get_user_directory().join("store-link");
    symlink(target.get_path(), link).unwrap();
    let store = Store::builder(&target.get_url().replace("//test", "//link"));
    assert_error(build_limiter("1/s", store).try_acquire("k"), ErrorKind::Store, "symbolic link");
}

#[test]
fn read_only_dev_shm_falls_back_to_a_file_store() {
    if get_child_argument().is_some() {
        let limiter = build_limiter("1/hour", Store::builder("shm://app"));
        assert_eq!([0, 1].map(|_| limiter.try_acquire("k").unwrap().allowed()), [true, false]);
        return assert!(Path::new("/tmp/paceline-0/store-app.sqlite/paceline.sqlite").exists());
    }
    let mounts = "mount -t tmpfs -o ro tmpfs /dev/shm && mount -t tmpfs tmpfs /tmp";
    ChildProcess::spawn_test_with_mounts(mounts, "").finish();
}

#[test]
fn process_joins_the_new_file_after_its_file_is_deleted() {
    let segment = TestSegment::new();
    let path = segment.get_path().display().to_string();
    assert!(find_log_lines(&path).is_empty());
    let old_worker = build_limiter("10/hour", segment.build_store());
    old_worker.try_acquire("k").unwrap();
    fs::remove_dir_all(segment.get_user_directory()).unwrap();
    segment.clock.advance(secs(1)).unwrap();
    let new_worker = build_limiter("10/hour", segment.reopen_store());
    let calls =
        (0..20).map(|index| [&new_worker, &old_worker][index % 2].try_acquire("k").unwrap());
    assert_eq!(calls.filter(|decision| decision.allowed()).count(), 10);
    assert!(matches!(&find_log_lines(&path)[..], [line] if line.contains("deleted while in use")));
}

#[test]
fn closed_and_reused_descriptor_is_never_written_to() {
    let Some(root) = get_child_argument() else {
        let segment = TestSegment::new();
        ChildProcess::spawn_test(segment.root.path().to_str().unwrap()).finish();
        return;
    };
    let limiter = build_limiter("2/hour", Store::builder(&format!("shm://app?directory={root}")));
    limiter.try_acquire("k").unwrap();
    // SAFETY: no pointers. This is what a daemonizing application does, in a process of its own.
    (3..64).for_each(|descriptor| _ = unsafe { libc::close(descriptor) });
    let own_files = [0, 1, 2].map(|index| fs::File::create(format!("{root}/{index}")).unwrap());
    assert!((0..3000).all(|key| limiter.try_acquire(key).unwrap().allowed()));
    assert_eq!(limiter.try_acquire("k").unwrap().used(), 2);
    assert_eq!(own_files.map(|file| file.metadata().unwrap().len()), [0; 3]);
}
