//! The service: the one thread that gets more memory from the driver for a runtime.
//!
//! Host threads send it *orders*, which are closures to run, and those wake it. A GPU kernel can't wake a
//! thread, so the service also polls its [`Client`]s at the intervals that they ask for.
//!
//! A host thread may hold any lock while it waits for its order. So orders take no lock, and the service
//! waits for a lock that a host thread can hold only through [`Service::lock`].

use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};
use parking_lot::{Mutex, MutexGuard};

use crate::Result;
use crate::backend::{self, Backend};

/// The longest that an order is delayed while the service waits for a lock.
const LOCK_SLICE: Duration = Duration::from_micros(50);

type Order = Box<dyn FnOnce() + Send>;
type Clients = Mutex<Vec<Arc<dyn Client>>>;

/// A source of requests that has to be polled.
pub(crate) trait Client: Send + Sync {
    /// Answers what has come in, and says how long the service may sleep. It must not panic.
    fn attend(&self) -> Duration;
}

pub(crate) struct Service {
    backend: Arc<dyn Backend>,
    /// The service's thread. `None` in a replay, where callers run their own orders.
    worker: Option<Worker>,
    clients: Arc<Clients>,
    orders_done: AtomicU64,
}

struct Worker {
    orders: Sender<Order>,
    inbox: Receiver<Order>,
    thread: JoinHandle<()>,
}

impl Worker {
    fn is_current(&self) -> bool {
        self.thread.thread().id() == thread::current().id()
    }
}

impl Service {
    pub fn start(backend: Arc<dyn Backend>) -> Result<Self> {
        let clients = Arc::<Clients>::default();
        let worker = if backend.is_model() {
            None
        } else {
            let (orders, inbox) = crossbeam_channel::unbounded();
            let (backend, own_inbox, clients) = (backend.clone(), inbox.clone(), clients.clone());
            let thread = backend::spawn("service", move || run(&*backend, &own_inbox, &clients))?;
            Some(Worker { orders, inbox, thread })
        };
        Ok(Self { backend, worker, clients, orders_done: AtomicU64::new(0) })
    }

    pub fn backend(&self) -> &Arc<dyn Backend> {
        &self.backend
    }

    /// Has the service make a call that gets memory, and waits for it. A panic is passed on to the caller.
    pub fn order<T: Send + 'static>(
        &self,
        call: impl FnOnce(&dyn Backend) -> T + Send + 'static,
    ) -> T {
        let Some(worker) = self.worker.as_ref().filter(|worker| !worker.is_current()) else {
            return call(&*self.backend);
        };
        let (backend, (reply, replied)) = (self.backend.clone(), crossbeam_channel::bounded(1));
        _ = worker.orders.send(Box::new(move || {
            _ = reply.send(panic::catch_unwind(AssertUnwindSafe(move || call(&*backend))));
        }));
        let outcome = replied.recv().expect("the thread lives as long as the service");
        self.orders_done.fetch_add(1, Ordering::Relaxed);
        outcome.unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    pub fn orders_done(&self) -> u64 {
        self.orders_done.load(Ordering::Relaxed)
    }

    /// Takes a lock whose holder may be waiting for an order. The service runs orders while it waits.
    pub fn lock<'a, T>(&self, mutex: &'a Mutex<T>) -> MutexGuard<'a, T> {
        let Some(worker) = self.worker.as_ref().filter(|worker| worker.is_current()) else {
            return mutex.lock();
        };
        loop {
            match mutex.try_lock_for(LOCK_SLICE) {
                Some(guard) => return guard,
                None => worker.inbox.try_iter().for_each(|order| order()),
            }
        }
    }

    pub fn add(&self, client: Arc<dyn Client>) {
        self.clients.lock().push(client);
        self.wake();
    }

    /// Once this returns, the service is not attending to the client, and holds no reference to it.
    pub fn remove(&self, client: &dyn Client) {
        self.clients.lock().retain(|other| !std::ptr::addr_eq(Arc::as_ptr(other), client));
    }

    /// Has the service attend to its clients now.
    pub fn wake(&self) {
        if let Some(worker) = self.worker.as_ref().filter(|worker| worker.orders.is_empty()) {
            _ = worker.orders.send(Box::new(|| {}));
        }
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        if let Some(Worker { orders, thread, .. }) = self.worker.take() {
            drop(orders);
            _ = thread.join();
        }
    }
}

fn run(backend: &dyn Backend, inbox: &Receiver<Order>, clients: &Clients) {
    // Otherwise this thread's driver calls would break a graph capture on any other.
    let _relaxed = backend.captures().map(|captures| captures.relax());
    loop {
        let sleep = clients.lock().iter().map(|client| client.attend()).min();
        let order = match sleep {
            None => inbox.recv().map_err(RecvTimeoutError::from),
            Some(sleep) => inbox.recv_timeout(sleep),
        };
        match order {
            Ok(order) => order(),
            Err(RecvTimeoutError::Timeout) => thread::yield_now(),
            Err(RecvTimeoutError::Disconnected) => return,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Bytes, Sim, SimSpec};

    fn service() -> Arc<Service> {
        let sim = Sim::new(SimSpec { fast: Bytes::mib(8), slow: Bytes::mib(8), link: Bytes(1) });
        Arc::new(Service::start(Arc::new(sim)).unwrap())
    }

    fn thread_name(_: &dyn Backend) -> String {
        thread::current().name().unwrap().to_owned()
    }

    #[test]
    fn a_panic_in_an_order_is_the_callers_and_the_service_goes_on() {
        let service = service();
        assert!(panic::catch_unwind(AssertUnwindSafe(|| service.order(|_| panic!()))).is_err());
        assert_eq!(service.order(thread_name), "halomem-service");
    }

    #[test]
    fn an_order_is_answered_while_a_client_waits_for_the_callers_lock() {
        struct Locker(Arc<Service>, Mutex<()>, Sender<()>);
        impl Client for Locker {
            fn attend(&self) -> Duration {
                _ = self.2.send(());
                drop(self.0.lock(&self.1));
                Duration::from_secs(60)
            }
        }
        let (service, (attending, attends)) = (service(), crossbeam_channel::unbounded());
        let client = Arc::new(Locker(service.clone(), Mutex::default(), attending));
        let held = client.1.lock();
        service.add(client.clone());
        attends.recv().unwrap();
        assert_eq!(service.order(thread_name), "halomem-service");
        drop(held);
        service.remove(&*client);
        assert_eq!(Arc::strong_count(&client), 1);
    }
}
