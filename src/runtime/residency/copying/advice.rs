//! Turns the policy's decisions into advice and prefetches, for objects in the `unified` tier.

use crate::backend::extra_tier::Advice;
use crate::policy::{Event, Move};
use crate::runtime::State;
use crate::{ObjectId, Result, Stream};

impl State {
    /// Advises the driver about `event`, and about the `moves` that the policy answered it with.
    pub fn advise(&mut self, event: Event, moves: &[Move], stream: Stream) -> Result<()> {
        if !self.slow.has_managed() {
            return Ok(());
        }
        match event {
            Event::Allocated(object) | Event::Fetched(object) => {
                self.advise_on(object.id, Advice::Needed, stream)?
            }
            Event::Parked(object) => self.advise_on(object.id, Advice::Idle, stream)?,
            _ => {}
        }
        moves.iter().try_for_each(|&wanted| match wanted {
            Move::Prefetch(id) => self.advise_on(id, Advice::Needed, self.engine.inbound.stream),
            Move::Release(_) | Move::Relocate(..) | Move::Drop(_) => Ok(()),
            Move::WriteBack(id) | Move::CopyEarly(id) => {
                self.advise_on(id, Advice::Leave, self.engine.outbound.stream)
            }
        })
    }

    /// Advises the driver about an object's slow block, unless it has a fast block, which is the one used.
    fn advise_on(&mut self, id: ObjectId, advice: Advice, stream: Stream) -> Result<()> {
        let Ok(object) = self.objects.get(id) else { return Ok(()) };
        let (None, Some(block)) = (&object.fast, &object.slow) else { return Ok(()) };
        if advice == Advice::Leave {
            // Migrating the object before its last use has ended would only slow that use down.
            self.order.wait(stream, &object.busy_until())?;
        }
        self.slow.advise(block, advice, stream)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::{Policy, Registry, Request, View};
    use crate::{Bytes, Config, Runtime, Sim, SimSpec, Tier};

    /// Places everything in the slow tiers. At each park, it writes that object back and prefetches the one
    /// parked before.
    struct Shuffle(Option<ObjectId>);

    impl Policy for Shuffle {
        fn place(&mut self, _: Request, _: &View<'_>) -> Tier {
            Tier::Slow
        }

        fn observe(&mut self, event: Event, _: &View<'_>, moves: &mut Vec<Move>) {
            if let Event::Parked(object) = event {
                moves.push(Move::WriteBack(object.id));
                moves.extend(self.0.replace(object.id).map(Move::Prefetch));
            }
        }
    }

    #[test]
    fn managed_memory_follows_the_policy() {
        let sim =
            Sim::new(SimSpec { fast: Bytes::mib(4), slow: Bytes::mib(4), link: Bytes::mib(1) });
        let mut registry = Registry::default();
        registry.add("shuffle", |_| Ok(Shuffle(None)));
        let config = Config::parse("[tiers.unified]\nbudget = '1MiB'", "test").unwrap();
        let runtime = Runtime::simulated(&config.with_policy("shuffle"), &registry, &sim).unwrap();
        let allocate = |size| runtime.allocate(size, Stream::DEFAULT).unwrap();

        let [a, b, on_host] = [Bytes::kib(64), Bytes::kib(64), Bytes::mib(1)].map(allocate);
        assert_eq!(sim.take_advice(), [(a.addr, Advice::Needed), (b.addr, Advice::Needed)]);
        runtime.park(a.id).unwrap();
        assert_eq!(sim.take_advice(), [(a.addr, Advice::Idle), (a.addr, Advice::Leave)]);
        runtime.park(b.id).unwrap();
        assert_eq!(
            sim.take_advice(),
            [(b.addr, Advice::Idle), (b.addr, Advice::Leave), (a.addr, Advice::Needed)]
        );
        assert_eq!(runtime.fetch(b.id, Stream::DEFAULT).unwrap().addr, b.addr);
        assert_eq!(sim.take_advice(), [(b.addr, Advice::Needed)]);
        runtime.free(on_host.id).unwrap();
        assert_eq!(sim.take_advice(), []);
    }
}
