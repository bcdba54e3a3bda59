//! What happens when the backend fails a call.
//!
//! The step that failed keeps a valid copy of each object and loses no block, but it may leave two
//! streams with no event between them. So nothing is handed out until the device has been idle.

use super::State;
use crate::{Error, Result};

impl State {
    /// Runs a call that may fail, unless an earlier failure has yet to be reported.
    #[inline]
    pub(super) fn attempt<T>(&mut self, call: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let outcome = match self.unreported.take() {
            None => call(self),
            Some(error) => Err(*error),
        };
        if let Err(Error::Backend { .. }) = outcome {
            self.recover();
        }
        self.resume_timing();
        outcome
    }

    /// Runs follow-up work once a call has had its effect. If that fails, the next call reports it.
    #[inline]
    pub(super) fn afterwards(&mut self, work: impl FnOnce(&mut Self) -> Result<()>) {
        if let Err(error) = work(self) {
            self.unreported.get_or_insert(Box::new(error));
            self.recover();
        }
        self.resume_timing();
    }

    #[cold]
    fn recover(&mut self) {
        // A wait would break the capture, in which nothing is copied anyway.
        if self.graphs.is_capturing() {
            return;
        }
        let outcome = self.quiesce().and(self.residency.recover(self));
        self.unreported = self.unreported.take().or(outcome.err().map(Box::new));
    }
}
