//! Replicas that share the primaries with `--balance`.

mod caches;
mod moves;
mod operating;
mod processes;

use k8s_openapi::api::coordination::v1::Lease;
use lapstrake::{
    Pipeline,
    read::CacheReader,
    testkit::{Exchange, Traffic},
};

use crate::support::*;

/// Leases that no test waits out.
const LONG: &str = "--balance --lease-duration 1h --renew-deadline 30m --retry-period 400ms";
const SHORT: &str = "--balance --lease-duration 8s --renew-deadline 4s --retry-period 400ms";
const SLOT_LABEL: &str = "lapstrake.dev/slot";

/// Works out a primary's slot as the manual describes it.
fn slot_of(namespace: &str, name: &str) -> usize {
    let mut hash = 0xcbf2_9ce4_8422_2325_u64;
    for byte in format!("{namespace}/{name}").bytes() {
        hash = (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
    }
    hash = (hash ^ (hash >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    hash = (hash ^ (hash >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    (hash >> 56) as usize
}

/// Returns the holder of a replica's Lease and the slots that it claims, unless it is vacant.
fn seat_in(lease: &Value) -> Option<(String, Vec<usize>)> {
    let holder = lease["spec"]["holderIdentity"].as_str()?;
    let digits = lease["metadata"]["annotations"]["lapstrake.dev/slots"].as_str()?;
    let digits: Vec<u32> = digits.chars().rev().flat_map(|c| c.to_digit(16)).collect();
    let slots = (0..256).filter(|slot| digits[slot / 4] >> (slot % 4) & 1 == 1);
    (!holder.is_empty()).then(|| (holder.into(), slots.collect()))
}

async fn seats(client: Client) -> Vec<(String, Vec<usize>)> {
    let leases = kube::Api::<Lease>::default_namespaced(client);
    let leases = leases.list(&Default::default()).await.unwrap();
    let seats = leases.iter().filter_map(|lease| seat_in(&json!(lease)));
    seats.collect()
}

/// Waits until `count` replicas claim even shares, and returns the holder of each slot.
async fn until_even(client: Client, count: usize) -> Vec<String> {
    let check = || async {
        let seats = seats(client.clone()).await;
        let mut holders = vec![String::new(); 256];
        for (holder, slots) in &seats {
            for slot in slots {
                holders[*slot].clone_from(holder);
            }
        }
        let sizes: Vec<usize> = seats.iter().map(|(_, slots)| slots.len()).collect();
        let is_even = sizes.len() == count
            && sizes.iter().sum::<usize>() == 256
            && sizes.iter().all(|size| *size >= 256 / count)
            && holders.iter().all(|holder| !holder.is_empty());
        is_even.then_some(holders).ok_or(format!("{sizes:?}"))
    };
    eventually("even shares", check).await.unwrap()
}

/// Tells a handler which replica it runs in.
struct Name(&'static str);

/// Copies the spec into a ConfigMap and into the status.
async fn noting(object: Arc<Foo>, cx: Context) -> Result<Action> {
    let Name(replica) = *cx.state::<Name>()?;
    CALLS.with_borrow_mut(|calls| calls.push((replica, object.name_any())));
    mirror(object, cx).await
}

thread_local! {
    /// The replica and the primary of each call of [`noting`] in this test.
    static CALLS: std::cell::RefCell<Vec<(&'static str, String)>> = Default::default();
}

/// Returns the replicas that have reconciled `name`, in order.
fn callers(name: &str) -> Vec<&'static str> {
    CALLS.with_borrow(|calls| {
        let calls = calls.iter().filter(|(_, primary)| primary == name);
        calls.map(|(replica, _)| *replica).collect()
    })
}

/// An operator in this process, with traffic of its own.
struct Replica {
    running: Running,
    traffic: Traffic,
    reader: CacheReader,
}

impl Replica {
    /// Starts a replica whose handler is [`noting`].
    fn usual(world: &'static World, name: &'static str, line: &str) -> Self {
        Self::start(world, name, line, |controller| {
            world.build(controller.owns::<ConfigMap>(), filtered(), noting)
        })
    }

    fn start(
        world: &'static World,
        name: &'static str,
        line: &str,
        build: impl FnOnce(Controller<Foo>) -> Result<Pipeline, lapstrake::Error>,
    ) -> Self {
        let traffic = Traffic::default();
        let controller = Controller::<Foo>::new("operator", traffic.wrap(world.admin()))
            .namespaces([world.namespace()])
            .state(Name(name))
            .strict();
        let pipeline = build(controller).unwrap();
        Self {
            reader: pipeline.reader(),
            running: launch(Ok(pipeline), line),
            traffic,
        }
    }

    fn requests(&self, filter: impl Fn(&Exchange) -> bool) -> Vec<Exchange> {
        let mut requests = self.traffic.requests();
        requests.retain(filter);
        requests
    }

    /// Returns the writes to primaries and dependents.
    fn writes(&self) -> Vec<String> {
        let is_work = |resource: &str| !matches!(resource, "leases" | "selfsubjectaccessreviews");
        let writes = self.requests(|request| request.is_write() && is_work(&request.resource));
        writes.iter().map(ToString::to_string).collect()
    }

    /// Waits until the replica has read the Leases a few more times.
    async fn until_more_rounds(&self) {
        let is_read = |request: &Exchange| !request.is_write() && request.resource == "leases";
        let before = self.requests(is_read).len();
        until("reads of Leases", || {
            self.requests(is_read).len() > before + 6
        })
        .await;
    }

    async fn cached<K: Object>(&self) -> Vec<String> {
        let objects = self.reader.list::<K>().cached_only().await.unwrap();
        objects.iter().map(|object| object.name_any()).collect()
    }
}

/// Creates some Foos, and returns their names in order.
async fn create_some(world: &World, count: usize) -> Vec<String> {
    let names: Vec<String> = (0..count).map(|index| format!("foo-{index:02}")).collect();
    world.create_many(names.iter().cloned()).await;
    names
}

/// Edits each of `names`, and waits until all are served.
async fn edit_all(world: &World, names: &[String], value: &str) {
    for name in names {
        world.edit(name, value).await;
    }
    for name in names {
        world.served(name).await;
    }
}

/// Returns names for primaries that the first of two replicas serves, and that the second does.
///
/// The replicas in the first two seats always divide the slots in this way.
fn one_for_each(world: &World) -> [String; 2] {
    const OF_SECOND: &str = "7fcf07893718be28a6ee49ce505446330a65453af5a6415325cf27ea507673f2";
    let lease = json!({"spec": {"holderIdentity": "second"},
        "metadata": {"annotations": {"lapstrake.dev/slots": OF_SECOND}}});
    let (_, of_second) = seat_in(&lease).unwrap();
    [false, true].map(|wanted| {
        let mut names = (0..).map(|index| format!("foo-{index}"));
        let moves = |name: &String| of_second.contains(&slot_of(world.namespace(), name));
        names.find(|name| moves(name) == wanted).unwrap()
    })
}

/// Starts two replicas, one after the other, and waits until they share the slots.
async fn start_two(world: &World, start: impl Fn(&'static str) -> Replica) -> [Replica; 2] {
    let first = start("first");
    until_even(world.admin(), 1).await;
    let second = start("second");
    until_even(world.admin(), 2).await;
    [first, second]
}
