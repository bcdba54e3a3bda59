//! Stopping the job's other threads while one changes PyTorch's global settings, as a replay may.
//!
//! The GIL stops those that are in Python. One that is in PyTorch's C++ runs on until it returns to Python
//! or begins another operator, where it waits at the *gate*.

use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, ReentrantMutex};

use super::process;

/// A thread that is awake for this long is most likely spinning on the GPU, and may be waiting for us.
const PATIENCE: Duration = Duration::from_secs(10);

static GATE: ReentrantMutex<()> = ReentrantMutex::new(());
/// The threads that have run an operator.
static THREADS: Mutex<Vec<Weak<Thread>>> = Mutex::new(Vec::new());

thread_local! {
    static THIS: Arc<Thread> = Thread::register();
}

struct Thread(libc::pid_t);

impl Thread {
    fn register() -> Arc<Self> {
        // SAFETY: it has no arguments, and can't fail.
        let thread = Arc::new(Self(unsafe { libc::gettid() }));
        let threads = &mut *THREADS.lock();
        threads.retain(|it| it.strong_count() > 0);
        threads.push(Arc::downgrade(&thread));
        thread
    }

    /// Whether it is running, or is waiting only for a core or a page.
    fn is_awake(&self) -> bool {
        let line = std::fs::read(format!("/proc/self/task/{}/stat", self.0)).unwrap_or_default();
        // The state follows the thread's name, which is in brackets and may have more.
        let rest = line.rsplit(|&byte| byte == b')').next().unwrap_or_default();
        rest.starts_with(b" R") || rest.starts_with(b" D")
    }
}

/// Waits while another thread is [`alone`]. Call it before each operator.
pub(crate) fn pass_gate() {
    _ = THIS.try_with(|_| ());
    if GATE.is_locked() {
        drop(GATE.try_lock_for(PATIENCE));
    }
}

/// Runs `work` while no other thread runs Python or an operator.
pub(crate) fn alone(work: impl FnOnce()) {
    process::under_gil(|| {
        let (_shut, began) = (GATE.lock(), Instant::now());
        let threads: Vec<_> = THREADS.lock().iter().filter_map(Weak::upgrade).collect();
        let is_other = |it: &&Arc<Thread>| THIS.try_with(|this| this.0 != it.0) == Ok(true);
        while threads.iter().filter(is_other).any(|it| it.is_awake()) && began.elapsed() < PATIENCE
        {
            std::thread::yield_now();
        }
        work();
    });
}
