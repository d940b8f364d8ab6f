//! Tests of [`PendingEvents`], by example and against a model that scans plain lists.

use std::{collections::BTreeMap, sync::Mutex};

use proptest::{
    prelude::*,
    test_runner::{Config, RngSeed},
};
use serde_json::json;

use super::*;
use crate::object::Kind;

fn object(name: &str, uid: &str, version: usize) -> Snapshot {
    let metadata = json!({"name": name, "uid": uid, "resourceVersion": version.to_string()});
    let text = json!({"metadata": metadata}).to_string();
    Snapshot::parse(&Kind::new("v1", "Foo", "foos"), &text).unwrap()
}

fn key(name: &str) -> Key {
    Key::new(None, name)
}

fn version(number: usize) -> Version {
    number.to_string().as_str().into()
}

fn list(objects: impl IntoIterator<Item = Snapshot>) -> BTreeMap<Key, Snapshot> {
    let keyed = |object: Snapshot| (object.key().clone(), object);
    objects.into_iter().map(keyed).collect()
}

fn expect(pending: &mut PendingEvents, object: Snapshot) {
    pending.expect_event(object, Arc::new(|| {}));
}

fn latest_version(pending: &PendingEvents, name: &str) -> Option<Version> {
    Some(pending.latest(&key(name))?.version().clone())
}

/// Describes an object by what identifies its state, since snapshots cannot be compared.
fn describe(object: &Snapshot) -> String {
    format!("{} {} {}", object.key(), object.uid(), object.version())
}

#[test]
fn the_last_response_for_a_key_is_kept_until_the_watch_reaches_it() {
    let mut pending = PendingEvents::new();
    expect(&mut pending, object("a", "u", 2));
    expect(&mut pending, object("a", "u", 4));
    pending.delivered_up_to(&version(3));
    assert_eq!(latest_version(&pending, "a"), Some(version(4)));
    assert!(pending.knows("u", None));
    pending.delivered_up_to(&version(4));
    assert_eq!(latest_version(&pending, "a"), None);
    assert!(!pending.knows("u", None));
}

#[test]
fn a_list_reports_the_responses_that_it_hides_and_keeps_newer_ones() {
    let mut pending = PendingEvents::new();
    expect(&mut pending, object("hidden", "h", 2));
    expect(&mut pending, object("shown", "s", 3));
    expect(&mut pending, object("newer", "n", 9));
    let listed = list([object("shown", "s", 3)]);
    let settled = pending.settle(|key| listed.get(key), &version(5), false);
    let missed: Vec<&str> = settled.missed.iter().map(Snapshot::uid).collect();
    assert_eq!(missed, ["h"]);
    assert_eq!(settled.wakers.len(), 3);
    assert_eq!(latest_version(&pending, "shown"), None);
    assert_eq!(latest_version(&pending, "newer"), Some(version(9)));
}

#[test]
fn nothing_stays_pending_after_a_restore() {
    let mut pending = PendingEvents::new();
    expect(&mut pending, object("a", "u", 9));
    pending.expect_deletion(&key("a"), &"u".into(), None);
    let listed = list([object("a", "u", 2)]);
    let settled = pending.settle(|key| listed.get(key), &version(5), true);
    assert_eq!(settled.missed.len(), 1);
    let history = pending.history(&version(5));
    assert_eq!(history.newest, version(5));
    assert!(history.deleted.is_empty());
}

#[test]
fn a_deletion_is_remembered_only_for_a_known_uid_and_until_it_is_delivered() {
    let cached = object("a", "u", 1);
    let mut pending = PendingEvents::new();
    pending.expect_deletion(&key("a"), &"other".into(), Some(&cached));
    assert!(pending.deletions.is_empty());
    pending.expect_deletion(&key("a"), &"u".into(), Some(&cached));
    pending.deletion_delivered(&object("a", "other", 2));
    assert_eq!(pending.deletions.len(), 1);
    pending.deletion_delivered(&cached);
    assert!(pending.deletions.is_empty());
}

#[test]
fn an_overflow_forgets_the_oldest_response_and_is_reported_once() {
    let mut pending = PendingEvents::with_limit(2);
    for name in ["a", "b", "c"] {
        expect(&mut pending, object(name, name, 9));
    }
    assert_eq!(latest_version(&pending, "a"), None);
    assert!(pending.settle(|_| None, &version(1), false).overflowed);
    assert!(!pending.settle(|_| None, &version(1), false).overflowed);
}

#[test]
fn a_burst_leaves_no_large_table_behind() {
    const BURST: usize = 1000;
    for ends_with_a_list in [false, true] {
        let objects: Vec<Snapshot> = (1..=BURST)
            .map(|number| object(&number.to_string(), &number.to_string(), number))
            .collect();
        let mut pending = PendingEvents::new();
        for object in &objects {
            expect(&mut pending, object.clone());
            pending.expect_deletion(object.key(), object.shared_uid(), None);
        }
        if ends_with_a_list {
            pending.settle(|_| None, &version(BURST), false);
        } else {
            for object in &objects {
                pending.delivered_up_to(object.version());
                pending.deletion_delivered(object);
            }
        }
        let capacities = [
            pending.responses.capacity(),
            pending.by_key.capacity(),
            pending.by_uid.capacity(),
            pending.deletions.capacity(),
        ];
        assert!(capacities.iter().all(|size| *size < 64), "{capacities:?}");
    }
}

/// The names and the uids in the property test. Any name can have any uid.
const NAMES: [&str; 3] = ["a", "b", "c"];
/// A limit on responses that is small enough for the property test to overflow it often.
const LIMIT: usize = 5;

#[derive(Clone, Debug)]
enum Step {
    Response(Snapshot),
    Delivered(Version),
    Deletion {
        object: Snapshot,
        cached: Option<Snapshot>,
    },
    DeletionDelivered(Snapshot),
    List {
        objects: Vec<Snapshot>,
        version: Version,
        ran_backwards: bool,
    },
}

/// Generates objects. The resourceVersion `0` stands for those that have no order.
fn any_object() -> impl Strategy<Value = Snapshot> {
    (0..NAMES.len(), 0..NAMES.len(), 0..12usize)
        .prop_map(|(name, uid, number)| object(NAMES[name], NAMES[uid], number))
}

fn any_step() -> impl Strategy<Value = Step> {
    let any_version = || (0..12usize).prop_map(version);
    let deletion = (any_object(), prop::option::of(any_object()))
        .prop_map(|(object, cached)| Step::Deletion { object, cached });
    let objects = prop::collection::vec(any_object(), 0..4);
    let list = (objects, any_version(), prop::bool::weighted(0.2)).prop_map(
        |(objects, version, ran_backwards)| Step::List {
            objects,
            version,
            ran_backwards,
        },
    );
    prop_oneof![
        6 => any_object().prop_map(Step::Response),
        2 => any_version().prop_map(Step::Delivered),
        2 => deletion,
        1 => any_object().prop_map(Step::DeletionDelivered),
        1 => list,
    ]
}

/// The rules of [`PendingEvents`] with no indexes, so that every answer comes from a scan.
#[derive(Default)]
struct Model {
    /// Each pending response, with the number of the step that added it.
    responses: Vec<(usize, Snapshot)>,
    deletions: HashMap<Key, Arc<str>>,
    overflowed: bool,
    /// The wakers that the real state machine returns write their step numbers here.
    woken: Arc<Mutex<Vec<usize>>>,
}

impl Model {
    fn objects(&self) -> impl Iterator<Item = &Snapshot> {
        self.responses.iter().map(|(_, object)| object)
    }

    fn knows(&self, uid: &str, cached: Option<&Snapshot>) -> bool {
        self.objects().chain(cached).any(|other| other.uid() == uid)
    }

    /// Applies `step` both to the model and to `pending`.
    fn apply(&mut self, pending: &mut PendingEvents, number: usize, step: Step) {
        match step {
            Step::Response(object) => {
                let woken = self.woken.clone();
                let waker = Arc::new(move || woken.lock().unwrap().push(number));
                pending.expect_event(object.clone(), waker);
                self.responses.push((number, object));
                if self.responses.len() > LIMIT {
                    self.responses.remove(0);
                    self.overflowed = true;
                }
            }
            Step::Delivered(version) => {
                pending.delivered_up_to(&version);
                let is_delivered = |object: &&Snapshot| *object.version() <= version;
                let delivered = self.objects().take_while(is_delivered).count();
                self.responses.drain(..delivered);
            }
            Step::Deletion { object, cached } => {
                pending.expect_deletion(object.key(), object.shared_uid(), cached.as_ref());
                if self.knows(object.uid(), cached.as_ref()) {
                    self.deletions
                        .insert(object.key().clone(), object.uid().into());
                }
            }
            Step::DeletionDelivered(object) => {
                pending.deletion_delivered(&object);
                self.deletions
                    .retain(|key, uid| key != object.key() || uid != object.shared_uid());
            }
            Step::List {
                objects,
                version,
                ran_backwards,
            } => self.apply_list(pending, &list(objects), &version, ran_backwards),
        }
    }

    fn apply_list(
        &mut self,
        pending: &mut PendingEvents,
        listed: &BTreeMap<Key, Snapshot>,
        version: &Version,
        ran_backwards: bool,
    ) {
        let settled = pending.settle(|key| listed.get(key), version, ran_backwards);
        assert_eq!(settled.overflowed, mem::take(&mut self.overflowed));

        for wake in &settled.wakers {
            wake();
        }
        let numbers: Vec<usize> = self.responses.iter().map(|(number, _)| *number).collect();
        assert_eq!(mem::take(&mut *self.woken.lock().unwrap()), numbers);

        let stays = |object: &Snapshot| !ran_backwards && object.version() > version;
        let is_shown = |object: &Snapshot| {
            let listed = listed.get(object.key());
            listed.is_some_and(|listed| listed.version() == object.version())
        };
        let missed: Vec<String> = self
            .objects()
            .filter(|object| !stays(object) && !is_shown(object))
            .map(describe)
            .collect();
        assert_eq!(Vec::from_iter(settled.missed.iter().map(describe)), missed);

        self.responses.retain(|(_, object)| stays(object));
        let mut deletions = mem::take(&mut self.deletions);
        deletions.retain(|key, uid| !ran_backwards && self.knows(uid, listed.get(key)));
        self.deletions = deletions;
    }

    fn assert_agrees_with(&self, pending: &PendingEvents) {
        for name in NAMES {
            let key = key(name);
            let latest = self.objects().filter(|object| *object.key() == key).last();
            assert_eq!(pending.latest(&key).map(describe), latest.map(describe));
            assert_eq!(pending.knows(name, None), self.knows(name, None));
        }
        let position = 3;
        let newest = self
            .objects()
            .map(|object| object.version().as_str().parse().unwrap())
            .fold(position, usize::max);
        let expected = KnownHistory {
            newest: version(newest),
            deleted: self.deletions.clone(),
        };
        assert_eq!(pending.history(&version(position)), expected);
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 200,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn every_answer_matches_a_scan(steps in prop::collection::vec(any_step(), 0..60)) {
        let mut pending = PendingEvents::with_limit(LIMIT);
        let mut model = Model::default();
        for (number, step) in steps.into_iter().enumerate() {
            model.apply(&mut pending, number, step);
            model.assert_agrees_with(&pending);
        }
    }
}
