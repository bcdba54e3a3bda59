//! Makes a [`Trace`] out of what a parser finds, and holds every format to the same rules.

use std::hash::Hash;

use rustc_hash::FxHashMap;

use super::stacks::StackId;
use super::{Action, Event, Object, Trace};
use crate::{Bytes, Kind, Tier};

/// The most live bytes in a trace: far beyond any machine, and low enough that no sum overflows.
const MOST_LIVE: Bytes = Bytes(1 << 46);
const MOST_STREAMS: usize = 1024;

/// Problems are plain text, to which the parser adds the line or the offset.
pub(super) type Built<T = ()> = Result<T, String>;

#[derive(Default)]
pub(super) struct Builder {
    pub trace: Trace,
    /// The time of the next events.
    pub nanos: u64,
    live: Bytes,
    streams: FxHashMap<u64, u16>,
}

impl Builder {
    pub fn new(format: &'static str) -> Self {
        Self { trace: Trace { format, ..Trace::default() }, ..Self::default() }
    }

    /// The number of the stream with this handle.
    pub fn stream(&mut self, handle: u64) -> Built<u16> {
        let next = self.streams.len();
        match *self.streams.entry(handle).or_insert(next as u16) {
            number if usize::from(number) < MOST_STREAMS => Ok(number),
            _ => Err(format!("a trace has at most {MOST_STREAMS} streams")),
        }
    }

    /// Adds an object and its allocation, and returns its index.
    pub fn allocate(&mut self, size: Bytes, stack: StackId, stream: u16, tier: Tier) -> Built<u32> {
        if size > MOST_LIVE - self.live {
            return Err(format!(
                "with {size} more, over {MOST_LIVE} are alive, which is the limit"
            ));
        }
        self.live += size;
        self.trace.peak = self.trace.peak.max(self.live);
        let index = self.trace.objects.len() as u32;
        self.trace.objects.push(Object {
            size,
            kind: Kind::Activation,
            site: None,
            origin: None,
            born: self.trace.events.len(),
            died: None,
            inherited: false,
            predicted_permanent: None,
            stack,
        });
        self.push(Action::Allocate(tier), Some(index), stream);
        Ok(index)
    }

    pub fn object(&mut self, index: u32) -> &mut Object {
        &mut self.trace.objects[index as usize]
    }

    /// Adds an action on an object, other than its allocation.
    pub fn act(&mut self, action: Action, index: u32, stream: u16) -> Built {
        let object = self.trace.objects.get_mut(index as usize).filter(|it| it.died.is_none());
        let object =
            object.ok_or_else(|| format!("object {index} is used while it is not alive"))?;
        match action {
            Action::Free => {
                object.died = Some(self.trace.events.len());
                self.live -= object.size;
            }
            Action::Save(site) | Action::Bind(_, site) | Action::Describe(_, site)
                if site.0 as usize >= self.trace.sites.len() =>
            {
                return Err(format!("site {} is used before it is named", site.0));
            }
            Action::Save(site) => object.site = object.site.or(Some(site)),
            Action::Bind(kind, site) | Action::Describe(Some(kind), site) => {
                // The format has no number for `Other`, and a bound object is no activation.
                let is_other = matches!(action, Action::Bind(Kind::Activation, _));
                (object.kind, object.site) =
                    (if is_other { Kind::Other } else { kind }, Some(site));
            }
            Action::Describe(None, site) => object.origin = Some(site),
            _ => {}
        }
        self.push(action, Some(index), stream);
        Ok(())
    }

    pub fn push(&mut self, action: Action, object: Option<u32>, stream: u16) {
        self.trace.events.push(Event { nanos: self.nanos, action, object, stream });
    }

    pub fn finish(mut self) -> Trace {
        self.trace.streams = self.streams.len().max(1);
        self.trace
    }
}

/// The live objects of a format that knows them by their address.
pub(super) struct Addresses<K> {
    live: FxHashMap<K, u32>,
    /// Maps an object to the live object whose address it reused. That happens because empty allocations
    /// may share an address, and a reallocation may move an object without a record.
    hidden: FxHashMap<u32, u32>,
    unknown_frees: usize,
}

impl<K: Hash + Eq> Addresses<K> {
    pub fn new() -> Self {
        let (live, hidden) = Default::default();
        Self { live, hidden, unknown_frees: 0 }
    }

    pub fn allocate(
        &mut self,
        builder: &mut Builder,
        address: K,
        size: Bytes,
        stack: StackId,
        stream: u16,
    ) -> Built<u32> {
        let index = builder.allocate(size, stack, stream, Tier::Fast)?;
        self.hidden.extend(self.live.insert(address, index).map(|earlier| (index, earlier)));
        Ok(index)
    }

    pub fn free(&mut self, builder: &mut Builder, address: K, stream: u16) -> Built {
        let Some(index) = self.live.remove(&address) else {
            self.unknown_frees += 1;
            return Ok(());
        };
        self.live.extend(self.hidden.remove(&index).map(|earlier| (address, earlier)));
        if builder.trace.events[builder.trace.objects[index as usize].born].stream != stream {
            builder.act(Action::RecordStream, index, stream)?;
        }
        builder.act(Action::Free, index, 0)
    }

    pub fn finish(self, mut builder: Builder) -> Trace {
        for (count, what) in [
            (self.unknown_frees, "frees of an address that is not alive, which were left out"),
            (self.hidden.len(), "objects whose address was given out again, which stay alive"),
        ] {
            builder.trace.notes.extend((count > 0).then(|| format!("{what}: {count}")));
        }
        builder.finish()
    }
}
