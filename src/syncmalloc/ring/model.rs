//! The protocol under loom: the real host end, against the steps and fences of `ring.cuh`.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, fence};
use loom::thread;

use super::*;

const BUSY: u64 = 1;
const UNANSWERED: u64 = 2;

struct Memory {
    mail: Arc<[AtomicU64]>,
    boxes: Vec<AtomicU64>,
    /// Loom reports a race if two accesses to one of these cells are unordered.
    blocks: [UnsafeCell<()>; 2],
}

impl Memory {
    fn send(&self, index: usize, number: u8, op: u64, value: u64) {
        fence(Ordering::AcqRel);
        self.mail[index].store(u64::from(number) << 56 | op << 52 | value, Ordering::Relaxed);
    }

    fn reply(&self, index: usize, number: u8) -> Option<u64> {
        let reply = self.mail[self.boxes.len() + index].load(Ordering::Relaxed);
        (reply >> 56 == u64::from(number)).then_some(reply)
    }

    fn leave(&self, index: usize, number: u8, flags: u64) {
        fence(Ordering::AcqRel);
        self.boxes[index].swap(u64::from(number) << 8 | flags, Ordering::Relaxed);
    }

    fn enter(&self, index: usize) -> Option<u8> {
        let state = self.boxes[index].fetch_or(BUSY, Ordering::Relaxed);
        let number = (state >> 8) as u8;
        if state & BUSY != 0 {
            return None;
        }
        fence(Ordering::AcqRel);
        if state & UNANSWERED == 0 || self.reply(index, number).is_some() {
            return Some(number.wrapping_add(1));
        }
        self.leave(index, number, UNANSWERED);
        None
    }

    /// Requests a block, and times out after one look, so that every race with the reply is explored.
    fn take(&self, index: usize) -> Result<u64, Reason> {
        let number = self.enter(index).ok_or(Reason::Timeout)?;
        self.send(index, number, TAKE_BLOCK, 1);
        let Some(reply) = self.reply(index, number) else {
            self.send(index, number.wrapping_add(1), CANCEL, 0);
            self.leave(index, number.wrapping_add(1), UNANSWERED);
            return Err(Reason::Timeout);
        };
        fence(Ordering::AcqRel);
        self.leave(index, number, 0);
        if reply >> 52 & 15 != 0 {
            return Err(Reason::Full);
        }
        self.blocks[(reply & VALUE) as usize].with_mut(|_| ());
        Ok(reply & VALUE)
    }

    /// Frees a block. False if the box was not free.
    fn give(&self, index: usize, block: u64) -> bool {
        let Some(number) = self.enter(index) else { return false };
        self.send(index, number, GIVE_BLOCK, block);
        self.leave(index, number, UNANSWERED);
        true
    }
}

struct Host {
    ring: Ring<AtomicU64>,
    memory: Arc<Memory>,
    free: Vec<u64>,
    late_replies: usize,
}

impl Host {
    #[expect(clippy::arc_with_non_send_sync, reason = "loom runs its threads on one")]
    fn new(boxes: usize, free: Vec<u64>) -> Self {
        let words = |count| (0..count).map(|_| AtomicU64::new(0));
        let mail: Arc<[_]> = words(2 * boxes).collect();
        let ring = Ring::new(Box::new(mail.clone()), boxes);
        let memory =
            Arc::new(Memory { mail, boxes: words(boxes).collect(), blocks: Default::default() });
        Self { ring, memory, free, late_replies: 0 }
    }

    fn serve(&mut self) {
        for request in self.ring.collect() {
            let outcome = match request.ask {
                Ask::Take(..) => self.free.pop().ok_or(Reason::Full),
                Ask::Give(_, block) | Ask::Cancel(Some((_, block))) => {
                    self.late_replies += usize::from(matches!(request.ask, Ask::Cancel(_)));
                    // Write to the block, as unmapping it would, so that loom catches a race with its last
                    // user.
                    self.memory.blocks[block as usize].with_mut(|_| ());
                    self.free.push(block);
                    Ok(0)
                }
                Ask::Cancel(None) => Ok(0),
                Ask::Unknown => panic!("a torn request"),
            };
            self.ring.answer(request, outcome);
        }
    }
}

fn explore(model: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.check(model);
}

#[test]
fn whoever_gives_up_when_each_block_has_one_owner() {
    static GRANTED: AtomicUsize = AtomicUsize::new(0);
    static LATE: AtomicUsize = AtomicUsize::new(0);
    explore(|| {
        let mut host = Host::new(1, vec![0, 1]);
        let threads = [true, false].map(|frees| {
            let memory = host.memory.clone();
            thread::spawn(move || {
                let block = memory.take(0).ok()?;
                GRANTED.fetch_add(1, Ordering::Relaxed);
                (!(frees && memory.give(0, block))).then_some(block)
            })
        });
        host.serve();
        host.serve();
        let mut blocks: Vec<u64> =
            threads.into_iter().filter_map(|thread| thread.join().unwrap()).collect();
        host.serve();
        blocks.extend(&host.free);
        blocks.sort_unstable();
        assert_eq!(blocks, [0, 1], "a block was leaked, or has two owners");
        assert!(host.memory.enter(0).is_some(), "the box is stuck");
        LATE.fetch_add(host.late_replies, Ordering::Relaxed);
    });
    assert!(GRANTED.load(Ordering::Relaxed) > 0 && LATE.load(Ordering::Relaxed) > 0);
}

#[test]
fn a_full_heap_sees_the_free_that_came_before_a_request() {
    for [first, second] in [[0, 1], [1, 0]] {
        explore(move || {
            let mut host = Host::new(2, vec![]);
            let memory = host.memory.clone();
            let thread = thread::spawn(move || {
                memory.blocks[0].with_mut(|_| ());
                assert!(memory.give(first, 0));
                assert_ne!(memory.take(second), Err(Reason::Full));
            });
            host.serve();
            thread.join().unwrap();
        });
    }
}
