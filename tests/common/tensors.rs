//! An owner of bound objects that knows what each of them should hold.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use halomem::{Addr, Bytes, Kind, ObjectId, Owner, Result};

use super::Job;

#[derive(Default)]
pub struct Tensors {
    pub known: HashMap<ObjectId, (Addr, Bytes, u8)>,
    pub written: HashSet<ObjectId>,
    pub aliased: HashSet<ObjectId>,
    /// Whether `written` has every write, as PyTorch's own operators allow. No fingerprint is taken then.
    pub knows_writes: bool,
    /// Whether it reveals an object before it reads it outside a switch point, so that copies may be compressed.
    pub reveals: bool,
}

impl Owner for Tensors {
    fn can_rebind(&mut self, id: ObjectId) -> bool {
        !self.aliased.contains(&id)
    }

    fn was_written(&mut self, id: ObjectId) -> bool {
        self.written.remove(&id)
    }

    fn hides_writes(&mut self, _: ObjectId) -> bool {
        !self.knows_writes
    }

    fn hears_all_reads(&mut self) -> bool {
        self.reveals
    }

    fn rebind(&mut self, id: ObjectId, addr: Addr) {
        assert!(!self.aliased.contains(&id));
        self.known.get_mut(&id).unwrap().0 = addr;
    }
}

impl Tensors {
    pub fn add(&mut self, job: &Job, size: Bytes, kind: Kind) -> Result<ObjectId> {
        let object = job.runtime.allocate(size, job.stream)?;
        job.sim.fill(object.addr, size, 0, job.stream, Duration::ZERO)?;
        let bound = job.runtime.bind(object.id, kind, job.runtime.site(&format!("{kind:?}")));
        bound.inspect_err(|_| job.runtime.free(object.id).unwrap())?;
        self.known.insert(object.id, (object.addr, size, 0));
        Ok(object.id)
    }

    pub fn read(&self, job: &Job, id: ObjectId, time: Duration) {
        let (addr, size, value) = self.known[&id];
        assert!(
            job.sim.load(addr, size, job.stream, time).unwrap().iter().all(|&byte| byte == value),
            "{id}"
        );
    }

    pub fn write(&mut self, job: &Job, id: ObjectId) {
        self.read(job, id, Duration::ZERO);
        let (addr, size, value) = self.known.get_mut(&id).unwrap();
        *value = value.wrapping_add(1);
        job.sim.fill(*addr, *size, *value, job.stream, Duration::ZERO).unwrap();
    }

    pub fn switch(&mut self, job: &Job, uses: &[(ObjectId, bool)]) {
        job.runtime.switch(uses, job.stream, self).unwrap();
    }

    pub fn settle(&mut self, job: &Job) {
        job.runtime.settle(job.stream, self).unwrap();
    }
}
