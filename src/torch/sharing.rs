//! Sharing device memory with other processes.
//!
//! A page is shared as a file descriptor. Stock PyTorch takes descriptors out of the other process
//! with `pidfd_getfd`, which containers and many distributions forbid. So the handle of a block ends
//! in a *ticket*, with which halomem asks the owner for them, over a Unix socket.
//!
//! The rest of a handle has the format of PyTorch's expandable segments, so stock PyTorch opens it
//! too.

use std::io::{self, IoSlice, IoSliceMut, Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::{Arc, Weak};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustc_hash::FxHashMap;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};
use serde::{Deserialize, Serialize};

use crate::backend::peering::{Exported, ExportedPage, Imported};
use crate::{Addr, Bytes, Error, Result, Runtime, backend};

/// A ticket is this, and then JSON.
const MARK: &[u8] = b"halomem ticket 1:";
/// How long either side waits for the other.
const PATIENCE: Duration = Duration::from_secs(30);

#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Ticket {
    socket: String,
    page_size: u64,
    pages: Vec<u64>,
}

type Offers = Mutex<FxHashMap<u64, Weak<ExportedPage>>>;

/// Hands this process's exported pages to other processes of the same user.
pub(crate) struct Server {
    socket: String,
    offers: Arc<Offers>,
}

impl Server {
    /// Its thread runs until the process ends.
    pub fn start() -> Result<Self> {
        let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos();
        let (socket, offers) = (format!("halomem-{}-{now}", std::process::id()), Arc::default());
        let listener =
            SocketAddr::from_abstract_name(&socket).and_then(|at| UnixListener::bind_addr(&at));
        let listener =
            listener.map_err(|error| Error::backend("listening for other processes", error))?;
        let served = Arc::clone(&offers);
        // Errors are ignored here, since the client sees the failure itself.
        backend::spawn("sharing", move || {
            listener.incoming().flatten().for_each(|it| _ = serve(it, &served))
        })?;
        Ok(Self { socket, offers })
    }

    /// The ticket for these pages. The same pages always get the same one, since PyTorch recognizes a storage
    /// that it has already received by its handle.
    pub fn ticket(&self, exported: &Exported) -> Vec<u8> {
        let mut offers = self.offers.lock();
        offers.retain(|_, page| page.strong_count() > 0);
        offers.extend(exported.pages.iter().map(|page| (page.number, Arc::downgrade(page))));
        let pages = exported.pages.iter().map(|page| page.number).collect();
        let ticket = Ticket { socket: self.socket.clone(), page_size: exported.page.0, pages };
        [MARK, &serde_json::to_vec(&ticket).expect("it is plain data")].concat()
    }
}

/// Answers each page's number with a byte that carries its descriptor.
fn serve(mut visitor: UnixStream, offers: &Offers) -> io::Result<()> {
    if net::sockopt::socket_peercred(&visitor)?.uid != rustix::process::geteuid() {
        return Ok(());
    }
    visitor.set_read_timeout(Some(PATIENCE))?;
    visitor.set_write_timeout(Some(PATIENCE))?;
    loop {
        let mut number = [0; 8];
        visitor.read_exact(&mut number)?;
        let page = offers.lock().get(&u64::from_le_bytes(number)).and_then(Weak::upgrade);
        let Some(page) = page else { return Ok(()) };
        let (files, mut space) =
            ([page.file.as_fd()], [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))]);
        let mut control = SendAncillaryBuffer::new(&mut space);
        control.push(SendAncillaryMessage::ScmRights(&files));
        net::sendmsg(&visitor, &[IoSlice::new(&[0])], &mut control, net::SendFlags::NOSIGNAL)?;
    }
}

fn fetch(ticket: &Ticket) -> io::Result<Vec<OwnedFd>> {
    let mut owner = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&ticket.socket)?)?;
    owner.set_read_timeout(Some(PATIENCE))?;
    let ask = |number: &u64| {
        owner.write_all(&number.to_le_bytes())?;
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
        let (mut control, flags) =
            (RecvAncillaryBuffer::new(&mut space), net::RecvFlags::CMSG_CLOEXEC);
        rustix::io::retry_on_intr(|| {
            net::recvmsg(&owner, &mut [IoSliceMut::new(&mut [0])], &mut control, flags)
        })?;
        let file = control.drain().find_map(|message| match message {
            RecvAncillaryMessage::ScmRights(mut files) => files.next(),
            _ => None,
        });
        file.ok_or_else(|| io::Error::other("it has released the memory, or is another user's"))
    };
    ticket.pages.iter().map(ask).collect()
}

/// The pages of other processes that are mapped here, each with its number of users.
#[derive(Default)]
pub(crate) struct Imports(Mutex<FxHashMap<(usize, Ticket), (Imported, usize)>>);

impl Imports {
    /// The address of the first page. `None` if the handle has no ticket, and so is stock PyTorch's.
    pub fn open<'a>(
        &self,
        handle: &[u8],
        device: usize,
        runtime: impl FnOnce() -> Result<&'a Runtime>,
    ) -> Result<Option<Addr>> {
        let Some(start) = handle.windows(MARK.len()).rposition(|bytes| bytes == MARK) else {
            return Ok(None);
        };
        let failed = |error: &dyn ToString| {
            Error::backend("asking the process that shared a tensor", error.to_string())
        };
        let ticket = serde_json::from_slice(&handle[start + MARK.len()..])
            .map_err(|error| failed(&error))?;
        let (key, mut open) = ((device, ticket), self.0.lock());
        if let Some((imported, users)) = open.get_mut(&key) {
            *users += 1;
            return Ok(Some(imported.start));
        }
        let files = fetch(&key.1).map_err(|error| failed(&error))?;
        let imported = runtime()?.import(&files, Bytes(key.1.page_size))?;
        Ok(Some(open.entry(key).or_insert((imported, 1)).0.start))
    }

    /// Ends one use of the mapping at `addr`. Ending the last unmaps it, which waits for the device.
    pub fn close(&self, addr: Addr) {
        let mut open = self.0.lock();
        let is_unused = |_: &_, (imported, users): &mut (Imported, usize)| {
            *users -= usize::from(imported.start == addr);
            *users == 0
        };
        let unused: Vec<_> = open.extract_if(is_unused).collect();
        drop(open);
        drop(unused);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::policy::Registry;
    use crate::units::Span;
    use crate::{Config, Sim, SimSpec, Stream, Tier};

    #[test]
    fn a_ticket_maps_the_same_bytes_for_as_long_as_the_owner_has_the_pages() {
        let sim =
            Sim::new(SimSpec { fast: Bytes::mib(1), slow: Bytes::mib(1), link: Bytes::gib(1) });
        let runtime = Runtime::simulated(&Config::default(), &Registry::default(), &sim).unwrap();
        let (stream, size) = (Stream::DEFAULT, Bytes(10_000));
        let [before, object] = [(); 2].map(|()| runtime.allocate(size, stream).unwrap());
        let exported = runtime.export(Span::new(object.addr, size)).unwrap().unwrap();
        let (server, imports) = (Server::start().unwrap(), Imports::default());
        let handle = [b"stock's part", &server.ticket(&exported)[..]].concat();
        let open = || imports.open(&handle, 0, || Ok(&runtime));

        let start = open().unwrap().unwrap();
        sim.fill(start + exported.offset, size, 9, stream, Duration::ZERO).unwrap();
        assert_eq!(runtime.read(object.id, stream).unwrap(), [9; 10_000]);
        assert_eq!(open().unwrap(), Some(start));
        imports.close(start);
        assert_eq!(
            sim.load(start + exported.offset, Bytes(1), stream, Duration::ZERO).unwrap(),
            [9]
        );
        imports.close(start);

        drop(exported);
        [before, object].iter().for_each(|it| runtime.free(it.id).unwrap());
        runtime.trim(Tier::Fast).unwrap();
        assert!(open().unwrap_err().to_string().contains("has released the memory"));
        assert_eq!(imports.open(b"stock's part", 0, || Ok(&runtime)).unwrap(), None);
        assert_eq!(sim.faults(), [""; 0]);
    }
}
