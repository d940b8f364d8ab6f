//! The chaos test's checker. It knows the replicas only from the server's audit log and from what they leave behind.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    io::{BufRead, BufReader},
    path::Path,
};

use super::{
    copier::{CLONES, COPY_MARK, COPY_SUFFIX, STATE_OF_UID},
    replica::USES,
};
use crate::support::*;

/// A request for the ConfigMap of this name marks a restore of etcd in the log.
pub(super) const RESTORE_MARK: &str = "etcd-was-restored";

pub(super) fn policy() -> Value {
    let rules = json!([
        {"level": "RequestResponse", "users": ["admin"], "verbs": ["create", "update", "patch", "delete"]},
        {"level": "Metadata", "users": ["admin"]},
    ]);
    json!({"apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived", "ResponseStarted"], "rules": rules})
}

/// Returns the text that a request puts at `path`, whether its body is an object or a JSON patch.
fn stated<'a>(sent: &'a Value, path: &str) -> Option<&'a str> {
    let Some(steps) = sent.as_array() else {
        return sent.pointer(path)?.as_str();
    };
    let mut changes = steps.iter().filter(|step| step["op"] != "test");
    changes.find(|step| step["path"] == path)?["value"].as_str()
}

/// Reads the log as it grows.
pub(super) struct Auditor {
    log: BufReader<std::fs::File>,
    /// Who wrote the Lease, by when the request came. Times in this form sort as text.
    leaders: BTreeMap<String, String>,
    /// The uids of primaries, in the order of their creation.
    ages: HashMap<String, usize>,
    /// The uids of the copied state objects that a confirmed primary has taken over.
    adopted: HashSet<String>,
    /// How many changes to external resources have been checked.
    uses: usize,
    pub(super) writes: usize,
}

impl Auditor {
    pub(super) fn new(log: &Path) -> Self {
        Self {
            log: BufReader::new(std::fs::File::open(log).unwrap()),
            leaders: BTreeMap::new(),
            ages: HashMap::new(),
            adopted: HashSet::new(),
            uses: 0,
            writes: 0,
        }
    }

    /// Checks the new entries, and gives the replicas' requests among them, but for those about the Lease.
    /// `confirmed` has the uids of the primaries that may take over a copied state object.
    pub(super) fn read(&mut self, confirmed: &HashSet<String>) -> Result<Vec<String>, String> {
        // A server that is killed can leave half a line.
        let mut entries: Vec<Value> = (&mut self.log)
            .lines()
            .filter_map(|line| line.ok()?.parse().ok())
            .collect();
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        entries.sort_by_key(|entry| text(&entry["requestReceivedTimestamp"]));
        let (mut requests, mut owners) = (Vec::new(), HashMap::new());
        for entry in entries {
            let (replica, at) = (
                text(&entry["impersonatedUser"]["username"]),
                text(&entry["requestReceivedTimestamp"]),
            );
            let (verb, resource) = (text(&entry["verb"]), text(&entry["objectRef"]["resource"]));
            let (sent, stored) = (&entry["requestObject"], &entry["responseObject"]);
            let landed = entry["responseStatus"]["code"]
                .as_u64()
                .is_some_and(|code| code < 300);
            let (is_write, uid) = (
                !matches!(&*verb, "get" | "list" | "watch"),
                text(&stored["metadata"]["uid"]),
            );
            if replica.is_empty() {
                if verb == "create" && resource == "foos" && landed {
                    self.ages.insert(uid, self.ages.len());
                }
                // A restore brings earlier primaries back, and undoes their successors' takeovers.
                if entry["objectRef"]["name"] == RESTORE_MARK {
                    owners.clear();
                }
                continue;
            }
            if resource == "leases" && is_write && landed {
                self.leaders.insert(
                    at.clone(),
                    text(&stored["spec"]["holderIdentity"])
                        .split('_')
                        .next()
                        .unwrap()
                        .into(),
                );
            }
            if resource == "leases" || resource == "selfsubjectaccessreviews" {
                continue;
            }
            requests.push(format!("{replica} {verb} {}", entry["requestURI"]));
            let leader = self
                .leaders
                .range(..at)
                .next_back()
                .map(|(_, leader)| leader);
            if is_write && leader != Some(&replica) {
                return Err(format!(
                    "a write came from {replica} while {leader:?} led: {entry}"
                ));
            }
            // An apply to a hot object begins with a dry run, which stores nothing.
            if !(is_write && landed) || text(&entry["requestURI"]).contains("dryRun=All") {
                continue;
            }
            self.writes += 1;
            if resource == "configmaps" && self.harms_copy(&entry, confirmed) {
                return Err(format!("a copy was changed or deleted: {entry}"));
            }
            let is_astray = match &*resource {
                "foos" => {
                    let signed = stored["status"]["value"]
                        .as_str()
                        .is_none_or(|value| value.starts_with(&uid));
                    let released = sent.is_array()
                        && entry["objectRef"]["subresource"].is_null()
                        && stored["metadata"]["finalizers"].is_null();
                    !signed
                        || entry["responseStatus"]["code"] == 201
                        || released && stored["metadata"]["deletionTimestamp"].is_null()
                }
                // A child may pass to a later primary of its name, and never back.
                _ => stated(sent, "/data/for").is_some_and(|writer| {
                    let age = self.ages.get(writer).copied();
                    stored["metadata"]["ownerReferences"][0]["uid"] != writer
                        || age.is_some()
                            && owners.insert(uid, age).is_some_and(|earlier| earlier > age)
                }),
            };
            if is_astray {
                return Err(format!("a write landed on the wrong uid: {entry}"));
            }
        }
        Ok(requests)
    }

    /// Returns `true` if a replica's write went to a copy that no primary may adopt.
    fn harms_copy(&mut self, entry: &Value, confirmed: &HashSet<String>) -> bool {
        let name = entry["objectRef"]["name"].as_str().unwrap_or_default();
        let stored = &entry["responseObject"]["metadata"];
        // A copy's finalizer must not hold up a deletion, so a replica may remove it.
        let is_harmless = |step: &Value| {
            let path = step["path"].as_str().unwrap_or_default();
            step["op"] == "test"
                || path == "/metadata/resourceVersion"
                || path.starts_with("/metadata/finalizers")
        };
        let steps = entry["requestObject"].as_array();
        if steps.is_some_and(|steps| steps.iter().all(is_harmless)) {
            return false;
        }
        if name.ends_with(COPY_SUFFIX) {
            return true;
        }
        if !name.contains("-state-") || stored["annotations"][COPY_MARK].is_null() {
            return false;
        }
        let uid = stored["uid"].as_str().unwrap_or_default();
        let path = format!("/metadata/annotations/{}", STATE_OF_UID.replace('/', "~1"));
        let writer = stated(&entry["requestObject"], &path);
        if writer.is_some_and(|writer| confirmed.contains(writer)) {
            self.adopted.insert(uid.into());
        }
        !self.adopted.contains(uid)
    }

    /// Checks that each new change to an external resource was made for the primary that created the
    /// resource, or for the successor of a primary in `lost`. A clone is nobody's successor.
    pub(super) fn read_uses(
        &mut self,
        folder: &Path,
        lost: &HashSet<String>,
    ) -> Result<(), String> {
        let log = std::fs::read_to_string(folder.join(USES)).unwrap_or_default();
        let whole_lines = log
            .split_inclusive('\n')
            .filter(|line| line.ends_with('\n'));
        for line in whole_lines.skip(self.uses) {
            self.uses += 1;
            let words: Vec<&str> = line.split_whitespace().collect();
            let [namespace, uid, id] = words.try_into().unwrap();
            let is_inherited = namespace != CLONES && lost.iter().any(|lost| id.starts_with(lost));
            if !id.starts_with(uid) && !is_inherited {
                return Err(format!(
                    "{uid} in {namespace} changed another primary's resource {id}"
                ));
            }
        }
        Ok(())
    }
}

/// Whether the cluster and the external resources are just what the primaries ask for. What belongs to a uid in `lost`
/// may remain: a restore took the primary or its finalizer away.
pub(super) async fn check_state(
    world: &World,
    folder: &Path,
    lost: &HashSet<String>,
) -> Result<(), String> {
    let failed = |error: kube::Error| error.to_string();
    let primaries = kube::Api::<Foo>::default_namespaced(world.admin())
        .list(&Default::default())
        .await
        .map_err(failed)?;
    let children = kube::Api::<ConfigMap>::default_namespaced(world.admin())
        .list(&Default::default())
        .await
        .map_err(failed)?;
    let mut found = BTreeMap::<String, Vec<String>>::new();
    for child in children {
        let (name, data) = (child.name_any(), json!(child.data));
        // These are rightly left alone. A primary that fails to take one back is seen to lack it.
        let may_be_ownerless =
            name.ends_with("-root") || child.annotations().contains_key(COPY_MARK);
        if name.ends_with(COPY_SUFFIX) || (may_be_ownerless && child.owner_references().is_empty())
        {
            continue;
        }
        let line = if name.contains("-state-") {
            format!("record of {}", data["id"])
        } else {
            format!("{name} has {}", data["value"])
        };
        // One that lost its label or annotations while no replica was there to see is the garbage collector's.
        let is_abandoned = |owner| {
            (child.labels().is_empty() || child.annotations().is_empty())
                && primaries
                    .iter()
                    .all(|primary| primary.uid().as_ref() != Some(owner))
        };
        let owner = &child
            .owner_references()
            .first()
            .ok_or(format!("{name} has no owner"))?
            .uid;
        if !is_abandoned(owner) {
            found.entry(owner.clone()).or_default().push(line);
        }
    }
    let resources = super::replica::resources(folder);
    for [id, key, value] in &resources {
        found
            .entry(key.rsplit_once('-').unwrap().0.into())
            .or_default()
            .push(format!("resource {id} has {value}"));
    }

    for primary in &primaries {
        let (name, uid, value) = (
            primary.name_any(),
            primary.uid().unwrap(),
            &primary.spec.value,
        );
        let is_served = primary.status().value == Some(format!("{uid} {value}"))
            && primary.status().observed_generation == primary.metadata.generation;
        if primary.metadata.deletion_timestamp.is_some()
            || primary.finalizers() != [FINALIZER]
            || !is_served
        {
            return Err(format!("not served, or stuck: {}", json!(primary)));
        }
        let mut has = found.remove(&uid).unwrap_or_default();
        // It may have taken over the resource of a namesake that was lost.
        let id = has
            .iter()
            .find_map(|line| line.strip_prefix("record of "))
            .unwrap_or_default()
            .trim_matches('"')
            .to_owned();
        let inherited = resources.iter().filter(|[other, key, _]| {
            *other == id && !key.starts_with(&uid) && lost.iter().any(|lost| key.starts_with(lost))
        });
        has.extend(inherited.map(|[id, _, value]| format!("resource {id} has {value}")));
        let mut wants = vec![
            format!("{name}-root has {value:?}"),
            format!("{name}-link has {id:?}"),
            format!("record of {id:?}"),
            format!("resource {id} has {value}"),
        ];
        wants.extend(
            (0..primary.spec.count.unwrap_or(0))
                .map(|index| format!("{name}-{index} has {value:?}")),
        );
        [&mut has, &mut wants]
            .into_iter()
            .for_each(|lines| lines.sort());
        if has != wants {
            return Err(format!("{name} ({uid}) has {has:#?} and not {wants:#?}"));
        }
    }
    found.retain(|uid, _| !lost.contains(uid));
    if found.is_empty() {
        Ok(())
    } else {
        Err(format!("leaked: {found:#?}"))
    }
}
