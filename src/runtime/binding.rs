//! Making an object bound: movable although its owner can reach it at any time.

use super::State;
use super::owner::At;
use crate::object::{Binding, CopyForm, Role};
use crate::trace::Action;
use crate::{Bytes, Kind, ObjectId, Result, SiteId, Tier};

impl State {
    pub(super) fn bind(&mut self, id: ObjectId, kind: Kind, site: SiteId) -> Result<()> {
        self.objects.in_use(id)?.site = Some(site);
        self.add_binding(id)?;
        self.objects.binding(id)?.kind = if kind == Kind::Activation { Kind::Other } else { kind };
        Ok(())
    }

    pub(super) fn enlist(&mut self, id: ObjectId, at: &mut At<'_>) -> Result<()> {
        self.observers.note(Action::Enlist, Some(id), Some(at.stream));
        self.switching.is_attended = true;
        self.note_stream(at.stream);
        self.add_binding(id)?;
        self.residency.enlist(self, id, at)
    }

    /// Has the owner bind more objects, to make room for `size`. False if none of them can move now.
    pub(super) fn enlist_more(&mut self, size: Bytes, at: &mut At<'_>) -> Result<bool> {
        let more = at.owner.as_mut().map(|owner| owner.enlist_more()).unwrap_or_default();
        // The owner assumes that all of them get bound, so try each before reporting an error.
        let outcomes: Vec<_> = more.iter().map(|&id| self.enlist(id, at)).collect();
        outcomes.into_iter().collect::<Result<()>>()?;
        if at.owner.is_some() && !at.can_switch() {
            self.crossings.was_interrupted |= self.objects.switchable.bytes >= size;
            let interrupted = &mut self.switching.interrupted;
            *interrupted = (*interrupted + size).min(self.fast.capacity() / 4);
            return Ok(false);
        }
        Ok(!more.is_empty())
    }

    fn add_binding(&mut self, id: ObjectId) -> Result<()> {
        if self.objects.in_use(id)?.binding.is_some() {
            return Ok(());
        }
        self.unsave(id)?;
        let object = self.objects.get_mut(id)?;
        let live = if object.fast.is_some() { Tier::Fast } else { Tier::Slow };
        // A rebuild may have left its role `Input`. Only parking resets that, and a bound
        // object never parks.
        (object.role, object.may_drop) = (Role::Job, false);
        object.binding = Some(Binding {
            kind: Kind::Other,
            live,
            idle: false,
            changed: live == Tier::Fast,
            is_written: false,
            is_leaving: false,
            fingerprint: None,
            form: CopyForm { since: self.pass.number, ..CopyForm::default() },
        });
        self.objects.reindex(id);
        self.switching.busy.push(id);
        Ok(())
    }

    pub(super) fn forget_binding(&mut self, id: ObjectId) -> Result<()> {
        self.switching.forget(id);
        self.objects.unbind(id)
    }

    pub(super) fn pin(&mut self, id: ObjectId, tier: Tier) -> Result<()> {
        let object = self.objects.in_use(id)?;
        let is_news = object.pin.replace(tier) != Some(tier) && object.binding.is_some();
        // Mark it busy, since a pin takes effect when an object next goes out of use.
        if is_news { self.occupy(id) } else { Ok(()) }
    }
}
