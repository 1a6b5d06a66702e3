//! All the unsafe code of shared memory and pool storage: system calls that `std` lacks.
//!
//! Invariants:
//! 1. Other processes write to a mapping, so it is exposed only as `AtomicU64`s, for which every
//!    bit pattern is valid. Callers validate the values and index with bounds checks.
//! 2. Access to a page that the file does not back raises SIGBUS. Callers access only ranges that
//!    were passed to `allocate_range` and that lie within the file, which never shrinks.
//! 3. The words of a mutex are written only by `pthread_mutex_*`. Its type is verified before each
//!    lock, because the C library trusts that field.
//! 4. A `MutexGuard` borrows its mapping and is not `Send`, so the locking thread unlocks the mutex
//!    before it is unmapped, as the kernel's list of robust mutexes requires.

use std::ffi::{CString, c_int};
use std::io;
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

fn check_status(status: c_int) -> io::Result<()> {
    if status == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// For functions that return the error number.
fn check_error_number(number: c_int) -> io::Result<()> {
    if number == 0 { Ok(()) } else { Err(io::Error::from_raw_os_error(number)) }
}

fn to_c_string(path: &Path) -> io::Result<CString> {
    Ok(CString::new(path.as_os_str().as_bytes())?)
}

pub fn get_user_id() -> u32 {
    // SAFETY: no arguments, and no failure.
    unsafe { libc::geteuid() }
}

/// Whether the effective user can create files in `directory`.
pub fn is_writable(directory: &Path) -> bool {
    to_c_string(directory).is_ok_and(|path| {
        let mode = libc::W_OK | libc::X_OK;
        // SAFETY: `path` is a C string.
        unsafe { libc::faccessat(libc::AT_FDCWD, path.as_ptr(), mode, libc::AT_EACCESS) == 0 }
    })
}

pub fn is_process_alive(pid: u32) -> bool {
    let Ok(pid @ 1..) = libc::pid_t::try_from(pid) else { return false };
    // SAFETY: no pointers. Signal 0 only tests for existence.
    let result = check_status(unsafe { libc::kill(pid, 0) });
    !result.is_err_and(|error| error.raw_os_error() == Some(libc::ESRCH))
}

pub fn create_fifo(path: &Path) -> io::Result<()> {
    let path = to_c_string(path)?;
    // SAFETY: `path` is a C string.
    check_status(unsafe { libc::mkfifo(path.as_ptr(), 0o600) })
}

/// Runs a program to its end with an empty environment and with `descriptors` closed. Unlike
/// `std::process::Command`, this can close descriptors without a `fork` of the whole process.
pub fn run_program(arguments: &[&Path], descriptors: &[c_int]) -> io::Result<()> {
    let arguments: Vec<_> = arguments.iter().copied().map(to_c_string).collect::<Result<_, _>>()?;
    let pointers = arguments.iter().map(|argument| argument.as_ptr().cast_mut());
    let argv: Vec<_> = pointers.chain([std::ptr::null_mut()]).collect();
    let (mut actions, mut attributes) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    let (actions, attributes, mut pid) = (actions.as_mut_ptr(), attributes.as_mut_ptr(), 0);
    // SAFETY: `actions` and `attributes` are initialized before use and destroyed once. `argv`
    // and its last element, the environment, are null-terminated arrays of live C strings.
    unsafe {
        check_error_number(libc::posix_spawnattr_init(attributes))?;
        check_error_number(libc::posix_spawn_file_actions_init(actions))?;
        // Its own process group keeps it out of reach of a terminal's signals.
        libc::posix_spawnattr_setflags(attributes, libc::POSIX_SPAWN_SETPGROUP as _);
        for &descriptor in descriptors {
            libc::posix_spawn_file_actions_addclose(actions, descriptor);
        }
        let environment = argv[arguments.len()..].as_ptr();
        let number =
            libc::posix_spawn(&mut pid, argv[0], actions, attributes, argv.as_ptr(), environment);
        libc::posix_spawn_file_actions_destroy(actions);
        libc::posix_spawnattr_destroy(attributes);
        check_error_number(number)?;
        // ECHILD means that the application's own handler has reaped it.
        while libc::waitpid(pid, std::ptr::null_mut(), 0) < 0
            && io::Error::last_os_error().kind() == io::ErrorKind::Interrupted
        {}
    }
    Ok(())
}

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
pub use linux::*;

#[cfg(all(target_os = "linux", target_pointer_width = "64"))]
mod linux {
    use std::ffi::c_int;
    use std::fs::File;
    use std::io;
    use std::mem::MaybeUninit;
    use std::os::fd::AsRawFd;
    use std::sync::atomic::{AtomicU64, Ordering};

    use memmap2::{MmapOptions, MmapRaw};

    use super::{check_error_number, check_status};

    /// A shared, writable mapping of part of a file.
    pub struct Mapping(MmapRaw);

    impl Mapping {
        /// The range may extend past the end of the file: see invariant 2.
        pub fn new(file: &File, offset: u64, length: usize) -> io::Result<Self> {
            assert!(offset.is_multiple_of(8));
            MmapOptions::new().offset(offset).len(length).map_raw(file).map(Self)
        }

        #[inline]
        pub fn words(&self) -> &[AtomicU64] {
            // SAFETY: the mapping is aligned and lives as long as `self`; see invariant 1.
            unsafe { std::slice::from_raw_parts(self.0.as_ptr().cast(), self.0.len() / 8) }
        }
    }

    fn call_fallocate(file: &File, mode: c_int, offset: u64, length: usize) -> io::Result<()> {
        loop {
            // SAFETY: no pointers.
            let status =
                unsafe { libc::fallocate(file.as_raw_fd(), mode, offset as _, length as _) };
            match check_status(status) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                result => return result,
            }
        }
    }

    /// Backs the range with storage, extending the file if necessary.
    pub fn allocate_range(file: &File, offset: u64, length: usize) -> io::Result<()> {
        call_fallocate(file, 0, offset, length)
    }

    /// Returns the range's storage to the file system. The file keeps its length.
    pub fn release_range(file: &File, offset: u64, length: usize) -> io::Result<()> {
        let mode = libc::FALLOC_FL_PUNCH_HOLE | libc::FALLOC_FL_KEEP_SIZE;
        call_fallocate(file, mode, offset, length)
    }

    /// The total and available bytes of the file system that holds `file`, if it has a size.
    pub fn get_file_system_size(file: &File) -> Option<(u64, u64)> {
        let mut status = MaybeUninit::uninit();
        // SAFETY: `fstatvfs` initializes `status` when it succeeds.
        let status = unsafe {
            check_status(libc::fstatvfs(file.as_raw_fd(), status.as_mut_ptr())).ok()?;
            status.assume_init()
        };
        let to_bytes = |block_count: u64| block_count.saturating_mul(status.f_frsize);
        (status.f_blocks > 0).then(|| (to_bytes(status.f_blocks), to_bytes(status.f_bavail)))
    }

    pub const MUTEX_WORDS: usize = 6;
    const _: () = assert!(size_of::<libc::pthread_mutex_t>() <= MUTEX_WORDS * 8);
    /// The word whose first four bytes are `_m_type` in musl and `__kind` in glibc.
    const MUTEX_TYPE_INDEX: usize = if cfg!(target_env = "musl") { 0 } else { 2 };

    /// A process-shared mutex that the kernel releases when its owner dies.
    #[derive(Clone, Copy)]
    pub struct RobustMutex<'a>(pub &'a [AtomicU64; MUTEX_WORDS]);

    pub enum LockError {
        Busy,
        Damaged,
    }

    /// The raw pointer makes it `!Send`.
    pub struct MutexGuard<'a>(*mut libc::pthread_mutex_t, std::marker::PhantomData<&'a ()>);

    /// The type field of a mutex that [`RobustMutex::initialize`] has prepared.
    #[derive(Clone, Copy, PartialEq)]
    pub struct MutexType([u8; 4]);

    impl MutexType {
        /// Fails where the system lacks robust process-shared mutexes.
        pub fn detect() -> io::Result<Self> {
            let words = [const { AtomicU64::new(0) }; MUTEX_WORDS];
            RobustMutex(&words).initialize()?;
            Ok(RobustMutex(&words).get_type())
        }
    }

    impl<'a> RobustMutex<'a> {
        fn as_ptr(self) -> *mut libc::pthread_mutex_t {
            self.0.as_ptr().cast_mut().cast()
        }

        #[inline]
        fn get_type(self) -> MutexType {
            let [a, b, c, d, ..] = self.0[MUTEX_TYPE_INDEX].load(Ordering::Relaxed).to_ne_bytes();
            MutexType([a, b, c, d])
        }

        /// Call this before any other thread or process can reach the mutex.
        pub fn initialize(self) -> io::Result<()> {
            let mut attributes = MaybeUninit::uninit();
            let attributes = attributes.as_mut_ptr();
            // SAFETY: `attributes` is initialized first, and owns no resource on Linux. The words
            // are large enough, aligned, and writable through a shared reference.
            unsafe {
                check_error_number(libc::pthread_mutexattr_init(attributes))?;
                let (shared, robust) = (libc::PTHREAD_PROCESS_SHARED, libc::PTHREAD_MUTEX_ROBUST);
                check_error_number(libc::pthread_mutexattr_setpshared(attributes, shared))?;
                check_error_number(libc::pthread_mutexattr_setrobust(attributes, robust))?;
                check_error_number(libc::pthread_mutex_init(self.as_ptr(), attributes))
            }
        }

        /// Also succeeds if the previous owner died, so the protected data must record for itself
        /// whether it needs recovery.
        #[inline]
        pub fn try_lock(self, expected_type: MutexType) -> Result<MutexGuard<'a>, LockError> {
            if self.get_type() != expected_type {
                return Err(LockError::Damaged);
            }
            // SAFETY: invariants 3 and 4.
            match unsafe { libc::pthread_mutex_trylock(self.as_ptr()) } {
                0 => {}
                // SAFETY: this thread now owns the mutex.
                libc::EOWNERDEAD => unsafe {
                    libc::pthread_mutex_consistent(self.as_ptr());
                },
                libc::EBUSY => return Err(LockError::Busy),
                _ => return Err(LockError::Damaged),
            }
            Ok(MutexGuard(self.as_ptr(), std::marker::PhantomData))
        }
    }

    impl Drop for MutexGuard<'_> {
        #[inline]
        fn drop(&mut self) {
            // SAFETY: invariant 4.
            unsafe { libc::pthread_mutex_unlock(self.0) };
        }
    }
}
