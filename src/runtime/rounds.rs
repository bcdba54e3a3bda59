//! The job's latest rounds, which show how it runs once it has settled, and when to tell the user.
//!
//! A round is a step or, until the job marks one, a pass.

use std::collections::VecDeque;
use std::time::Instant;

use super::crossing::Crossings;
use super::{Counts, Runtime, State};
use crate::stats::recent::{Figures, MOST_ROUNDS, Progress, SETTLED, keeps_crossing, recent_among};
use crate::{Bytes, Recent};

/// The passes after which a job that marks no steps counts as settled. It is many, since each pass may be one
/// micro-batch of a first step.
const SETTLED_WITHOUT_STEPS: u64 = 16;
/// The round from which spills are warned of, unless rounds are slow. The policy may learn until then.
const WARNED: u64 = 6;
const SLOW_SECONDS: f64 = 10.0;
/// Clearing begins once `REMAPPING_ROUNDS` rounds in a row have each made at least `MANY_REMAPS` new remaps.
/// A job that can reuse its remaps stops making new ones soon after its plan has settled.
const REMAPPING_ROUNDS: usize = 8;
const MANY_REMAPS: u64 = 4;

/// What a running job should be told.
#[cfg_attr(not(feature = "python"), allow(dead_code))]
pub(crate) enum Notice {
    Settled(String),
    Warning(String),
}

struct Round {
    figures: Figures,
    needed: Bytes,
    crossings: Crossings,
    /// The number of its first pass.
    first_pass: u64,
}

pub(super) struct Rounds {
    opened: Instant,
    /// The totals, and the number of the next pass, when the current round began.
    before: (Figures, u64),
    /// The number of the latest round, and how many rounds have ended under these settings.
    number: u64,
    count: u64,
    latest: VecDeque<Round>,
    last_in_host: Option<u64>,
    /// Whether the job has kept making new remaps, which turns clearing on. It stays set once
    /// they have stopped.
    pub remaps_go_on: bool,
    has_told: bool,
    has_warned: bool,
    notices: Vec<Notice>,
    /// A callback for new notices, which runs under the runtime's lock.
    listener: Option<fn()>,
}

impl Default for Rounds {
    fn default() -> Self {
        let (before, number, count, latest, has_told, has_warned, notices) = Default::default();
        let (opened, last_in_host, listener) = (Instant::now(), None, None);
        Self {
            opened,
            before,
            number,
            count,
            latest,
            last_in_host,
            remaps_go_on: false,
            has_told,
            has_warned,
            notices,
            listener,
        }
    }
}

impl Rounds {
    /// Forgets the rounds so far, which say nothing about those to come.
    pub fn start_over(&mut self) {
        self.latest.clear();
        (self.count, self.has_told, self.has_warned) = (0, false, false);
        self.remaps_go_on = false;
    }

    fn recent(&self) -> impl Iterator<Item = &Round> + Clone {
        self.latest.iter().rev().take(recent_among(self.count))
    }

    fn recent_figures(&self) -> impl Iterator<Item = Figures> + Clone {
        self.recent().map(|round| round.figures)
    }

    pub fn recent_crossings(&self) -> impl Iterator<Item = &Crossings> + Clone {
        self.recent().map(|round| &round.crossings)
    }

    /// The most that the latest round would have held with no budget.
    pub fn latest_need(&self) -> Bytes {
        self.latest.back().map_or(Bytes::ZERO, |round| round.needed)
    }

    /// The number of the first pass of the recent rounds.
    pub fn first_recent_pass(&self) -> u64 {
        self.recent().last().map_or(0, |round| round.first_pass)
    }
}

impl State {
    fn totals(&self) -> Figures {
        let Counts { recomputed, tiled, spilled, across_link, rebuilding, .. } = self.counts;
        let moved = self.engine.bytes_moved();
        let stalled = if moved > Bytes::ZERO { self.engine.stalls().seconds } else { 0.0 };
        let seconds = self.rounds.opened.elapsed().as_secs_f64();
        let remaps = self.fast.remaps();
        Figures {
            seconds,
            stalled,
            rebuilding,
            moved,
            recomputed,
            tiled,
            spilled,
            across_link,
            remaps,
        }
    }

    /// Ends the round after a pass, if the job marks no steps. `is_round` says that the pass had a
    /// backward, or that the job has started over.
    pub(super) fn end_round_unless_stepped(&mut self, is_round: bool) {
        if is_round && self.counts.steps == 0 {
            self.end_round();
        }
    }

    pub(super) fn end_round(&mut self) {
        let (totals, crossings) = (self.totals(), self.take_crossings());
        let (rounds, Counts { steps, needed_in_round, .. }) = (&mut self.rounds, &mut self.counts);
        if *steps == 1 {
            rounds.start_over();
        }
        let (before, first_pass) =
            std::mem::replace(&mut rounds.before, (totals, self.pass.number));
        if rounds.latest.len() == MOST_ROUNDS {
            rounds.latest.pop_front();
        }
        let needed = std::mem::take(needed_in_round);
        rounds.latest.push_back(Round { figures: totals - before, needed, crossings, first_pass });
        rounds.number = if *steps > 0 { *steps } else { rounds.number + 1 };
        rounds.count += 1;
        let remapping =
            rounds.latest.iter().rev().take_while(|it| it.figures.remaps >= MANY_REMAPS);
        rounds.remaps_go_on |= remapping.count() >= REMAPPING_ROUNDS;
        if (totals - before).in_host() > Bytes::ZERO {
            rounds.last_in_host = Some(rounds.number);
        }
        self.afterwards(|state| state.mind_the_host(state.rounds.count));
        self.look_for_news();
    }

    fn has_settled(&self) -> bool {
        let may_be_batches = self.counts.steps == 0 && self.counts.passes > 0;
        self.rounds.count >= if may_be_batches { SETTLED_WITHOUT_STEPS } else { SETTLED }
    }

    fn keeps_crossing(&self) -> bool {
        keeps_crossing(self.rounds.recent_figures(), self.fast.capacity())
    }

    fn look_for_news(&mut self) {
        let Rounds { count, has_told, has_warned, listener: Some(listener), .. } = self.rounds
        else {
            return;
        };
        // `halomem plan` counts the rounds.
        if self.pass.is_survey {
            listener();
        }
        let is_slow = || self.rounds.recent().any(|round| round.figures.seconds > SLOW_SECONDS);
        let tells = !has_told && self.has_settled();
        let warns =
            !has_warned && self.keeps_crossing() && (count >= WARNED || (count > 2 && is_slow()));
        let Some(recent) = (tells || warns).then(|| self.recent()).flatten() else { return };
        let rounds = &mut self.rounds;
        (rounds.has_told, rounds.has_warned) = (has_told || tells, has_warned || warns);
        rounds.notices.extend(tells.then(|| Notice::Settled(recent.describe())));
        rounds.notices.extend(recent.warning().filter(|_| warns).map(Notice::Warning));
        listener();
    }

    pub(super) fn recent(&self) -> Option<Recent> {
        let rounds = &self.rounds;
        let needed = rounds.recent().map(|round| round.needed).max()?;
        let has_since = (self.totals() - rounds.before.0).in_host() > Bytes::ZERO;
        let progress = Progress {
            round: if self.counts.steps > 0 { "step" } else { "pass" },
            last: rounds.number,
            count: rounds.count,
            last_in_host: has_since.then_some(rounds.number + 1).or(rounds.last_in_host),
        };
        let crossing = self.keeps_crossing().then(|| self.explain());
        Some(Recent::new(progress, rounds.recent_figures(), needed, crossing))
    }
}

#[cfg_attr(not(feature = "python"), allow(dead_code))]
impl Runtime {
    /// Has `listener` called, under the runtime's lock, whenever there are new notices.
    pub(crate) fn listen(&self, listener: fn()) {
        self.state.lock().rounds.listener = Some(listener);
    }

    pub(crate) fn take_notices(&self) -> Vec<Notice> {
        std::mem::take(&mut self.state.lock().rounds.notices)
    }
}
