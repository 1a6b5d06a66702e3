//! Bytes that Paceline did not write.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::FileExt;

use paceline::{ErrorKind, EventLog, Limiter, Result};

use super::{TestSegment, build_limiter};
use crate::support::{assert_error, ms};

fn open_file(segment: &TestSegment) -> File {
    OpenOptions::new().read(true).write(true).open(segment.get_path()).unwrap()
}

#[test]
fn any_changed_byte_gives_a_store_error_or_the_correct_result() {
    let segment = TestSegment::new();
    let run_calls = |max_bytes: usize, is_first: bool| -> Vec<Result<u64>> {
        let store = segment.reopen_store().max_bytes(max_bytes).timeout(ms(1)).build().unwrap();
        let limiter = Limiter::builder("9/hour; 9/day burst 9").name("api").store(store.clone());
        let log = EventLog::builder("9/hour").name("api").store(store).build().unwrap();
        let limiter = limiter.build().unwrap();
        let keys = 0..if is_first { 3 } else { 24 };
        let mut results: Vec<_> =
            keys.map(|key| limiter.try_acquire(key).map(|d| d.used())).collect();
        results.push(log.add("k", if is_first { "a" } else { "b" }).map(|added| added.used()));
        results
    };
    run_calls(64 * 1024, true).into_iter().for_each(|result| assert_eq!(result.unwrap(), 1));
    let (file, original) = (open_file(&segment), std::fs::read(segment.get_path()).unwrap());
    let expected: Vec<_> = run_calls(64 * 1024, false).into_iter().map(Result::unwrap).collect();

    let (mut random, mut error_count) = (fastrand::Rng::with_seed(1), 0);
    let used_words = original.chunks(8).enumerate().filter(|(_, word)| *word != [0; 8]);
    let header_words = 0..64;
    for word_index in
        header_words.chain(used_words.map(|(index, _)| index).filter(|index| *index >= 64))
    {
        let offset = word_index * 8 + random.usize(..8);
        file.write_all_at(&original, 0).unwrap();
        file.write_all_at(&[original[offset] ^ random.u8(1..)], offset as u64).unwrap();
        for (result, expected) in run_calls(64 * 1024, false).into_iter().zip(&expected) {
            match result {
                Ok(used) => assert_eq!(used, *expected, "offset {offset}"),
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::Store);
                    error_count += 1;
                }
            }
        }
    }
    assert!(error_count > 500, "{error_count}");
}

#[test]
fn damaged_record_fails_only_its_own_key_until_that_is_reset() {
    let segment = TestSegment::new();
    let limiter = build_limiter("5/hour", segment.build_store());
    limiter.try_acquire("damaged!").unwrap();
    let contents = std::fs::read(segment.get_path()).unwrap();
    let offset = contents.chunks(8).position(|word| word == b"damaged!").unwrap() * 8;
    open_file(&segment).write_all_at(b"DAMAGED", offset as u64).unwrap();
    // These rebuild its region.
    assert!((0..3000).all(|key| limiter.try_acquire(key).unwrap().allowed()));
    assert_error(limiter.try_acquire("damaged!"), ErrorKind::Store, "record cannot be read");
    limiter.reset("damaged!").unwrap();
    assert_eq!(limiter.try_acquire("damaged!").unwrap().used(), 1);
}

#[test]
fn truncated_file_is_reported_and_left_unchanged() {
    for length in [0, 100, 4096, 64 * 1024] {
        let segment = TestSegment::new();
        build_limiter("5/hour", segment.build_store()).try_acquire("k").unwrap();
        open_file(&segment).set_len(length).unwrap();
        let limiter = build_limiter("5/hour", segment.reopen_store());
        for message in ["damaged", segment.get_path().to_str().unwrap()] {
            assert_error(limiter.try_acquire("k"), ErrorKind::Store, message);
        }
        assert_eq!(open_file(&segment).metadata().unwrap().len(), length);
    }
}

#[test]
fn other_layout_version_is_refused() {
    let segment = TestSegment::new();
    build_limiter("5/hour", segment.build_store()).try_acquire("k").unwrap();
    // The second word holds the version, with a parity byte.
    let version_word = 2 | (2 ^ 0xa5u64) << 56;
    open_file(&segment).write_all_at(&version_word.to_ne_bytes(), 8).unwrap();
    let limiter = build_limiter("5/hour", segment.reopen_store());
    assert_error(limiter.try_acquire("k"), ErrorKind::Store, "has layout version 2");
}
