//! The kinds and the rights that an operator needs in its own cluster.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::api::{coordination::v1::Lease, core::v1::Namespace};
use serde_json::{Value, json};

use crate::{
    controller::Pipeline,
    error::{Error, ErrorKind},
    object::{Kind, Shard, is_dns_label, is_dns_subdomain},
    operator::{Operator, Settings},
    source::Choice,
    stack::{Reach, Right},
};

pub(super) struct Needs(pub(super) Vec<Need>);

/// A right, and the namespaces of the controller that declared it. `None` is all of them.
pub(super) struct Need {
    pub(super) right: Right,
    watched: Option<Vec<String>>,
}

/// The verbs on each resource, in order.
#[derive(Default)]
pub(super) struct Rules(pub(super) BTreeMap<Resource, BTreeSet<&'static str>>);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Resource {
    pub(super) group: String,
    /// With any subresource after a `/`.
    pub(super) plural: String,
    /// Empty for all.
    pub(super) names: BTreeSet<String>,
}

impl Needs {
    /// With `shards`, those of all the shards together.
    pub(super) fn of(
        operator: &Operator,
        settings: &Settings,
        shards: Option<u16>,
    ) -> Result<Self, Error> {
        let mut needs = Vec::new();
        for pipeline in operator.controllers() {
            let choice = settings
                .named_namespaces()
                .as_ref()
                .unwrap_or(pipeline.namespaces())
                .choice();
            let mut rights = pipeline.rights()?;
            rights.extend(status_right(operator, pipeline));
            rights.extend(
                matches!(choice, Choice::Labelled(_))
                    .then(|| Right::of::<Namespace>(&["list", "watch"])),
            );
            let watched = match choice {
                // A set that starts empty is filled later, with any.
                Choice::Only(names) if !names.is_empty() => Some(Vec::from_iter(names)),
                _ => None,
            };
            for mut right in rights
                .into_iter()
                .filter(|right| right.kind.cluster().is_none())
            {
                if matches!(right.reach, Reach::Events) && !pipeline.kind().is_namespaced() {
                    right = right.in_namespaces(["default"]);
                }
                needs.push(Need {
                    right,
                    watched: watched.clone(),
                });
            }
        }
        if settings.leader_elect {
            needs.extend(
                lease_rights(&operator.name, settings, shards)?.map(|right| Need {
                    right,
                    watched: None,
                }),
            );
        }
        if let Some(name) = needs
            .iter()
            .flat_map(|need| need.places("default"))
            .flatten()
            .find(|name| !is_dns_label(name))
        {
            return Err(Error::cannot(
                ErrorKind::Config,
                "grant a right in namespace",
                format!("{name:?}"),
                "none can have that name",
            )
            .remedy("use up to 63 lower-case letters, digits and inner hyphens"));
        }
        Ok(Self(needs))
    }

    /// The rules for each namespace, where `None` is the whole cluster. `home` is the operator's own.
    pub(super) fn rules(&self, home: &str) -> BTreeMap<Option<String>, Rules> {
        let mut all = BTreeMap::<Option<String>, Rules>::new();
        for need in &self.0 {
            need.places(home)
                .into_iter()
                .for_each(|place| all.entry(place).or_default().add(&need.right));
        }
        // What a wider rule grants needs no second one.
        let wide: BTreeSet<(Option<String>, Resource, &str)> = (all.iter())
            .flat_map(|(place, rules)| {
                rules
                    .0
                    .iter()
                    .map(move |(resource, verbs)| (place, resource, verbs))
            })
            .flat_map(|(place, resource, verbs)| {
                verbs
                    .iter()
                    .map(|verb| (place.clone(), resource.clone(), *verb))
            })
            .collect();
        for (place, rules) in &mut all {
            rules.0.retain(|resource, verbs| {
                let unnamed = Resource {
                    names: BTreeSet::new(),
                    ..resource.clone()
                };
                let wider = [(&None, resource), (&None, &unnamed), (place, &unnamed)];
                let wider = wider.iter().filter(|other| **other != (place, resource));
                verbs.retain(|verb| {
                    !wider.clone().any(|&(place, other)| {
                        wide.contains(&(place.clone(), other.clone(), *verb))
                    })
                });
                !verbs.is_empty()
            });
        }
        all.retain(|_, rules| !rules.0.is_empty());
        all
    }

    /// Each kind once and in order, with whether the cluster may lack it.
    pub(super) fn kinds(&self) -> Vec<(&Kind, bool)> {
        let mut kinds = BTreeMap::new();
        for Right { kind, optional, .. } in self.0.iter().map(|need| &need.right) {
            kinds
                .entry((kind.api_version(), kind.name()))
                .or_insert((kind, true))
                .1 &= optional;
        }
        kinds.into_values().collect()
    }
}

impl Need {
    fn places(&self, home: &str) -> Vec<Option<String>> {
        let names = match &self.right.reach {
            _ if !self.right.kind.is_namespaced() => None,
            Reach::Watched | Reach::Events => self.watched.clone(),
            Reach::Named(names) => Some(names.clone()),
            Reach::All => None,
            Reach::Own => Some(vec![home.into()]),
        };
        names.map_or(vec![None], |names| names.into_iter().map(Some).collect())
    }
}

/// Whoever brings the CRD of its primaries writes their status.
fn status_right(operator: &Operator, pipeline: &Pipeline) -> Option<Right> {
    let versions = &operator.crd_of(pipeline.kind())?.spec.versions;
    let has_status = versions.iter().any(|version| {
        version
            .subresources
            .as_ref()
            .is_some_and(|all| all.status.is_some())
    });
    has_status.then(|| Right::untyped(pipeline.kind().clone(), &["patch"]).subresource("status"))
}

fn lease_rights(
    operator: &str,
    settings: &Settings,
    shards: Option<u16>,
) -> Result<impl Iterator<Item = Right>, Error> {
    let shards: Vec<Option<Shard>> = match shards.map(u32::from) {
        Some(count) => (0..count)
            .map(|index| Some(Shard { index, count }))
            .collect(),
        None => vec![settings.shard],
    };
    let names: Vec<String> = shards
        .iter()
        .map(|shard| settings.lease_name(operator, *shard))
        .collect();
    if let Some(name) = names.iter().find(|name| !is_dns_subdomain(name)) {
        return Err(Error::cannot(
            ErrorKind::Config,
            "elect a leader on Lease",
            format!("{name:?}"),
            "no Lease can be called that",
        )
        .remedy("give a --lease-name of lower-case letters, digits and inner hyphens"));
    }
    let on_any = Right::of::<Lease>(if shards.contains(&None) {
        &["create"]
    } else {
        &["create", "list"]
    });
    let place = |right: Right| match &settings.lease_namespace {
        Some(namespace) => right.in_namespaces([namespace]),
        None => right.in_own_namespace(),
    };
    Ok(
        [on_any, Right::of::<Lease>(&["get", "update"]).named(names)]
            .into_iter()
            .map(place),
    )
}

impl Rules {
    pub(super) fn add(
        &mut self,
        Right {
            kind,
            subresource,
            verbs,
            names,
            ..
        }: &Right,
    ) {
        // RBAC would take a rule with no names to be for every name, and refuse one with no verbs.
        if verbs.is_empty() || names.as_ref().is_some_and(BTreeSet::is_empty) {
            return;
        }
        let plural = subresource.map_or_else(
            || kind.plural().into(),
            |part| format!("{}/{part}", kind.plural()),
        );
        let resource = Resource {
            group: kind.group().into(),
            plural,
            names: names.clone().unwrap_or_default(),
        };
        self.0.entry(resource).or_default().extend(verbs);
    }

    pub(super) fn to_json(&self) -> Value {
        let rule = |(
            Resource {
                group,
                plural,
                names,
            },
            verbs,
        ): (&Resource, _)| {
            let mut rule = json!({"apiGroups": [group], "resources": [plural], "verbs": verbs});
            if !names.is_empty() {
                rule["resourceNames"] = json!(names);
            }
            rule
        };
        self.0.iter().map(rule).collect()
    }
}
