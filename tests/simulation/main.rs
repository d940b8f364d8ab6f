//! Runs the real runtime and layers on the paused clock, against a model of the API server. Each seed
//! is another order of writes, responses, lost responses, refusals, events and relists, in one of two
//! scenarios. This adds to the tests against the real server.
//!
//! The module `schedules` uses the same model to let days pass for the schedule layer.
//!
//! `SEEDS=1000..2000 cargo test --test simulation` runs other seeds.

mod copies;
mod handler;
mod schedules;
mod server;

use parking_lot::Mutex;
use server::Server;

/// Seeds that have each shown a fault, with the scenario in which they did.
const PAST_FINDS: [(Scenario, u64); 8] = [
    (Scenario::Handler, 943),
    (Scenario::Handler, 1618),
    (Scenario::Handler, 3283),
    (Scenario::Handler, 3401),
    (Scenario::Handler, 52270),
    (Scenario::Handler, 54595),
    (Scenario::Copies, 412),
    (Scenario::Copies, 3959),
];
/// Seeds of the copies scenario in which the deletion of a hot object has starved.
const PAST_FINDS_WITH_RIVAL: [u64; 3] = [2114, 5237, 5790];
/// The run stops early once this many seeds have failed.
const MOST_FAILURES: usize = 10;

#[derive(Clone, Copy, Debug)]
enum Scenario {
    /// No change is lost, no read goes back, no write strays, and no echo causes a reconcile.
    Handler,
    /// A workflow changes and deletes only what its primary made or adopted.
    Copies,
}

impl Scenario {
    /// The scenarios take turns in tens, because a seed's last digit chooses the delay of retries.
    fn of(seed: u64) -> Self {
        match seed / 10 % 2 {
            0 => Self::Handler,
            _ => Self::Copies,
        }
    }
}

/// Returns `true` for the quarter of the seeds in which a rival makes every object hot.
fn has_rival(seed: u64) -> bool {
    seed / 20 % 4 == 1
}

/// Gives the verdict and the server's journal.
fn run(scenario: Scenario, seed: u64, has_rival: bool) -> (Result<(), String>, Vec<String>) {
    let runtime = tokio::runtime::Builder::new_current_thread()
        .enable_time()
        .start_paused(true)
        .build()
        .unwrap();
    runtime.block_on(async {
        let server = Server::new(seed);
        let verdict = match scenario {
            Scenario::Handler => handler::simulate(seed, server.clone(), has_rival).await,
            Scenario::Copies => copies::simulate(seed, server.clone(), has_rival).await,
        };
        let journal = std::mem::take(&mut server.state().journal);
        (verdict, journal)
    })
}

#[test]
fn every_seed_keeps_the_promises_of_its_scenario() {
    let range = std::env::var("SEEDS").unwrap_or_else(|_| "0..200".into());
    let (first, end) = range
        .split_once("..")
        .expect("SEEDS is a range, such as 0..200");
    let seeds = first.parse().unwrap()..end.parse().unwrap();
    let seeds = seeds.map(|seed| (Scenario::of(seed), seed, has_rival(seed)));
    let past_finds = PAST_FINDS.map(|(scenario, seed)| (scenario, seed, false));
    let with_rival = PAST_FINDS_WITH_RIVAL.map(|seed| (Scenario::Copies, seed, true));
    let seeds = Mutex::new(seeds.chain(past_finds).chain(with_rival));
    let failed = Mutex::new(Vec::new());
    // Each seed has a runtime and a clock of its own, so the seeds can be spread over all cores.
    let work = || {
        while failed.lock().len() < MOST_FAILURES {
            let Some((scenario, seed, has_rival)) = seeds.lock().next() else {
                return;
            };
            // A panic would not say which seed caused it.
            let (verdict, journal) = std::panic::catch_unwind(|| run(scenario, seed, has_rival))
                .unwrap_or_else(|_| (Err("the simulation panicked".into()), Vec::new()));
            if let Err(violation) = verdict {
                let last_lines = journal[journal.len().saturating_sub(80)..].join("\n");
                println!("seed {seed} ({scenario:?}): {violation}\n{last_lines}");
                failed.lock().push(seed);
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failed = failed.into_inner();
    assert!(
        failed.len() < MOST_FAILURES,
        "these seeds fail, and maybe later ones: {failed:?}"
    );
    assert!(failed.is_empty(), "these seeds fail: {failed:?}");
}

#[test]
fn a_seed_always_gives_the_same_run() {
    for seed in (0..20).chain(26..34) {
        let journal = || run(Scenario::of(seed), seed, has_rival(seed)).1;
        assert_eq!(journal(), journal(), "seed {seed}");
    }
}
