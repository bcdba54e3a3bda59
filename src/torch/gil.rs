//! Python's global interpreter lock, through functions that the bindings supply.

use std::any::Any;
use std::sync::OnceLock;

type Wrapper = fn(&mut dyn FnMut());
/// A guard that holds the GIL until it is dropped.
pub(crate) type Held = Box<dyn Any>;

pub(crate) struct Gil {
    /// Runs a function with the GIL held.
    pub with: Wrapper,
    /// Runs a function with the GIL released, if this thread holds it.
    pub without: Wrapper,
    pub hold: fn() -> Option<Held>,
    pub is_held: fn() -> bool,
}

pub(crate) static GIL: OnceLock<Gil> = OnceLock::new();

/// Whether this thread holds the GIL.
pub(super) fn is_held() -> bool {
    GIL.get().is_some_and(|gil| (gil.is_held)())
}

/// Takes the GIL. `None` if the interpreter is shutting down.
pub(super) fn hold() -> Option<Held> {
    (GIL.get()?.hold)()
}

/// Runs `work` with the GIL held. Use it for work that allocates under a lock: an allocation may need the
/// GIL, and a thread that has the GIL may be waiting for that lock.
pub(super) fn with<T>(work: impl FnOnce() -> T) -> T {
    wrapped(GIL.get().map(|gil| gil.with), work)
}

/// Runs `work` without the GIL. It must not use Python.
pub(super) fn without<T>(work: impl FnOnce() -> T) -> T {
    wrapped(GIL.get().map(|gil| gil.without), work)
}

fn wrapped<T>(wrapper: Option<Wrapper>, work: impl FnOnce() -> T) -> T {
    let (mut work, mut outcome) = (Some(work), None);
    let mut run = || outcome = outcome.take().or_else(|| work.take().map(|work| work()));
    wrapper.inspect(|wrapper| wrapper(&mut run));
    // The wrapper may not have run it, as when the interpreter is shutting down.
    run();
    outcome.expect("it has run")
}
