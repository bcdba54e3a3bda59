//! The summary of a job that SIGTERM ends.
//!
//! A Python handler would have to wait for the interpreter, and frameworks would mistake it for the
//! script's and chain to it. So this handler is native and unknown to Python, and any that the script sets
//! replaces it.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::io::Write;
use std::mem::MaybeUninit;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Once, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::prelude::*;

use crate::Result;
use crate::backend::spawn;
use crate::torch::process;

/// How long the thread that got the signal pauses. It then goes on, in case it holds a lock that the
/// summary needs.
const STANDSTILL_MILLISECONDS: c_int = 500;
const PATIENCE: Duration = Duration::from_secs(2);

struct Semaphore(UnsafeCell<MaybeUninit<libc::sem_t>>);

// SAFETY: a semaphore is made for sharing.
unsafe impl Sync for Semaphore {}

impl Semaphore {
    fn raw(&self) -> *mut libc::sem_t {
        self.0.get().cast()
    }
}

static SIGNALLED: Semaphore = Semaphore(UnsafeCell::new(MaybeUninit::uninit()));
/// The id of the process that installed the handler. A forked child has the handler but not its thread,
/// and may be signalled before it knows of the fork.
static OWNER: AtomicI32 = AtomicI32::new(0);
static IS_ENDING: AtomicBool = AtomicBool::new(false);
/// What the summary begins with. `None` for no summary.
static HEADING: Mutex<Option<String>> = Mutex::new(None);

#[pyfunction]
pub(super) fn summarise_on_sigterm(heading: Option<String>) -> Result<()> {
    static INSTALLED: Once = Once::new();
    let (is_wanted, mut outcome) = (heading.is_some(), Ok(()));
    *HEADING.lock() = heading;
    if is_wanted {
        INSTALLED.call_once(|| outcome = install());
    }
    outcome
}

fn install() -> Result<()> {
    // SAFETY: the semaphore is set up before its thread and the handler.
    unsafe { libc::sem_init(SIGNALLED.raw(), 0, 0) };
    spawn("sigterm", wait)?;
    OWNER.store(std::process::id() as i32, Ordering::Relaxed);
    handle_unless_handled();
    Ok(())
}

/// Installs our handler, unless the script has one. This is repeated at each step, since a script that
/// removes its own handler restores the default action.
pub(super) fn handle_unless_handled() {
    if OWNER.load(Ordering::Relaxed) != std::process::id() as i32
        || IS_ENDING.load(Ordering::Relaxed)
    {
        return;
    }
    // SAFETY: the actions are valid, and the handler's thread is running.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGTERM, std::ptr::null(), &mut action);
        if action.sa_sigaction == libc::SIG_DFL {
            action.sa_sigaction = handle as extern "C" fn(c_int) as usize;
            // A second signal ends the process at once.
            action.sa_flags = libc::SA_RESTART | libc::SA_RESETHAND | libc::SA_NODEFER;
            libc::sigaction(libc::SIGTERM, &action, std::ptr::null_mut());
        }
    }
}

extern "C" fn handle(signal: c_int) {
    // SAFETY: each of these may be called from a handler.
    unsafe {
        let errno = *libc::__errno_location();
        if libc::getpid() != OWNER.load(Ordering::Relaxed) {
            libc::raise(signal);
        } else {
            IS_ENDING.store(true, Ordering::Relaxed);
            libc::sem_post(SIGNALLED.raw());
            libc::poll(std::ptr::null_mut(), 0, STANDSTILL_MILLISECONDS);
        }
        *libc::__errno_location() = errno;
    }
}

fn wait() {
    // SAFETY: the semaphore has been set up. The wait fails only when a signal interrupts it.
    while unsafe { libc::sem_wait(SIGNALLED.raw()) } != 0 {}
    let (sender, done) = mpsc::channel::<()>();
    _ = spawn("summary", move || {
        summarise();
        drop(sender);
    });
    _ = done.recv_timeout(PATIENCE);
    // SAFETY: they have no preconditions.
    unsafe {
        libc::signal(libc::SIGTERM, libc::SIG_DFL);
        libc::kill(libc::getpid(), libc::SIGTERM);
    }
}

fn summarise() {
    let Some(heading) = HEADING.lock().clone() else { return };
    for device in process::open_devices() {
        device.runtime.flush_trace();
        let summary = device.runtime.stats().to_string().replacen("halomem:", &heading, 1);
        _ = std::io::stderr().write_all(summary.as_bytes());
    }
}
