//! The shared file: its header, and the extents that hold the shards' regions.
//!
//! The file is sparse. Each shard has two extents of every power-of-two size, so a new region is
//! built beside the current one, and no allocator state exists for a crash to damage.

use std::fs::{self, File, Metadata, OpenOptions};
use std::io;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, OnceLock};

use super::entry::{OFFSET_BITS, RowKey};
use super::error::{SegmentError, SegmentResult, Structure};
use super::region::TAG_BITS;
use super::word::{load_checked, store_checked};
use crate::runtime::fork::{ForkStage, register_fork_hook};
use crate::runtime::sync::lock;
use crate::store::operation::generate_epoch;
use crate::store::shared_memory::directory::{add_path_context, check_private};
use crate::store::shared_memory::system::{self, MUTEX_WORDS, Mapping, MutexType, RobustMutex};

/// Increment this on any change to the layout, the hash or the encoding of a row.
pub(in crate::store) const LAYOUT_VERSION: u64 = 1;
/// C libraries lay out a mutex differently.
pub(in crate::store) const C_LIBRARY: &str =
    if cfg!(target_env = "musl") { "musl" } else { "glibc" };
const MAGIC: u64 = u64::from_le_bytes(*b"PACESHM\0");

pub(super) const PAGE_BYTES: usize = 4096;
pub(super) const PAGE_WORDS: usize = PAGE_BYTES / 8;
/// One page less than offsets can address, so that a region's length is a valid offset too.
pub(super) const MAX_REGION_PAGES: usize = (1 << OFFSET_BITS) / PAGE_WORDS - 1;
const SIZE_CLASS_COUNT: usize = MAX_REGION_PAGES.ilog2() as usize + 2;
/// One bit of the commit mask each.
const MAX_SHARD_COUNT: usize = 64;
const MIN_BYTES_PER_SHARD: usize = 32 * 1024;
const FIRST_EXTENT_OFFSET: u64 = 64 * 1024;

// Word indices in the header. The first two keep their meaning in every layout version.
const MAGIC_INDEX: usize = 0;
const VERSION_INDEX: usize = 1;
const C_LIBRARY_INDEX: usize = 2;
const SHARD_COUNT_INDEX: usize = 3;
const SECRET_INDEX: usize = 4;
const SECRET_WORDS: usize = 17;
const COMMIT_MASK_INDEX: usize = 24;
const FIRST_SHARD_INDEX: usize = 32;
/// Two cache lines, since processors prefetch them in pairs.
const SHARD_WORDS: usize = 16;

/// Held while a mapping is installed, so that `fork` does not copy a half-initialized `OnceLock`.
static INSTALLING_MAPPING: Mutex<()> = Mutex::new(());

/// The control words that follow a shard's mutex.
#[derive(Clone, Copy)]
pub(super) enum ShardField {
    /// The extent of the current region.
    Extent = MUTEX_WORDS as isize,
    /// Nonzero while a write or a rebuild is in progress.
    Journal,
    /// During a rebuild, the extents that it moves from and to.
    SourceExtent,
    TargetExtent,
}

#[derive(Clone, Copy)]
pub(super) struct ShardControl<'a>(&'a [AtomicU64; SHARD_WORDS]);

impl<'a> ShardControl<'a> {
    #[inline]
    pub fn get_mutex(self) -> RobustMutex<'a> {
        RobustMutex(self.0.first_chunk().expect("SHARD_WORDS exceeds MUTEX_WORDS"))
    }

    #[inline]
    pub fn get_word(self, field: ShardField) -> &'a AtomicU64 {
        &self.0[field as usize]
    }

    #[inline]
    pub fn load_extent(self, field: ShardField) -> SegmentResult<Extent> {
        let value = load_checked(self.get_word(field), Structure::Header)?;
        let extent = Extent { page_count: (value >> 1) as usize, is_second: value & 1 == 1 };
        if extent.page_count > MAX_REGION_PAGES {
            return Err(SegmentError::Damaged(Structure::Header));
        }
        Ok(extent)
    }
}

/// Where a shard's region lies. A shard with no region has no pages.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) struct Extent {
    pub page_count: usize,
    /// Which of the shard's two extents of this size class.
    pub is_second: bool,
}

impl Extent {
    pub fn encode(self) -> u64 {
        (self.page_count as u64) << 1 | u64::from(self.is_second)
    }

    #[inline]
    fn get_size_class(self) -> usize {
        self.page_count.next_power_of_two().ilog2() as usize
    }

    /// In bytes from the start of its size class.
    #[inline]
    fn get_offset_in_class(self, shard_index: usize) -> usize {
        (2 * shard_index + usize::from(self.is_second)) * (PAGE_BYTES << self.get_size_class())
    }

    #[inline]
    fn get_file_offset(self, shard_index: usize) -> u64 {
        get_class_offset(self.get_size_class()) + self.get_offset_in_class(shard_index) as u64
    }
}

#[inline]
fn get_class_bytes(size_class: usize) -> usize {
    (2 * MAX_SHARD_COUNT * PAGE_BYTES) << size_class
}

#[inline]
fn get_class_offset(size_class: usize) -> u64 {
    FIRST_EXTENT_OFFSET + (get_class_bytes(size_class) - get_class_bytes(0)) as u64
}

fn count_header_pages(shard_count: usize) -> usize {
    (FIRST_SHARD_INDEX + shard_count * SHARD_WORDS).div_ceil(PAGE_WORDS)
}

/// Where a segment is, in a directory that is known to be private.
pub(in crate::store) struct SegmentLocation {
    pub path: PathBuf,
    /// Kept open for as long as the segment is mapped.
    pub membership: Option<File>,
}

pub(super) struct Segment {
    pub path: PathBuf,
    /// The segment's file and the location's `membership`. `None` only during `drop`.
    files: Option<(File, Option<File>)>,
    /// The device and inode numbers.
    identity: (u64, u64),
    header: Mapping,
    /// Mapped on first use, and never unmapped while the segment is open.
    size_classes: [OnceLock<Mapping>; SIZE_CLASS_COUNT],
    /// A length that the file has been seen to have.
    verified_length: AtomicU64,
    /// Random for each segment, so that clients cannot choose keys that collide.
    hash_secret: [u8; SECRET_WORDS * 8],
    pub mutex_type: MutexType,
    pub shard_count: usize,
    /// This process's `max_bytes`, less the header.
    pub max_pages: usize,
}

fn get_identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}

fn get_open_options() -> OpenOptions {
    let mut options = OpenOptions::new();
    options.read(true).write(true).mode(0o600).custom_flags(libc::O_NOFOLLOW);
    options
}

fn get_shard_control(header: &Mapping, shard_index: usize) -> ShardControl<'_> {
    ShardControl(&header.words()[FIRST_SHARD_INDEX..].as_chunks().0[shard_index])
}

/// The low half is the C library, and the high half a checksum of the hash secret.
fn compute_library_word(hash_secret: &[u8]) -> u64 {
    u64::from(crc32fast::hash(hash_secret)) << 8 | u64::from(C_LIBRARY.as_bytes()[0])
}

fn read_hash_secret(words: &[AtomicU64]) -> [u8; SECRET_WORDS * 8] {
    let mut secret = [0; SECRET_WORDS * 8];
    for (bytes, word) in secret.as_chunks_mut().0.iter_mut().zip(&words[SECRET_INDEX..]) {
        *bytes = word.load(Ordering::Relaxed).to_le_bytes();
    }
    secret
}

fn write_header(file: &File, max_bytes: usize) -> io::Result<()> {
    let shard_count = 1 << (max_bytes / MIN_BYTES_PER_SHARD).clamp(1, MAX_SHARD_COUNT).ilog2();
    let header_bytes = count_header_pages(shard_count) * PAGE_BYTES;
    system::allocate_range(file, 0, header_bytes)?;
    let header = Mapping::new(file, 0, header_bytes)?;
    let words = header.words();
    words[MAGIC_INDEX].store(MAGIC, Ordering::Relaxed);
    store_checked(&words[VERSION_INDEX], LAYOUT_VERSION);
    store_checked(&words[SHARD_COUNT_INDEX], shard_count as u64);
    let random_state = ahash::RandomState::new();
    for word in &words[SECRET_INDEX..][..SECRET_WORDS] {
        word.store(random_state.hash_one(generate_epoch()), Ordering::Relaxed);
    }
    store_checked(&words[C_LIBRARY_INDEX], compute_library_word(&read_hash_secret(words)));
    for control in (0..shard_count).map(|index| get_shard_control(&header, index)) {
        control.get_mutex().initialize()?;
        control.0[MUTEX_WORDS..].iter().for_each(|word| store_checked(word, 0));
    }
    Ok(())
}

/// The file gets its name only when its header is complete, so an invalid header is damage.
fn create_file(path: &Path, max_bytes: usize) -> io::Result<()> {
    let draft_name = format!("draft-{}-{:x}", std::process::id(), generate_epoch());
    let draft_path = path.with_file_name(draft_name);
    let draft = get_open_options().create_new(true).open(&draft_path)?;
    let result = write_header(&draft, max_bytes).and_then(|()| fs::hard_link(&draft_path, path));
    fs::remove_file(&draft_path)?;
    result.or_else(|error| match error.kind() {
        io::ErrorKind::AlreadyExists => Ok(()),
        _ => Err(error),
    })
}

/// Returns the shard count. `words` is the first page.
fn validate_header(words: &[AtomicU64], path: &Path) -> SegmentResult<usize> {
    let load_field = |index: usize| load_checked(&words[index], Structure::Header);
    let report_incompatible = |message: String| {
        Err(io::Error::other(format!("{path:?} {message}, or choose another store name")).into())
    };
    if words[MAGIC_INDEX].load(Ordering::Relaxed) != MAGIC {
        return Err(SegmentError::Damaged(Structure::Header));
    }
    let version = load_field(VERSION_INDEX)?;
    if version != LAYOUT_VERSION {
        return report_incompatible(format!(
            "has layout version {version}, and this release reads version {LAYOUT_VERSION}: \
             use one release of Paceline in all of its processes"
        ));
    }
    let difference = load_field(C_LIBRARY_INDEX)? ^ compute_library_word(&read_hash_secret(words));
    if difference as u8 != 0 {
        return report_incompatible(format!(
            "was created with a C library other than {C_LIBRARY}: use one in all of its processes"
        ));
    }
    let shard_count = load_field(SHARD_COUNT_INDEX)? as usize;
    if difference != 0 || !shard_count.is_power_of_two() || shard_count > MAX_SHARD_COUNT {
        return Err(SegmentError::Damaged(Structure::Header));
    }
    Ok(shard_count)
}

impl Segment {
    /// Opens the file at `location`, creating it if necessary.
    pub fn open(location: SegmentLocation, max_bytes: usize) -> SegmentResult<Self> {
        register_fork_hook(ForkStage::SharedMemoryStore, || Box::new(lock(&INSTALLING_MAPPING)));
        let SegmentLocation { path, membership } = location;
        let file = match get_open_options().open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                create_file(&path, max_bytes).and_then(|()| get_open_options().open(&path))
            }
            result => result,
        };
        let file = file.map_err(|error| add_path_context(error, "open", &path))?;
        let metadata = file.metadata()?;
        check_private(&path, &metadata)?;
        let check_length = |page_count: usize| match metadata.len() / PAGE_BYTES as u64 {
            stored_count if stored_count >= page_count as u64 => Ok(()),
            _ => Err(SegmentError::Damaged(Structure::Header)),
        };
        check_length(1)?;
        let header = Mapping::new(&file, 0, count_header_pages(MAX_SHARD_COUNT) * PAGE_BYTES)?;
        let shard_count = validate_header(header.words(), &path)?;
        check_length(count_header_pages(shard_count))?;
        Ok(Self {
            path,
            files: Some((file, membership)),
            identity: get_identity(&metadata),
            size_classes: [const { OnceLock::new() }; SIZE_CLASS_COUNT],
            verified_length: metadata.len().into(),
            hash_secret: read_hash_secret(header.words()),
            header,
            mutex_type: MutexType::detect()?,
            shard_count,
            max_pages: (max_bytes / PAGE_BYTES).saturating_sub(count_header_pages(shard_count)),
        })
    }

    /// A daemonizing application may close every descriptor, and then reuse the numbers.
    fn get_file(&self) -> SegmentResult<&File> {
        let file = self.files.as_ref().map(|files| &files.0);
        file.filter(|file| file.metadata().is_ok_and(|found| get_identity(&found) == self.identity))
            .ok_or(SegmentError::DescriptorClosed)
    }

    /// False once the file has been deleted or replaced, or its descriptor closed. It does not use
    /// the path, which a process that has changed its user may be unable to search.
    pub fn is_attached(&self) -> bool {
        self.get_file().is_ok_and(|file| file.metadata().is_ok_and(|found| found.nlink() > 0))
    }

    pub fn is_same_file(&self, other: &Self) -> bool {
        self.identity == other.identity
    }

    /// Returns the shard index and the tag of `key`.
    #[inline]
    pub fn hash_key(&self, key: &RowKey<'_>) -> (usize, u32) {
        let hash = xxhash_rust::xxh3::xxh3_64_with_secret(key.text.as_bytes(), &self.hash_secret)
            ^ key.keyspace_id.rotate_left(key.kind as u32);
        (hash as usize & (self.shard_count - 1), (hash >> (64 - TAG_BITS)) as u32)
    }

    #[inline]
    pub fn get_shard_control(&self, shard_index: usize) -> ShardControl<'_> {
        get_shard_control(&self.header, shard_index)
    }

    /// Bit `n` is set while shard `n` holds a committed journal of a call that spans shards.
    pub fn get_commit_mask(&self) -> &AtomicU64 {
        &self.header.words()[COMMIT_MASK_INDEX]
    }

    /// The pages of each shard, counting the larger extent of one that is being rebuilt.
    pub fn list_page_counts(&self) -> impl Iterator<Item = usize> {
        (0..self.shard_count).map(|index| {
            let control = self.get_shard_control(index);
            let count_pages = |field| control.load_extent(field).unwrap_or_default().page_count;
            count_pages(ShardField::TargetExtent).max(count_pages(ShardField::Extent))
        })
    }

    pub fn get_used_bytes(&self) -> usize {
        (count_header_pages(self.shard_count) + self.list_page_counts().sum::<usize>()) * PAGE_BYTES
    }

    /// The free pages of the file system, if it has a size.
    pub fn count_free_pages(&self) -> SegmentResult<Option<usize>> {
        let size = system::get_file_system_size(self.get_file()?);
        Ok(size.map(|(_, available_bytes)| available_bytes as usize / PAGE_BYTES))
    }

    /// The words of `extent`, which is not empty and has been allocated.
    #[inline]
    pub fn map_extent(&self, shard_index: usize, extent: Extent) -> SegmentResult<&[AtomicU64]> {
        let end = extent.get_file_offset(shard_index) + (extent.page_count * PAGE_BYTES) as u64;
        let mapping = match self.size_classes[extent.get_size_class()].get() {
            Some(mapping) if end <= self.verified_length.load(Ordering::Relaxed) => mapping,
            _ => self.map_size_class(extent.get_size_class(), end)?,
        };
        let first_word = extent.get_offset_in_class(shard_index) / 8;
        Ok(&mapping.words()[first_word..][..extent.page_count * PAGE_WORDS])
    }

    #[cold]
    fn map_size_class(&self, size_class: usize, min_length: u64) -> SegmentResult<&Mapping> {
        let file = self.get_file()?;
        let length = file.metadata()?.len();
        if length < min_length {
            return Err(SegmentError::Damaged(Structure::Header));
        }
        self.verified_length.fetch_max(length, Ordering::Relaxed);
        let _fork_guard = lock(&INSTALLING_MAPPING);
        if let Some(mapping) = self.size_classes[size_class].get() {
            return Ok(mapping);
        }
        let mapping = Mapping::new(file, get_class_offset(size_class), get_class_bytes(size_class))
            .map_err(|error| add_path_context(error, "map", &self.path))?;
        Ok(self.size_classes[size_class].get_or_init(|| mapping))
    }

    pub fn allocate_extent(&self, shard_index: usize, extent: Extent) -> SegmentResult<()> {
        let (offset, length) =
            (extent.get_file_offset(shard_index), extent.page_count * PAGE_BYTES);
        system::allocate_range(self.get_file()?, offset, length)
            .map_err(|error| add_path_context(error, "extend", &self.path).into())
    }

    pub fn release_extent(&self, shard_index: usize, extent: Extent) -> SegmentResult<()> {
        if extent.page_count > 0 {
            let (offset, length) =
                (extent.get_file_offset(shard_index), extent.page_count * PAGE_BYTES);
            // A file system that cannot punch holes keeps the pages for the extent's next use.
            let _ = system::release_range(self.get_file()?, offset, length);
        }
        Ok(())
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        if self.get_file().is_err() {
            // The descriptor numbers may now belong to the application's own files.
            std::mem::forget(self.files.take());
        }
    }
}
