//! The floor of the Site benchmark: a client that sends its requests and reads its watches.
//!
//! This is not an operator. It caches no dependents, compares nothing and handles no failure,
//! because it knows what the benchmark will do. Its CPU time shows what no operator can save.

mod connection;
mod watch;
mod writes;

use std::{
    collections::{HashMap, VecDeque},
    env, fs, thread,
    time::Duration,
};

use anyhow::Result;
use connection::Connection;
use memchr::memmem;
use serde::{Deserialize, de::IgnoredAny};
use watch::Watch;
use writes::Write;

/// Waking up costs more than reading does, so what arrives within this time is read at once.
const PAUSE: Duration = Duration::from_millis(10);
const SITES_AT_A_TIME: usize = 16;

const CREATE: &[Write] = &[
    Write::AddFinalizer,
    Write::ConfigMap,
    Write::Deployment,
    Write::Service,
    Write::Status,
];
const UPDATE: &[Write] = &[Write::ConfigMap, Write::Deployment, Write::Status];

/// What is done with the JSON of a watch event.
type OnEvent = fn(&mut Work, &[u8]) -> Result<()>;

#[derive(Deserialize)]
struct Event<T> {
    object: T,
}

#[derive(Deserialize)]
struct Site {
    metadata: Metadata,
    spec: Spec,
    status: Option<Status>,
}

#[derive(Deserialize)]
struct ConfigMap {
    metadata: Metadata,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Metadata {
    name: String,
    uid: String,
    #[serde(default)]
    generation: i64,
    deletion_timestamp: Option<IgnoredAny>,
}

#[derive(Deserialize)]
struct Spec {
    html: String,
    replicas: i32,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Status {
    observed_generation: i64,
}

/// The Sites, and the writes that they still need.
#[derive(Default)]
struct Work {
    sites: HashMap<String, Site>,
    waiting: VecDeque<(String, &'static [Write])>,
    /// The unanswered streams of each Site that is being worked on.
    running: Vec<Vec<u32>>,
}

impl Work {
    fn on_site(&mut self, line: &[u8]) -> Result<()> {
        let site = serde_json::from_slice::<Event<Site>>(line)?.object;
        let (name, generation) = (site.metadata.name.clone(), site.metadata.generation);
        let writes = match &site.status {
            _ if site.metadata.deletion_timestamp.is_some() => &[Write::RemoveFinalizer],
            None => CREATE,
            Some(status) if status.observed_generation != generation => UPDATE,
            Some(_) => &[],
        };
        let before = self.sites.insert(name.clone(), site);
        if before.is_none_or(|before| before.metadata.generation != generation) {
            self.waiting.push_back((name, writes));
        }
        Ok(())
    }

    fn on_config_map(&mut self, line: &[u8]) -> Result<()> {
        if memmem::find(line, br#""index.html":"drift""#).is_some() {
            let drifted = serde_json::from_slice::<Event<ConfigMap>>(line)?.object;
            let name = drifted.metadata.name;
            self.waiting.push_back((name, &[Write::ConfigMap]));
        }
        Ok(())
    }

    fn on_answer(&mut self, stream: u32) {
        self.running.retain_mut(|streams| {
            streams.retain(|unanswered| *unanswered != stream);
            !streams.is_empty()
        });
    }

    fn start_waiting_sites(&mut self, connection: &mut Connection) {
        while self.running.len() < SITES_AT_A_TIME
            && let Some((name, writes)) = self.waiting.pop_front()
        {
            println!("reconcile");
            let site = &self.sites[&name];
            let streams = writes.iter().map(|write| write.send(site, connection));
            let streams: Vec<u32> = streams.collect();
            if !streams.is_empty() {
                self.running.push(streams);
            }
        }
    }
}

fn main() -> Result<()> {
    if env::args().any(|argument| argument == "--bench") {
        println!("Nothing was measured. To run this client, use tests/bench/site/compare.py.");
        return Ok(());
    }
    let kubeconfig = serde_saphyr::from_str(&fs::read_to_string(env::var("KUBECONFIG")?)?)?;
    let mut connection = Connection::open(&kubeconfig)?;
    let ours = "app.kubernetes.io%2Fmanaged-by%3Dsite-operator";
    let mut watches: [(Watch, OnEvent); 4] = [
        (
            Watch::new("/apis/bench.example.com/v1/sites", ""),
            Work::on_site,
        ),
        (Watch::new("/api/v1/configmaps", ours), Work::on_config_map),
        (Watch::new("/apis/apps/v1/deployments", ours), |_, _| Ok(())),
        (Watch::new("/api/v1/services", ours), |_, _| Ok(())),
    ];

    let mut work = Work::default();
    loop {
        for (watch, _) in &mut watches {
            watch.keep_open(&mut connection)?;
        }
        work.start_waiting_sites(&mut connection);
        connection.flush()?;
        thread::sleep(PAUSE);
        connection.receive(|received| {
            match watches
                .iter_mut()
                .find(|(watch, _)| watch.is_on(received.stream))
            {
                Some((watch, on_event)) => {
                    watch.read(&received, |line| on_event(&mut work, line))?
                }
                None if received.is_last => work.on_answer(received.stream),
                None => {}
            }
            Ok(())
        })?;
    }
}
