//! The threads that may be about to launch a kernel. Nothing tells us of the launch itself.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;

thread_local! {
    /// A token that identifies this thread, and is dropped when the thread ends.
    static THREAD: Arc<()> = Arc::default();
}

#[derive(Default)]
pub(super) struct Launchers(Mutex<Vec<Weak<()>>>);

impl Launchers {
    pub fn add_this_thread(&self) {
        self.remove_this_thread();
        self.0.lock().extend(THREAD.try_with(Arc::downgrade));
    }

    /// Removes this thread, and returns whether any other live thread may still launch.
    pub fn remove_this_thread(&self) -> bool {
        let (ours, mut all) = (THREAD.try_with(Arc::as_ptr), self.0.lock());
        all.retain(|it| it.strong_count() > 0 && Ok(it.as_ptr()) != ours);
        !all.is_empty()
    }
}
