//! Plays replicas against a model of a cluster, in which every reader is behind.

use std::time::SystemTime;

use fastrand::Rng;

use super::*;

/// The model's unit of time.
const TICK: Duration = Duration::from_millis(250);
const LIFETIME: Duration = Duration::from_secs(60);
/// How many ticks a watch or an API server may be behind. A Service takes as long to add a replica.
const LAG: usize = 8;
/// How many ticks the replicas get to restore a bundle, or to start from nothing.
const RECOVERY: usize = 8 * LAG;

/// The state of the cluster in one tick. Each object has a resourceVersion.
#[derive(Clone, Default)]
struct Objects {
    secret: (usize, Vec<Ca>),
    bundles: [(usize, Bundle); 2],
}

struct Replica {
    rotation: Rotation,
    /// The ticks that the watches of the Secret and of each bundle have reached.
    positions: [usize; 3],
    /// The watch of the Secret is stuck until this tick.
    deaf_until: usize,
    ready_since: Option<usize>,
}

struct Model {
    rng: Rng,
    start: Instant,
    history: Vec<Objects>,
    live: Objects,
    replicas: Vec<Replica>,
    /// A bundle that no replica is allowed to write.
    forbidden: Option<usize>,
    issued: usize,
    writes: usize,
}

fn bundle_of(listed: Vec<Ca>) -> Bundle {
    let trusted = listed.iter().cloned().collect();
    Bundle { listed, trusted }
}

impl Model {
    /// Returns three replicas that have had time to start.
    fn new(seed: u64, lifetime: Duration) -> Self {
        let mut model = Self {
            rng: Rng::with_seed(seed),
            start: Instant::now(),
            history: vec![Objects::default()],
            live: Objects::default(),
            replicas: Vec::new(),
            forbidden: None,
            issued: 0,
            writes: 0,
        };
        model.restart_all(lifetime);
        model.run(RECOVERY);
        model
    }

    fn now(&self) -> usize {
        self.history.len() - 1
    }

    fn time(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + BACKDATING + TICK * self.now() as u32
    }

    fn replica(&self, lifetime: Duration) -> Replica {
        Replica {
            rotation: Rotation::new(lifetime),
            positions: [self.now(); 3],
            deaf_until: 0,
            ready_since: None,
        }
    }

    fn restart_all(&mut self, lifetime: Duration) {
        self.replicas = (0..3).map(|_| self.replica(lifetime)).collect();
    }

    fn set_secret(&mut self, cas: Vec<Ca>) {
        self.live.secret = (self.live.secret.0 + 1, cas);
    }

    fn set_bundle(&mut self, index: usize, cas: Vec<Ca>) {
        self.live.bundles[index] = (self.live.bundles[index].0 + 1, bundle_of(cas));
    }

    fn run(&mut self, ticks: usize) {
        for _ in 0..ticks {
            self.history.push(self.live.clone());
            for index in 0..self.replicas.len() {
                self.step(index);
            }
        }
    }

    fn step(&mut self, index: usize) {
        let (now, time) = (self.now(), self.time());
        let replica = &mut self.replicas[index];
        let deaf = usize::from(now < replica.deaf_until);
        for position in &mut replica.positions[deaf..] {
            if *position + LAG <= now || self.rng.u8(..4) == 0 {
                *position = self
                    .rng
                    .usize(*position + 1..=now)
                    .max(now.saturating_sub(LAG));
            }
        }
        let secret = &self.history[replica.positions[0]].secret;
        let bundles = [0, 1].map(|at| &self.history[replica.positions[at + 1]].bundles[at]);
        let view = View {
            time,
            instant: self.start + TICK * now as u32,
            stored: Seen::Found(&secret.1),
            bundles: bundles.iter().map(|it| Seen::Found(&it.1)).collect(),
        };
        let writes = replica.rotation.step(&view);
        if replica.rotation.is_ready(&view) {
            replica.ready_since.get_or_insert(now);
        } else {
            replica.ready_since = None;
        }

        let lifetime = replica.rotation.lifetime;
        let is_confirmed = secret.0 == self.live.secret.0;
        let versions = bundles.map(|bundle| bundle.0);
        for write in writes {
            if !is_confirmed && !matches!(write, Write::Inject { .. }) {
                continue;
            }
            match write {
                Write::Issue { keep } => {
                    self.issued += 1;
                    let new = Ca {
                        der: (self.issued as u64).to_be_bytes().into(),
                        validity: time - BACKDATING..time + lifetime,
                    };
                    self.set_secret(keep.into_iter().chain([new]).collect());
                }
                Write::Inject { bundle, cas } | Write::Prune { bundle, cas } => {
                    let is_current = versions[bundle] == self.live.bundles[bundle].0;
                    if is_current && self.forbidden != Some(bundle) {
                        self.writes += 1;
                        self.set_bundle(bundle, cas);
                    }
                }
            }
        }
    }

    /// Returns `true` if some replica is in service, and each call through `bundle` would succeed,
    /// whichever replica it reached and however far the API server is behind.
    fn works(&self, bundle: usize) -> bool {
        let now = self.now();
        let is_in_service = |it: &&Replica| it.ready_since.is_some_and(|since| since + LAG <= now);
        let is_trusted = |replica: &Replica| {
            let ca = replica.rotation.served().unwrap();
            let mut views = self.history[now - LAG..].iter();
            ca.validity.contains(&self.time())
                && views.all(|objects| objects.bundles[bundle].1.trusted.contains(ca))
        };
        let mut in_service = self.replicas.iter().filter(is_in_service).peekable();
        in_service.peek().is_some() && in_service.all(is_trusted)
    }

    /// Describes each change of the objects and what each replica serves, for a failed assertion.
    fn story(&self) -> String {
        let names = |cas: &[Ca]| Vec::from_iter(cas.iter().map(|ca| ca.der[7]));
        let mut lines = Vec::new();
        for (tick, objects) in self.history.iter().enumerate() {
            let bundles = objects.bundles.each_ref().map(|it| names(&it.1.listed));
            lines.push((tick, format!("{:?} {bundles:?}", names(&objects.secret.1))));
        }
        lines.dedup_by(|next, last| next.1 == last.1);
        for replica in &self.replicas {
            let served = names(replica.rotation.served.as_slice());
            lines.push((
                self.now(),
                format!("{served:?} since {:?}", replica.ready_since),
            ));
        }
        format!("{lines:?}")
    }

    #[track_caller]
    fn run_without_outage(&mut self, time: Duration) {
        for _ in 0..time.as_millis() / TICK.as_millis() {
            self.run(1);
            assert!(self.works(0) && self.works(1), "tick {}", self.now());
        }
    }
}

#[test]
fn no_call_fails_unless_a_bundle_has_just_been_cleared() {
    // The last three seeds restore a backup shortly before a certificate expires.
    for seed in (0..30).chain([50, 474, 502]) {
        let mut model = Model::new(seed, LIFETIME);
        let mut excused_until = 0;
        let mut calm_until = 0;
        while model.now() < 1500 {
            let now = model.now();
            match model.rng.u16(..300) {
                // One replica stays up, as it does in a rolling restart.
                0..6 => {
                    let lifetime = LIFETIME * model.rng.u32(1..3);
                    model.replicas[model.rng.usize(1..3)] = model.replica(lifetime);
                }
                // This excuses the other bundle too. A new replica may restore only the newest CA,
                // to which the rest then switch at once, before either bundle has settled.
                6 => {
                    let bundle = model.rng.usize(..2);
                    model.set_bundle(bundle, Vec::new());
                    excused_until = now + RECOVERY;
                    calm_until = calm_until.max(now + RECOVERY);
                }
                // The Secret is deleted, is restored from a backup, or goes unheard for a while.
                event @ 7..16 if now >= calm_until => {
                    let backup = model.history[model.rng.usize(..now)].secret.1.clone();
                    match event % 3 {
                        0 => model.set_secret(Vec::new()),
                        1 => model.set_secret(backup),
                        _ => model.replicas[model.rng.usize(..3)].deaf_until = now + 5 * LAG,
                    }
                    calm_until = now + 2 * RECOVERY;
                }
                _ => {}
            }
            model.run(1);
            let is_fine = now < excused_until || (model.works(0) && model.works(1));
            assert!(is_fine, "seed {seed}:\n{}", model.story());
        }
        assert!(model.issued >= 4, "seed {seed}");
    }
}

#[test]
fn a_rotation_takes_one_certificate_and_two_writes_to_each_bundle() {
    for seed in 0..10 {
        let mut model = Model::new(seed, LIFETIME);
        model.run_without_outage(LIFETIME * 4 - TICK * 20);
        assert_eq!(model.issued, 7);
        assert!(model.writes <= 2 * 2 * model.issued, "{}", model.writes);
        for objects in &model.history {
            assert!(objects.bundles.iter().all(|it| it.1.listed.len() <= 2));
        }
    }
}

#[test]
fn replicas_that_were_down_past_the_expiry_recover_at_once() {
    let mut model = Model::new(0, LIFETIME);
    model.replicas.clear();
    model.run(1000);
    model.restart_all(LIFETIME);
    model.run(RECOVERY);
    model.run_without_outage(LIFETIME);
}

#[test]
fn a_bundle_that_cannot_be_written_is_served_for_as_long_as_possible_and_stops_no_other() {
    let mut model = Model::new(0, LIFETIME);
    model.forbidden = Some(1);
    model.run_without_outage(Duration::from_secs(37));
    for _ in 0..1000 {
        model.run(1);
        assert!(model.works(0), "tick {}", model.now());
    }
    model.forbidden = None;
    model.run(RECOVERY);
    model.run_without_outage(LIFETIME);
}

#[test]
fn a_shorter_lifetime_takes_effect_and_the_long_certificate_stops_being_trusted() {
    let mut model = Model::new(0, LIFETIME * 1000);
    let long = model.live.secret.1[0].clone();
    for index in 0..3 {
        model.replicas[index] = model.replica(LIFETIME);
        model.run_without_outage(LIFETIME);
    }
    assert!(!model.live.secret.1.contains(&long));
    assert!(!model.live.bundles[0].1.listed.contains(&long));
}

#[test]
fn a_replica_is_not_ready_until_it_has_read_every_bundle() {
    let model = Model::new(0, LIFETIME);
    let mut rotation = Rotation::new(LIFETIME);
    let mut is_ready = |second, seconds| {
        let view = View {
            time: model.time(),
            instant: model.start + Duration::from_secs(seconds),
            stored: Seen::Found(&model.live.secret.1),
            bundles: vec![Seen::Found(&model.live.bundles[0].1), second],
        };
        rotation.step(&view);
        rotation.is_ready(&view)
    };
    let empty = Bundle::default();
    assert!(!is_ready(Seen::Unknown, 0) && !is_ready(Seen::Unknown, 1));
    assert!(!is_ready(Seen::Found(&empty), 2));
    assert!(is_ready(Seen::Unusable, 3));
    assert!(is_ready(Seen::Found(&empty), 4));
}
