//! Damage anywhere in a shared mapping gives a result or a store error: no panic, signal or hang.
//! Fuzzing builds skip the entries' checksums, and control words can get a valid parity byte.

#![no_main]

use std::fs::{self, OpenOptions};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::LazyLock;
use std::time::Duration;

use libfuzzer_sys::arbitrary::{self, Arbitrary};
use paceline::{ErrorKind, ManualClock, Store};
use paceline_fuzz::{Scenario, build_store};
use tempfile::TempDir;

/// One store for all runs, since a store stays mapped for a while after it is dropped.
static FIXTURE: LazyLock<(TempDir, Store, ManualClock)> = LazyLock::new(|| {
    let root = tempfile::tempdir().unwrap();
    let (store, clock) = build_store(&format!("shm://fuzz?directory={}", root.path().display()));
    (root, store.max_bytes(64 * 1024).timeout(Duration::from_millis(1)).build().unwrap(), clock)
});

#[derive(Arbitrary, Debug)]
struct Edit {
    /// Counts the words of the pages in use.
    word_index: u16,
    change: Change,
    has_valid_parity: bool,
}

#[derive(Arbitrary, Debug)]
enum Change {
    Replace(u64),
    Add(i16),
    FlipBit(u8),
    /// Two offsets, as in a journal, a slot or an entry's sizes.
    Pair(u16, u16),
}

fn apply_edits(path: &Path, edits: &[Edit]) {
    let contents = fs::read(path).unwrap();
    let file = OpenOptions::new().write(true).open(path).unwrap();
    let pages = (0..).step_by(4096).zip(contents.chunks(4096));
    let page_offsets: Vec<usize> =
        pages.filter(|page| *page.1 != [0; 4096]).map(|page| page.0).collect();
    for Edit { word_index, change, has_valid_parity } in edits {
        let byte_index = usize::from(*word_index) * 8;
        let offset = page_offsets[byte_index / 4096 % page_offsets.len()] + byte_index % 4096;
        let old_word = u64::from_le_bytes(*contents[offset..].first_chunk().unwrap());
        let mut bytes = u64::to_le_bytes(match *change {
            Change::Replace(word) => word,
            Change::Add(difference) => old_word.wrapping_add_signed(difference.into()),
            Change::FlipBit(bit_index) => old_word ^ 1 << (bit_index % 64),
            Change::Pair(high, low) => u64::from(high) << 27 | u64::from(low),
        });
        if *has_valid_parity {
            bytes[7] = bytes[..7].iter().fold(0xa5, |parity, byte| parity ^ byte);
        }
        file.write_all_at(&bytes, offset as u64).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(|input: (Scenario, Vec<Edit>)| {
    let ((scenario, edits), (root, store, clock)) = (input, &*FIXTURE);
    let get_user_directory = || root.path().read_dir().unwrap().next().unwrap().unwrap().path();
    let damage_store = || apply_edits(&get_user_directory().join("store-fuzz"), &edits);
    let (limiter, mut errors) = scenario.run(store.clone(), clock, damage_store);
    // These rebuild both regions.
    errors.extend((0..60).filter_map(|key| limiter.try_acquire(key).err()));
    assert!(errors.iter().all(|error| error.kind() == ErrorKind::Store), "{errors:?}");
    // The next run's first call, a second later, creates a new file.
    fs::remove_dir_all(get_user_directory()).unwrap();
});
