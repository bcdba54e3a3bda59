//! Loading the shim, and calling it.

use std::ffi::CStr;
use std::path::Path;
use std::sync::OnceLock;

use libloading::os::unix::{Library, RTLD_LOCAL, RTLD_NOW};

use super::table::{
    Connect, JobStream, Outcome, Phase, RuntimeCalls, Saver, ShimCalls, Status, TABLE_VERSION,
};
use crate::{Error, Result};

static SHIM: OnceLock<&'static ShimCalls> = OnceLock::new();

/// Loads a shim that was built for the PyTorch in this process. Only the first one counts.
pub(crate) fn load(path: &Path, runtime: &'static RuntimeCalls) -> Result<()> {
    let refuse = |why: String| Error::Config(format!("{} can't be used: {why}", path.display()));
    if SHIM.get().is_some() {
        return Ok(());
    }
    // SAFETY: loading it runs nothing of ours, its function has this type, and it is never unloaded.
    let calls = unsafe {
        // Resolving every symbol now finds a mismatch before a job depends on the shim.
        let library = Library::open(Some(path), RTLD_NOW | RTLD_LOCAL);
        let library = Box::leak(Box::new(library.map_err(|error| refuse(error.to_string()))?));
        let connect = library.get::<Connect>(b"halomem_connect");
        connect.map_err(|error| refuse(error.to_string()))?(TABLE_VERSION, runtime).as_ref()
    };
    let calls =
        calls.ok_or_else(|| refuse("it was built for another release of halomem".into()))?;
    SHIM.get_or_init(|| calls);
    Ok(())
}

pub(crate) fn calls() -> &'static ShimCalls {
    SHIM.get().expect("nothing asks for the shim before it is loaded")
}

pub(crate) fn install() -> Result<()> {
    // SAFETY: it takes no arguments.
    unsafe { (calls().install)() }.result()
}

pub(crate) fn set_watching(is_on: bool, has_claims: bool) {
    // SAFETY: it only sets flags.
    unsafe { (calls().set_watching)(is_on, has_claims) };
}

pub(super) fn current_stream(device: usize) -> Result<JobStream> {
    let mut stream = JobStream::default();
    // SAFETY: the shim checks the device.
    unsafe { (calls().current_stream)(device as u32, &mut stream) }.result().map(|()| stream)
}

pub(crate) fn current_phase() -> Phase {
    // SAFETY: it only reads this thread's state.
    unsafe { (calls().current_phase)() }
}

pub(crate) fn current_saver() -> Saver {
    // SAFETY: it only reads this thread's state.
    unsafe { (calls().current_saver)() }
}

/// The sequence number of the node that this thread's autograd makes next.
pub(crate) fn next_node() -> u64 {
    // SAFETY: it only reads this thread's state.
    unsafe { (calls().node_number)(false) }
}

/// The sequence number of the node that backward is running on this thread, if an operator made that node.
pub(crate) fn running_node() -> Option<u64> {
    // SAFETY: as above.
    Some(unsafe { (calls().node_number)(true) }).filter(|&number| number != u64::MAX)
}

pub(crate) fn hides_addresses() -> bool {
    // SAFETY: it only reads this thread's state.
    unsafe { (calls().hides_addresses)() }
}

impl Status {
    pub const DONE: Self = Self { outcome: Outcome::Done, message: std::ptr::null() };

    /// The message of a failure, for a status that the shim has just returned.
    pub fn failure(self) -> Option<String> {
        // SAFETY: a failure comes with a text, which lasts until this thread's next call.
        let read = || unsafe { CStr::from_ptr(self.message) }.to_string_lossy().into_owned();
        (self.outcome != Outcome::Done).then(read)
    }

    /// As [`failure`](Self::failure), as an error of ours.
    pub fn result(self) -> Result<()> {
        match (self.outcome, self.failure()) {
            (_, None) => Ok(()),
            (Outcome::OutOfMemory, Some(message)) => Err(Error::NoRoomInPyTorch(message)),
            (_, Some(message)) => Err(Error::backend("PyTorch", message)),
        }
    }
}
