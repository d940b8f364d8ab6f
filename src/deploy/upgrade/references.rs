//! Searches the whole cluster for whatever still names a version that is going away.

use std::collections::{BTreeSet, HashSet};

use k8s_openapi::api::admissionregistration::v1::{
    MutatingWebhookConfiguration, RuleWithOperations, ValidatingWebhookConfiguration,
};
use serde::Deserialize;

use super::{
    CrdChange, Severity, UpgradeCheck,
    listing::{Pages, list_metadata},
    versions::version_of,
};
use crate::{
    api::Discovery,
    error::{Error, ErrorKind},
    object::{Cluster, Kind, LabelSelector, Snapshot},
    operator::Operator,
};

/// A version that clients can no longer use after the upgrade.
struct Retired {
    crd: String,
    kind: Kind,
    /// Whether the version leaves the CRD. Otherwise it stays, and is only no longer served.
    is_dropped: bool,
}

impl Retired {
    fn refusal(&self, reason: &str) -> String {
        let version = version_of(self.kind.api_version());
        let change = if self.is_dropped {
            "be dropped"
        } else {
            "stop being served"
        };
        format!("{}: {version} cannot {change} while {reason}", self.crd)
    }
}

pub(super) async fn search(
    operator: &Operator,
    cluster: &Cluster,
    changes: &[CrdChange],
    report: &mut UpgradeCheck,
) {
    let mut retired = Vec::new();
    for change in changes {
        for (versions, is_dropped) in [(change.dropped(), true), (change.unserved(), false)] {
            retired.extend(versions.into_iter().map(|version| Retired {
                crd: change.name(),
                kind: change.kind_at(version),
                is_dropped,
            }));
        }
    }
    if retired.is_empty() {
        return;
    }
    for kind in listable_kinds(cluster, changes, report).await {
        let inspect = |object| inspect(&object, &retired, report);
        match list_metadata(cluster, &kind, LabelSelector::default(), inspect).await {
            Ok(()) => {}
            // The kind has been removed since it was discovered, and its objects with it.
            Err(error) if error.kind() == ErrorKind::UnknownKind => {}
            Err(error) => not_searched(format!("{kind:?}"), &error, report),
        }
    }
    if retired.iter().any(|retired| retired.is_dropped) {
        for kind in [
            Kind::of::<MutatingWebhookConfiguration>(),
            Kind::of::<ValidatingWebhookConfiguration>(),
        ] {
            if let Err(error) = search_webhooks(operator, cluster, &kind, changes, report).await {
                report.could_not("search the webhook configurations", &error);
            }
        }
    }
}

/// Returns each kind that the cluster can list, at one version.
async fn listable_kinds(
    cluster: &Cluster,
    changes: &[CrdChange],
    report: &mut UpgradeCheck,
) -> Vec<Kind> {
    let mut kinds = Vec::new();
    for change in changes {
        kinds.extend(
            change
                .readable_version()
                .map(|version| change.kind_at(version)),
        );
    }
    let discovery = Discovery::new(cluster);
    let groups = discovery.groups().await.unwrap_or_else(|error| {
        report.could_not("search for ownerReferences", &error);
        Vec::new()
    });
    // The group `events.k8s.io` serves the same objects as the core group's Event.
    for group in groups.iter().filter(|group| *group != "events.k8s.io") {
        match discovery.kinds(group).await {
            Ok(found) => kinds.extend(found),
            Err(error) => not_searched(format!("the group {group:?}"), &error, report),
        }
    }
    let mut seen = HashSet::new();
    kinds.retain(|kind| seen.insert((kind.group().to_owned(), kind.name().to_owned())));
    kinds
}

fn not_searched(what: String, error: &Error, report: &mut UpgradeCheck) {
    let cause = "some kinds could not be searched for objects that name an old version";
    if error.kind() == ErrorKind::Forbidden {
        let cause = format!("{cause}; run the check as a user who may list them in all namespaces");
        report.add_named(Severity::Incomplete, cause, what, "");
    } else {
        report.add_named(Severity::Incomplete, cause.into(), what, &error.to_string());
    }
}

/// Reports the ownerReferences and the `managedFields` of `object` that name a retired version.
fn inspect(object: &Snapshot, retired: &[Retired], report: &mut UpgradeCheck) {
    let target = object.target();
    for retired in retired {
        let api_version = retired.kind.api_version();
        for owner in object.owners() {
            if owner.api_version == api_version && owner.kind == retired.kind.name() {
                let cause = retired.refusal(
                    "ownerReferences name it, because the garbage collector could not find those \
                     owners; migrate first, or change the `apiVersion` of each reference",
                );
                let detail = format!("owned by {} {}", owner.kind, owner.name);
                report.add_object(Severity::Failure, cause, target, &detail);
            }
        }
        if !retired.is_dropped || !target.kind().is(api_version, retired.kind.name()) {
            continue;
        }
        let entries = object.managed_fields().unwrap_or_else(|error| {
            let cause = "some `managedFields` could not be read".into();
            report.add_object(Severity::Incomplete, cause, target, &error.to_string());
            Vec::new()
        });
        let mut managers = Vec::new();
        for entry in entries
            .iter()
            .filter(|entry| entry.api_version == api_version)
        {
            managers.push(format!("`{}`", entry.manager));
        }
        if !managers.is_empty() {
            let cause = retired.refusal(
                "`managedFields` name it, because every apply to those objects would fail; migrate \
                 first, or have each manager apply again at a version that stays",
            );
            let detail = format!("managed by {}", managers.join(", "));
            report.add_object(Severity::Failure, cause, target, &detail);
        }
    }
}

/// The part that mutating and validating webhook configurations have in common.
#[derive(Deserialize)]
struct Configuration {
    webhooks: Option<Vec<Webhook>>,
}

#[derive(Deserialize)]
struct Webhook {
    name: String,
    rules: Option<Vec<RuleWithOperations>>,
}

/// Reports the webhooks that know a kind only by versions that are dropped.
async fn search_webhooks(
    operator: &Operator,
    cluster: &Cluster,
    kind: &Kind,
    changes: &[CrdChange],
    report: &mut UpgradeCheck,
) -> Result<(), Error> {
    let mut pages = Pages::new(kind, None);
    while let Some(page) = pages.next(cluster).await? {
        for object in page {
            let webhooks = object
                .decode::<Configuration>()?
                .webhooks
                .unwrap_or_default();
            if is_replaced(operator, &object, &webhooks) {
                continue;
            }
            for change in changes {
                let dropped = change.dropped();
                for webhook in &webhooks {
                    let named = webhook.versions_of(change);
                    if named.is_empty() || !named.iter().all(|name| dropped.contains(name)) {
                        continue;
                    }
                    let cause = format!(
                        "{}: {} cannot be dropped while a webhook's rules name no other version, \
                         because that webhook would no longer be called; add a version that stays \
                         to its rules, or delete it",
                        change.name(),
                        Vec::from_iter(named).join(" and "),
                    );
                    let name = format!("{}: webhook {}", object.target(), webhook.name);
                    report.add_named(Severity::Failure, cause, name, "");
                }
            }
        }
    }
    Ok(())
}

impl Webhook {
    /// Returns the versions at which the rules for the CRD's group match its resource.
    fn versions_of(&self, change: &CrdChange) -> BTreeSet<&str> {
        let spec = &change.old.spec;
        let is_the_resource = |resource: &String| {
            let plural = resource.split('/').next();
            plural == Some("*") || plural == Some(&spec.names.plural)
        };
        let mut versions = BTreeSet::new();
        for rule in self.rules.iter().flatten() {
            if rule
                .api_groups
                .iter()
                .flatten()
                .any(|group| *group == spec.group)
                && rule.resources.iter().flatten().any(is_the_resource)
            {
                versions.extend(rule.api_versions.iter().flatten().map(String::as_str));
            }
        }
        versions
    }
}

/// Returns `true` if the new manifests replace `configuration`.
///
/// Its name depends on the namespace and the name under which the operator was installed, which the
/// check may not have been told. So it is also recognised by a webhook that the operator declares.
#[cfg(feature = "webhook")]
fn is_replaced(operator: &Operator, configuration: &Snapshot, webhooks: &[Webhook]) -> bool {
    use crate::webhook::Sort;

    let sort = if *configuration.target().kind() == Kind::of::<MutatingWebhookConfiguration>() {
        Sort::Mutator
    } else {
        Sort::Validator
    };
    let service = operator.webhook_service(&operator.settings, operator.client.default_namespace());
    let has_our_name =
        service.is_ok_and(|service| service.configuration_name() == configuration.key().name());
    operator.webhooks.of_sort(sort).any(|ours| {
        let name = ours.qualified_name();
        has_our_name || webhooks.iter().any(|webhook| webhook.name == name)
    })
}

#[cfg(not(feature = "webhook"))]
fn is_replaced(_: &Operator, _: &Snapshot, _: &[Webhook]) -> bool {
    false
}
