//! Makes a trace's calls, and charges its accesses to the clock.

use super::machine::ReplayMachine;
use super::outcome::{Outcome, Step};
use super::{Lifetimes, Pool, Replay};
use crate::lifetime::Origin;
use crate::trace::{Action, Event, Trace};
use crate::{Addr, Bytes, ObjectId, Owner, Result, Runtime, Stream, Tier};

pub(super) struct Player<'a> {
    replay: &'a Replay,
    trace: &'a Trace,
    runtime: &'a Runtime,
    machine: &'a ReplayMachine,
    streams: Vec<Stream>,
    labels: Vec<Option<bool>>,
    objects: Vec<Played>,
    /// For the next switch point: each object's index, and whether it is written.
    uses: Vec<(usize, bool)>,
    /// The owner to pass to allocations and fetches. It is set once the trace shows that the job passed
    /// one.
    attending: Option<Obliging>,
    /// The time spent on accesses. The rest was spent waiting for copies.
    busy: f64,
    steps: Vec<Step>,
    /// The time and the remaps when the last step ended.
    last_step: (f64, u64),
    curves: Vec<[u64; 2]>,
}

#[derive(Clone, Copy)]
struct Played {
    id: ObjectId,
    /// The tier and the stream that the object was allocated on, until it is first read.
    unread: Option<(Tier, u16)>,
    predicted_permanent: bool,
}

/// An owner that can switch any object and sees no unannounced write, since a trace records neither.
struct Obliging;

impl Owner for Obliging {
    fn can_rebind(&mut self, _id: ObjectId) -> bool {
        true
    }

    fn was_written(&mut self, _id: ObjectId) -> bool {
        false
    }

    fn rebind(&mut self, _id: ObjectId, _addr: Addr) {}
}

impl<'a> Player<'a> {
    pub fn new(
        replay: &'a Replay,
        trace: &'a Trace,
        runtime: &'a Runtime,
        machine: &'a ReplayMachine,
    ) -> Result<Self> {
        let mut streams = vec![Stream::DEFAULT];
        for _ in 1..trace.streams {
            streams.push(runtime.create_stream()?);
        }
        // Name the sites by number, so that they keep their ids even if two names were truncated to the
        // same text.
        for number in 0..trace.sites.len() {
            runtime.site(&number.to_string());
        }
        let (uses, busy, steps, last_step, curves) = Default::default();
        let (labels, objects) = (trace.permanence(), Vec::with_capacity(trace.objects.len()));
        Ok(Self {
            replay,
            trace,
            runtime,
            machine,
            streams,
            labels,
            objects,
            uses,
            attending: None,
            busy,
            steps,
            last_step,
            curves,
        })
    }

    pub fn play(&mut self, event: &Event) -> Result<()> {
        let played = match (event.action, event.object) {
            (Action::Allocate(_), Some(index)) => self.allocate(index as usize, event.stream),
            (_, Some(index)) => self.act_on(index as usize, event),
            (_, None) => self.act(event),
        };
        if self.replay.keeps_curves {
            let usage = self.runtime.with_fast_heap(|heap| heap.usage);
            self.curves.push([usage.used.current, usage.reserved.current]);
        }
        match played {
            // The call was refused when it was recorded too.
            Err(crate::Error::Object { .. }) => Ok(()),
            played => played,
        }
    }

    fn allocate(&mut self, index: usize, stream: u16) -> Result<()> {
        let object = &self.trace.objects[index];
        let origin = match self.replay.lifetimes {
            Lifetimes::Oracle => Origin::Known(self.labels[index] == Some(true)),
            // An inherited object has already lasted until the recording began, so call it permanent.
            Lifetimes::Predicted if object.inherited => Origin::Known(true),
            _ => Origin::Stack(object.stack),
        };
        let (on, owner) = (self.streams[usize::from(stream)], self.attending.as_mut());
        let id = self.runtime.allocate_from(origin, object.size, on, owner.map(|it| it as _))?.id;
        let (tier, predicted_permanent) = self.runtime.whereabouts(id)?;
        self.objects.push(Played { id, unread: Some((tier, stream)), predicted_permanent });
        self.charge(object.size, tier, stream);
        Ok(())
    }

    fn act_on(&mut self, index: usize, event: &Event) -> Result<()> {
        let (runtime, stream) = (self.runtime, self.streams[usize::from(event.stream)]);
        let Played { id, unread, .. } = self.objects[index];
        match event.action {
            Action::Free => {
                if let Some((tier, stream)) = unread {
                    self.charge(self.trace.objects[index].size, tier, stream);
                }
                runtime.free(id)
            }
            Action::Save(site) => {
                self.read(index, event.stream).and_then(|()| runtime.save(id, site, stream))
            }
            Action::Fetch => {
                runtime.fetch_beside(id, stream, self.attending.as_mut().map(|it| it as _))?;
                self.read(index, event.stream)
            }
            Action::Enlist => {
                self.attending = Some(Obliging);
                runtime.enlist(id, stream, &mut Obliging)
            }
            Action::Unbind => runtime.unbind(id, stream),
            Action::RecordStream => runtime.record_stream(id, stream),
            Action::Unsave => runtime.unsave(id),
            Action::Park => runtime.park(id),
            Action::Bind(kind, site) => runtime.bind(id, kind, site),
            Action::Pin(tier) => runtime.pin(id, tier),
            Action::Use { writes } => {
                self.uses.push((index, writes));
                Ok(())
            }
            _ => Ok(()),
        }
    }

    fn act(&mut self, event: &Event) -> Result<()> {
        let (runtime, stream) = (self.runtime, self.streams[usize::from(event.stream)]);
        match event.action {
            Action::Switch => {
                let uses = std::mem::take(&mut self.uses);
                let ids: Vec<_> =
                    uses.iter().map(|&(index, writes)| (self.objects[index].id, writes)).collect();
                runtime.switch(&ids, stream, &mut Obliging)?;
                for (index, writes) in uses {
                    (0..=u8::from(writes)).try_for_each(|_| self.read(index, event.stream))?;
                }
                Ok(())
            }
            Action::Settle => runtime.settle(stream, &mut Obliging),
            Action::EndUses => runtime.end_uses(stream, &mut Obliging),
            Action::EndIdlePass => runtime.end_idle_pass(),
            Action::Overlap => {
                runtime.begin_forward();
                Ok(())
            }
            Action::Trim(tier) => runtime.trim(tier),
            Action::Step => {
                let now = (self.machine.now(), runtime.with_fast_heap(|heap| heap.remaps()));
                let before = std::mem::replace(&mut self.last_step, now);
                self.steps
                    .push(Step { simulated_seconds: now.0 - before.0, remaps: now.1 - before.1 });
                runtime.step()
            }
            _ => Ok(()),
        }
    }

    fn read(&mut self, index: usize, stream: u16) -> Result<()> {
        let (tier, _) = self.runtime.whereabouts(self.objects[index].id)?;
        self.objects[index].unread = None;
        self.charge(self.trace.objects[index].size, tier, stream);
        Ok(())
    }

    fn charge(&mut self, size: Bytes, tier: Tier, stream: u16) {
        let speeds = self.replay.speeds;
        let seconds =
            size.0 as f64 / if tier == Tier::Fast { speeds.fast } else { speeds.slow }.0 as f64;
        self.busy += seconds;
        self.machine.work(self.streams[usize::from(stream)], seconds);
    }

    pub fn finish(self, events: usize, has_budget: bool) -> Outcome {
        let (stats, now) = (self.runtime.stats(), self.machine.now());
        let judged = self.objects.iter().zip(&self.labels);
        let judged =
            judged.filter_map(|(played, &label)| Some((played.predicted_permanent, label?)));
        let (mut notes, is_predicted) =
            (self.trace.notes.clone(), self.replay.lifetimes == Lifetimes::Predicted);
        let has_basis = self.trace.stacks.are_real() || !self.steps.is_empty();
        let lack = match self.trace.has_lifetimes() {
            false => Some("it shows no allocation's lifetime, so none is judged"),
            true => {
                (!has_basis).then_some("it has no stacks and no steps to predict lifetimes from")
            }
        };
        notes.extend(lack.filter(|_| is_predicted).map(String::from));
        let is_quick = matches!(self.replay.pool, Pool::Quick(_));
        Outcome {
            format: self.trace.format,
            policy: stats.policy,
            pool: match self.replay.pool {
                Pool::Halomem => "halomem",
                Pool::Quick(_) => "quickpool",
                Pool::Numa => "numa",
            },
            budget_bytes: has_budget.then_some(stats.fast.budget),
            page_bytes: (!is_quick).then(|| self.runtime.with_fast_heap(|heap| heap.page())),
            events,
            allocations: self.trace.allocations(),
            peak_live_bytes: self.trace.peak,
            peak_reserved_bytes: Bytes(stats.fast.reserved.high_water),
            peak_host_bytes: Bytes(stats.slow.used.high_water),
            remaps: stats.remaps,
            bytes_moved: stats.bytes_moved,
            bytes_on_demand: stats.bytes_on_demand,
            bytes_spilled: stats.bytes_spilled,
            speeds: self.replay.speeds,
            simulated_seconds: now,
            simulated_stall_seconds: (now - self.busy).max(0.0),
            steps: self.steps,
            prediction: (is_predicted && lack.is_none()).then(|| judged.collect()),
            notes,
            curves: self.curves,
        }
    }
}
