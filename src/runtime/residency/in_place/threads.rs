//! The two background threads: one watches the memory, and one moves it.

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender, select_biased};
use parking_lot::Mutex;

use super::sampling;
use crate::backend::numa::{NodeChain, Nodes, thread_time};
use crate::backend::spawn;
use crate::runtime::State;
use crate::{Bytes, Config, ObjectId, Result};

const SHORTEST_PAUSE: Duration = Duration::from_millis(20);
const ROUNDS_PER_CENSUS: u64 = 8;

pub(in crate::runtime) struct NumaThreads {
    state: Arc<Mutex<State>>,
    running: Mutex<Option<StartedThreads>>,
}

struct StartedThreads {
    /// Dropping this sender ends the threads.
    alive: Sender<()>,
    threads: Vec<JoinHandle<()>>,
}

impl NumaThreads {
    /// Starts the threads, or returns `None` if no pages can move.
    pub fn start(config: &Config, state: &Arc<Mutex<State>>) -> Result<Option<Self>> {
        let chain = state.lock().levels.as_ref().map(|levels| levels.chain.clone());
        let can_move = |nodes: &Nodes| nodes.why_unmoving().is_none();
        let Some(chain) = chain.filter(|chain| chain.nodes().is_some_and(can_move)) else {
            return Ok(None);
        };
        let ((alive, stop), (queue, queued)) =
            (crossbeam_channel::bounded(0), crossbeam_channel::unbounded());
        let worker = || Worker { state: state.clone(), chain: chain.clone(), stop: stop.clone() };
        let (sampling, mover) = (worker(), worker());
        let (cost, rate) = (config.numa.sampling_cost, config.numa.move_rate);
        let threads = vec![
            spawn("sample", move || sampling.sample(cost))?,
            spawn("move", move || mover.carry(&queued, rate))?,
        ];
        state.lock().parts().0.queue = Some(queue);
        Ok(Some(Self {
            state: state.clone(),
            running: Mutex::new(Some(StartedThreads { alive, threads })),
        }))
    }

    /// Ends the threads, and brings the figures up to date.
    pub fn finish(&self) {
        self.stop();
        sampling::take_census(&self.state);
    }

    fn stop(&self) {
        if let Some(StartedThreads { alive, threads }) = self.running.lock().take() {
            self.state.lock().parts().0.queue = None;
            drop(alive);
            threads.into_iter().for_each(|thread| _ = thread.join());
        }
    }
}

impl Drop for NumaThreads {
    fn drop(&mut self) {
        self.stop();
    }
}

struct Worker {
    state: Arc<Mutex<State>>,
    chain: Arc<dyn NodeChain>,
    stop: Receiver<()>,
}

impl Worker {
    /// Samples in a loop, pausing after each round for long enough to take only `cost` of a core.
    fn sample(&self, cost: f64) {
        let (mut sampler, mut pause) =
            (self.chain.nodes().and_then(Nodes::take_sampler), SHORTEST_PAUSE);
        let mut spent = thread_time();
        for round in 0.. {
            // A fixed period could sample the same part of the job's loop each time.
            let jitter = 0.75 + (round as f64 * 0.618_034).fract() / 2.0;
            if !self.sleep(pause.mul_f64(jitter)) {
                return;
            }
            if round % ROUNDS_PER_CENSUS == 0 {
                sampling::take_census(&self.state);
            }
            if let Some(sampler) = &mut sampler {
                sampling::sample(&self.state, &mut **sampler);
            }
            let before = std::mem::replace(&mut spent, thread_time());
            pause = (spent - before).div_f64(cost).max(SHORTEST_PAUSE);
            let mut state = self.state.lock();
            let levels = state.parts().0;
            levels.round += 1;
            levels.stats.sampling_seconds = spent.as_secs_f64();
        }
    }

    /// Makes the queued moves in order, so that the room that one frees is there for the next.
    fn carry(&self, queued: &Receiver<(ObjectId, usize)>, rate: Bytes) {
        loop {
            let (id, level) = select_biased! {
                recv(self.stop) -> _ => break,
                recv(queued) -> next => if let Ok(next) = next { next } else { break },
            };
            let Some(mut running) = self.state.lock().begin_move(id, level) else { continue };
            let mut began = Instant::now();
            running.copy(&*self.chain, |moved| {
                let due = Duration::from_secs_f64(moved.0 as f64 / rate.0 as f64);
                let goes_on = self.sleep(due.saturating_sub(began.elapsed()));
                began = Instant::now();
                goes_on && self.state.lock().objects.get(id).is_ok()
            });
            self.state.lock().end_move(running);
        }
        let state = &mut *self.state.lock();
        for (id, _) in queued.try_iter() {
            state.extent(id).into_iter().for_each(|extent| extent.is_moving = false);
        }
    }

    /// Sleeps for `time`. False if the thread has been told to end.
    fn sleep(&self, time: Duration) -> bool {
        self.stop.recv_timeout(time) == Err(RecvTimeoutError::Timeout)
    }
}
