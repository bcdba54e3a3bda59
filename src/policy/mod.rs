//! Policies decide what lives where. They see sizes, sites and events, never an address or the
//! driver, and a wrong decision costs only time: the runtime ignores what it can't do safely.
//!
//! `examples/custom_policy.rs` adds one from outside this crate.

mod baselines;
mod chain;
pub(crate) mod halo;
pub(crate) mod recompute;
mod registry;
mod view;

pub use chain::Resident;
pub use registry::Registry;
pub(crate) use view::Placed;
pub use view::{Need, Object, View};

pub use crate::config::Params;
pub use crate::hotness::Score;
use crate::stats::curve::Point;
use crate::{Bytes, Forecast, ObjectId, Tier};

/// Decides placement and movement. With every default it fills the fast tier, then spills.
pub trait Policy: Send {
    /// The tier that should serve a request. The other one does if that is full.
    fn place(&mut self, _request: Request, _view: &View<'_>) -> Tier {
        Tier::Fast
    }

    /// The fast tier is full: which of [`View::movable`] should leave it? Asked again until there
    /// is room, or until the answer is `None`.
    fn victim(&mut self, _view: &View<'_>) -> Option<ObjectId> {
        None
    }

    /// Whether the policy's victims for a [prefetch](Need::Prefetch) were about to leave anyway, or leave
    /// with no transfer. If so, the runtime may also ask for such a victim while the fast tier has room, to
    /// avoid a remap.
    #[doc(hidden)]
    fn plans_victims(&self) -> bool {
        false
    }

    /// At a switch point: how much of the fast tier should be free. Bound objects are evicted to free it,
    /// since they can't leave until the next switch point. The default is nothing until the tier has been
    /// full, then about half of it, and after a whole pass what that pass needed.
    fn room(&mut self, view: &View<'_>) -> Bytes {
        view.cautious_room
    }

    /// Whether a page of a [`KernelHeap`](crate::KernelHeap) should move to the fast tier, into free
    /// room or in place of the coldest page there. Heats are recent accesses to pages of one size.
    fn promote(&mut self, heat: f64, displaced: Option<f64>) -> bool {
        // Pages that are about as hot as each other would only trade places again and again.
        heat > 2.0 * displaced.unwrap_or(0.0)
    }

    /// Sees each event after it has happened, and may ask for copies ahead of need.
    fn observe(&mut self, _event: Event, _view: &View<'_>, _moves: &mut Vec<Move>) {}

    /// Called on a chain of NUMA nodes when the scores of [`View::residents`] have new samples in them.
    /// [`Move::Relocate`] sends an object to a level. There `WriteBack` and `Prefetch` move it out and in, if
    /// there is room, and [`room`](Self::room) is not asked.
    fn rebalance(&mut self, _view: &View<'_>, _moves: &mut Vec<Move>) {}

    /// Whether the policy uses the times of the job's work. They are measured only if so.
    #[doc(hidden)]
    fn wants_times(&self) -> bool {
        false
    }

    /// Whether the copies of bound objects that come in again and again unchanged should be compressed.
    #[doc(hidden)]
    fn compresses(&self) -> bool {
        false
    }

    /// The forecast time of the running pass.
    #[doc(hidden)]
    fn forecast(&self) -> Option<Forecast> {
        None
    }

    /// Whether the policy will send a bound object away again, so that its slow copy should be kept.
    #[doc(hidden)]
    fn counts_on_copy(&self, _id: ObjectId) -> bool {
        true
    }

    /// Forecasts the time of the passes from number `since` on under other budgets.
    #[doc(hidden)]
    fn outlook(&self, _since: u64, _view: &View<'_>) -> Option<Outlook> {
        None
    }

    /// Work to do outside the runtime's lock, after an access. [`Event::TaskDone`] follows it.
    #[doc(hidden)]
    fn task(&mut self) -> Option<Task> {
        None
    }

    #[doc(hidden)]
    fn recomputer(&mut self) -> Option<&mut dyn recompute::Recomputer> {
        None
    }
}

#[doc(hidden)]
pub type Task = Box<dyn FnOnce() + Send>;

#[doc(hidden)]
pub struct Outlook {
    /// The link's speed that the forecasts assume, in bytes a second.
    pub link: f64,
    /// Plans for a budget and forecasts the result. It borrows nothing, so it can run outside the lock.
    pub at: Box<dyn Fn(Bytes) -> Point>,
}

/// A need for memory that kernels can use.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Request {
    /// The bytes needed.
    pub size: Bytes,
    /// The object that is being fetched from the slow tier, or `None` for a new one.
    pub fetching: Option<ObjectId>,
    /// Whether it is a new object that is predicted to outlive two steps.
    pub permanent: bool,
}

/// Something that the job did.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A *pass* began, with the first save or switch point since the last one ended.
    PassBegan,
    /// An object was allocated.
    Allocated(Object),
    /// An object was saved for later.
    Saved(Object),
    /// An object went out of use, so that it may move.
    Parked(Object),
    /// An object was fetched for use.
    Fetched(Object),
    /// An object died.
    Freed(Object),
    /// Bound objects can be switched now. Those about to be used have been fetched.
    SwitchPoint,
    /// A step ended or, if no object is bound, all that the pass saved has been let go. A pass whose
    /// graphs always overlap is cut short once it has grown long.
    PassEnded,
    #[doc(hidden)]
    TaskDone,
}

/// What to do now with an object that is out of use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Move {
    /// Copy it to the slow tier. It keeps its fast memory until it is chosen as a victim.
    WriteBack(ObjectId),
    /// At a switch point, take a bound object's fast memory if that needs no copy and no wait.
    Release(ObjectId),
    /// Copy it to the fast tier. After one that finds no room, the rest of the prefetches of that
    /// event are skipped. While any object is bound, they start only at a switch point.
    Prefetch(ObjectId),
    /// On a chain of NUMA nodes: move it to this [level](View::levels), parked or not.
    Relocate(ObjectId, usize),
    /// Free its memory if its owner can rebuild it, and else write it back.
    #[doc(hidden)]
    Drop(ObjectId),
    /// Write back a bound object that is not leaving yet. A full slow tier may give the copy up again.
    #[doc(hidden)]
    CopyEarly(ObjectId),
}
