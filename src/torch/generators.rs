//! Keeping other threads away from PyTorch's default generators, whose state a recording copies and a replay swaps.
//!
//! PyTorch's operators take turns by a lock. Python code reads and sets a state with the GIL held, so a
//! recording takes that too, as every replay does. Neither stops an extension or a CUDA graph that draws by
//! itself, so beside one of those no operator that draws is recorded.

use parking_lot::{ReentrantMutex, ReentrantMutexGuard};

use super::{gil, process, threads};

static TURN: ReentrantMutex<()> = ReentrantMutex::new(());

/// While it lives, no other thread's operator draws.
pub(crate) struct Turn {
    _gil: Option<gil::Held>,
    _lock: ReentrantMutexGuard<'static, ()>,
}

impl Turn {
    /// If it `stops_python`, no other thread runs Python either.
    pub fn take(stops_python: bool) -> Self {
        let lock = threads::lock(&TURN);
        // Some kernels allocate under a generator's own lock, for which Python waits with the GIL held. An
        // allocation that wants its stack would deadlock there, unless this thread has the GIL already.
        let takes_stacks = || process::open_devices().any(|it| it.runtime.origins.takes_stacks());
        Self { _gil: (stops_python || takes_stacks()).then(gil::hold).flatten(), _lock: lock }
    }
}
