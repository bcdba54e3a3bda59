//! Several simulated GPUs in one process, with the driver's rules for them.
//!
//! - A stream belongs to one GPU, and every GPU's default stream has the same handle. Work and
//!   events go only to the streams of the GPU that a call names. Any stream may wait for any event.
//! - Mapped memory can be used by its own GPU and by those that were granted access. Others reach
//!   it only by a copy that names both GPUs. Pinned memory is open to all.

use std::fs::File;
use std::io::Write;
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use rustix::fs::{MemfdFlags, memfd_create};

use super::Sim;
use super::machine::{Gpu, Machine, Mode};
use crate::backend::peering::{Exported, ExportedPage, Imported};
use crate::backend::{Backend, Peering};
use crate::units::Span;
use crate::{Addr, Bytes, Error, Result, Stream};

impl Machine {
    pub fn add_gpu(&mut self, is_linked: bool) -> u32 {
        let ordinal = self.gpus.all.len() as u32;
        let default_stream = self.add_stream(ordinal).0 as usize;
        self.gpus.all.push(Gpu { default_stream, is_linked, granted: vec![ordinal] });
        ordinal
    }

    /// The index of the stream that a call on GPU `caller` means.
    pub fn resolve(&mut self, caller: u32, stream: Stream) -> Result<Stream> {
        let gpu = stream.other_gpu().unwrap_or(caller);
        let index = match stream.raw() {
            0 => self.gpus.all.get(gpu as usize).map(|gpu| gpu.default_stream),
            index => Some(index as usize),
        };
        match index.and_then(|index| Some((index, *self.stream_owners.get(index)?))) {
            None => Err(Error::backend("sim", "no such stream")),
            Some((index, _)) if self.destroyed.contains(&Stream(index as u64)) => {
                Err(self.fault(format!("stream {index} is used after it was destroyed")))
            }
            Some((index, owner)) if owner == gpu => Ok(Stream(index as u64)),
            Some((index, owner)) => {
                Err(self
                    .fault(format!("GPU {owner}'s stream {index} is used in GPU {gpu}'s context")))
            }
        }
    }

    /// Faults unless GPU `user` may use the memory at `addr`.
    fn check_access(&mut self, user: u32, addr: Addr) -> Result<()> {
        match self.owner_at(addr) {
            Some(owner) if !self.gpus.all[owner as usize].granted.contains(&user) => {
                Err(self.fault(format!("GPU {user} uses {addr:x?} with no grant from GPU {owner}")))
            }
            _ => Ok(()),
        }
    }
}

impl Sim {
    /// Another GPU of the same process, with as much memory as this one. Unless `is_linked`, it and
    /// the others can't be granted access to each other's memory.
    pub fn another_gpu(&self, is_linked: bool) -> Self {
        let ordinal = self.machine.lock().add_gpu(is_linked);
        Self { ordinal, account: Arc::default(), ..self.clone() }
    }

    pub(super) fn check_access(&self, addr: Addr) -> Result<()> {
        self.machine.lock().check_access(self.ordinal, addr)
    }
}

impl Peering for Sim {
    fn ordinal(&self) -> u32 {
        self.ordinal
    }

    fn grant(&self, ordinal: u32) -> Result<bool> {
        let all = &mut self.machine.lock().gpus.all;
        let is_linked = |gpu: u32| all.get(gpu as usize).is_some_and(|gpu| gpu.is_linked);
        let can_reach = is_linked(ordinal) && is_linked(self.ordinal);
        all[self.ordinal as usize].granted.extend(can_reach.then_some(ordinal));
        Ok(can_reach)
    }

    fn is_pinned(&self, addr: Addr) -> bool {
        self.machine.lock().owner_at(addr).is_none()
    }

    fn copy_between(&self, from: (Span, u32), to: (Addr, u32), stream: Stream) -> Result<()> {
        for (addr, named) in [(from.0.start, from.1), to] {
            let machine = &mut *self.machine.lock();
            if machine.owner_at(addr) != Some(named) {
                return Err(machine.fault(format!("{addr:x?} is not GPU {named}'s memory")));
            }
        }
        self.transfer(from.0, Mode::Read, to.0, self.link, stream)
    }

    fn copy_pinned(&self, from: Span, to: Addr, stream: Stream) -> Result<()> {
        self.copy(from, to, stream)
    }

    /// Each file holds only a simulated frame's address, so it can be imported only in this process.
    fn export(&self, span: Span) -> Result<Option<Exported>> {
        let machine = &mut *self.machine.lock();
        if machine.owner_at(span.start).is_none() {
            return Ok(None);
        }
        let (mappings, mut pages) = (machine.mappings_over(span), Vec::new());
        for &(_, frame) in &mappings {
            let mut file = File::from(memfd_create("page", MemfdFlags::CLOEXEC).map_err(failed)?);
            file.write_all(&frame.0.to_le_bytes()).map_err(failed)?;
            let exported = machine.gpus.exported.entry(frame);
            pages.push(exported.or_insert_with(|| ExportedPage::new(file.into())).clone());
        }
        let (first, _) = mappings[0];
        Ok(Some(Exported { pages, page: first.len, offset: span.start - first.start }))
    }

    fn import(&self, pages: &[OwnedFd], page: Bytes) -> Result<Imported> {
        struct Mapping(Sim, Span);
        impl Drop for Mapping {
            fn drop(&mut self) {
                self.0.synchronize();
                _ = self.0.undo_remap(self.1);
            }
        }
        let frame = |file: &OwnedFd| {
            let (file, mut name) = (File::from(file.try_clone().map_err(failed)?), [0; 8]);
            file.read_exact_at(&mut name, 0).map_err(failed)?;
            Ok(Span::new(Addr(u64::from_le_bytes(name)), page))
        };
        let start = self.remap(&pages.iter().map(frame).collect::<Result<Vec<_>>>()?, page)?;
        let mapping = Mapping(self.clone(), Span::new(start, page * pages.len() as u64));
        Ok(Imported { start, _mapping: Box::new(mapping) })
    }
}

fn failed(error: impl ToString) -> Error {
    Error::backend("sim", error)
}
