//! Pages that the kernel moves count in the same figures as copies.

use super::Engine;
use crate::backend::Event;
use crate::{Bytes, Stream};

impl Engine {
    /// An event for the present moment. It is meant for the CPU backend, whose default stream is the
    /// caller.
    pub fn now(&self) -> Option<Event> {
        self.backend.record(Stream::DEFAULT).ok()
    }

    /// Counts a move that has just ended.
    pub fn note_move(&mut self, bytes: Bytes, is_inbound: bool, began: Option<Event>) {
        let times = began.zip(self.now());
        let lane = if is_inbound { &mut self.inbound } else { &mut self.outbound };
        lane.bytes += bytes;
        times.into_iter().for_each(|(began, ended)| lane.monitor.watch(began, ended, bytes));
    }

    /// Counts a wait of the job that has just ended.
    pub fn note_stall(&self, began: Option<Event>) {
        if let Some((began, ended)) = began.zip(self.now()) {
            self.stalls.watch(began, ended, Bytes::ZERO);
        }
    }
}
