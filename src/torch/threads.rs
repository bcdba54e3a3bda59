//! Stopping the job's other threads while one changes PyTorch's global settings, as a replay may.
//!
//! That thread shuts the *gate*, which lets no operator begin, and waits for the running operators to end.
//! It waits without the GIL, since they may need that. It then takes the GIL, which stops the threads that
//! are in Python. Only PyTorch's own operators are waited for: any other may be waiting for a thread at the gate.
//! An extension's code can't be stopped, so [`outdated`](super::outdated) replays calls early while one is
//! loaded.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, fence};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, ReentrantMutex, ReentrantMutexGuard};

use super::gil;
use crate::backend::numa::cpu_time;
use crate::{Error, Result};

/// A longer wait is taken for a deadlock, as when an operator is behind a collective that needs the replay.
const PATIENCE: Duration = Duration::from_secs(600);
/// PyTorch's C++ uses far less CPU time than this on its way from Python, or from one operator, to the next.
const BETWEEN_OPERATORS: Duration = Duration::from_millis(1);
const POLL: Duration = Duration::from_micros(50);

static GATE: ReentrantMutex<()> = ReentrantMutex::new(());
/// The threads that have run an operator.
static THREADS: Mutex<Vec<Weak<Thread>>> = Mutex::new(Vec::new());

thread_local! {
    static THIS: Arc<Thread> = Thread::register();
}

struct Thread {
    id: libc::c_long,
    clock: libc::clockid_t,
    is_past_gate: AtomicBool,
}

impl Thread {
    fn register() -> Arc<Self> {
        let mut clock = 0;
        // SAFETY: both ask about the calling thread, and the pointer is to a local.
        let id = unsafe {
            libc::pthread_getcpuclockid(libc::pthread_self(), &mut clock);
            libc::syscall(libc::SYS_gettid)
        };
        let thread = Arc::new(Self { id, clock, is_past_gate: false.into() });
        let threads = &mut *THREADS.lock();
        threads.retain(|it| it.strong_count() > 0);
        threads.push(Arc::downgrade(&thread));
        thread
    }

    /// Whether it is running, or is waiting only for a core or a page.
    fn is_awake(&self) -> bool {
        let line = std::fs::read(format!("/proc/self/task/{}/stat", self.id)).unwrap_or_default();
        // The state follows the thread's name, which is in brackets and may contain more of them.
        let rest = line.rsplit(|&byte| byte == b')').next().unwrap_or_default();
        rest.starts_with(b" R") || rest.starts_with(b" D")
    }
}

/// Waits at the gate, and marks this thread as inside an operator. False if it was inside one already.
pub(crate) fn enter_operator() -> bool {
    let enter = |this: &Arc<Thread>| {
        if this.is_past_gate.swap(true, SeqCst) {
            return false;
        }
        // No setting is changed without the GIL, so its holder can go on.
        while GATE.is_locked() && !GATE.is_owned_by_current_thread() && !gil::is_held() {
            this.is_past_gate.store(false, SeqCst);
            drop(GATE.lock());
            this.is_past_gate.swap(true, SeqCst);
        }
        true
    };
    THIS.try_with(enter) == Ok(true)
}

/// True if this thread was inside an operator.
pub(crate) fn leave_operator() -> bool {
    THIS.try_with(|this| this.is_past_gate.swap(false, SeqCst)) == Ok(true)
}

/// Takes a lock whose holder may call [`alone`], and so may be waiting for this thread or for the GIL.
pub(super) fn lock(mutex: &ReentrantMutex<()>) -> ReentrantMutexGuard<'_, ()> {
    mutex.try_lock().unwrap_or_else(|| {
        let was_in_operator = leave_operator();
        let guard = gil::without(|| mutex.lock());
        _ = was_in_operator && enter_operator();
        guard
    })
}

/// Runs `work` while no other thread runs Python or an operator. It fails if a thread has not stopped within
/// `PATIENCE`.
pub(crate) fn alone(work: impl FnOnce()) -> Result<()> {
    alone_within(PATIENCE, work)
}

fn alone_within(patience: Duration, work: impl FnOnce()) -> Result<()> {
    let _shut = lock(&GATE);
    // Either we see that a thread has entered an operator, or that thread sees the gate shut.
    fence(SeqCst);
    let mut others: Vec<_> = THREADS.lock().iter().filter_map(Weak::upgrade).collect();
    others.retain(|other| THIS.try_with(|this| this.id == other.id) != Ok(true));
    for other in others.iter().filter(|it| it.is_past_gate.load(SeqCst)) {
        gil::without(|| wait_while(patience, || other.is_past_gate.load(SeqCst)))?;
    }
    gil::with(|| {
        // PyTorch reads some settings on the way to an operator, as when it chooses a kind of attention.
        for other in &others {
            let enough = cpu_time(other.clock) + BETWEEN_OPERATORS;
            wait_while(patience, || other.is_awake() && cpu_time(other.clock) < enough)?;
        }
        work();
        Ok(())
    })
}

fn wait_while(patience: Duration, condition: impl Fn() -> bool) -> Result<()> {
    let began = Instant::now();
    while condition() {
        if began.elapsed() > patience {
            return Err(Error::Config(format!(
                "a tensor has to be computed under global settings that the script has changed since, \
                 but another thread's operator has not ended in {patience:?}. Change the settings \
                 outside the step, or set `recompute = false`."
            )));
        }
        std::thread::sleep(POLL);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;

    #[test]
    fn work_never_runs_beside_an_operator_that_does_not_end() {
        let (step, mut runs) = (Barrier::new(2), 0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                enter_operator();
                (0..2).for_each(|_| _ = step.wait());
                leave_operator();
            });
            step.wait();
            let outcomes = [(); 2].map(|()| alone_within(Duration::ZERO, || runs += 1));
            step.wait();
            assert!(outcomes.iter().all(|it| format!("{it:?}").contains("has not ended")));
            alone(|| runs += 1).unwrap();
        });
        assert_eq!(runs, 1);
    }
}
