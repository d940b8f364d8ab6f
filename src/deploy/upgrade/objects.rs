//! Lists the live objects, and tries each against everything that the new release would do with it.

use std::collections::BTreeSet;

#[cfg(feature = "webhook")]
use super::admission::{self, Chain};
use super::{
    CrdChange, Severity, UpgradeCheck,
    listing::{Pages, namespaces_with},
    versions::Versions,
};
use crate::{
    controller::Pipeline,
    error::{Error, ErrorKind},
    object::{Cluster, Kind, Snapshot},
    operator::Operator,
    source::NamespaceChoice,
};

pub(super) async fn try_all(
    operator: &Operator,
    cluster: &Cluster,
    changes: &[CrdChange],
    report: &mut UpgradeCheck,
) {
    let mut lists = Vec::new();
    for change in changes {
        lists.extend(Versions::of(operator, change, report));
    }
    for kind in foreign_kinds(operator) {
        if !lists.iter().any(|versions| versions.covers(kind)) {
            lists.push(Versions::unchanged(kind.clone()));
        }
    }
    let named = operator.settings.namespace_names();
    if !named.is_empty() && lists.iter().any(|versions| versions.source.is_namespaced()) {
        let cause = format!("only the objects in {} were tried", named.join(", "));
        report.add(Severity::Note, cause);
    }

    #[cfg(feature = "webhook")]
    let _caches = super::caches::fill(operator, cluster, report).await;
    for versions in &lists {
        match try_kind(operator, cluster, versions, report).await {
            Ok(()) => {}
            // A kind that is not installed has no objects.
            Err(error)
                if error.kind() == ErrorKind::UnknownKind
                    && operator.crds_of(&versions.source).next().is_none() => {}
            Err(error) => report.could_not(format!("try each {:?}", versions.source), &error),
        }
    }
}

/// Returns the kinds that the operator reconciles or validates, and whose CRD it does not ship.
/// A built-in kind is not listed only to be decoded, since Kubernetes keeps those compatible.
fn foreign_kinds(operator: &Operator) -> Vec<&Kind> {
    let primaries = operator.controllers().iter().map(Pipeline::kind);
    let kinds = primaries.filter(|kind| !kind.is_built_in() && kind.cluster().is_none());
    #[cfg(feature = "webhook")]
    let kinds = kinds.chain(admission::validated_kinds(operator));
    kinds
        .filter(|kind| operator.crds_of(kind).next().is_none())
        .collect()
}

async fn try_kind(
    operator: &Operator,
    cluster: &Cluster,
    versions: &Versions<'_>,
    report: &mut UpgradeCheck,
) -> Result<(), Error> {
    let mut controllers = Vec::new();
    for pipeline in operator.controllers() {
        if versions.covers(pipeline.kind()) {
            controllers.push(Reconciler::new(operator, cluster, pipeline).await?);
        }
    }
    #[cfg(feature = "webhook")]
    let mut chain = Chain::new(operator, cluster, versions, report).await?;

    let named = operator.settings.namespace_names();
    let namespaces: BTreeSet<Option<&str>> = if named.is_empty() || !versions.source.is_namespaced()
    {
        [None].into()
    } else {
        named.into_iter().map(Some).collect()
    };
    for namespace in namespaces {
        let mut pages = Pages::new(&versions.source, namespace);
        while let Some(page) = pages.next(cluster).await? {
            for object in page {
                report.tried += 1;
                let views = versions.try_object(cluster, &object, report).await;
                for controller in &controllers {
                    controller.try_views(operator, &views, report);
                }
                #[cfg(feature = "webhook")]
                chain.try_views(&views, report).await;
                tokio::task::coop::consume_budget().await;
            }
        }
    }
    Ok(())
}

/// A controller, with the namespaces whose primaries it would reconcile.
struct Reconciler<'a> {
    pipeline: &'a Pipeline,
    /// `None` stands for every namespace that is listed.
    namespaces: Option<BTreeSet<String>>,
}

impl<'a> Reconciler<'a> {
    async fn new(
        operator: &Operator,
        cluster: &Cluster,
        pipeline: &'a Pipeline,
    ) -> Result<Self, Error> {
        let namespaces = match pipeline.namespaces().choice() {
            _ if operator.settings.named_namespaces().is_some() => None,
            NamespaceChoice::All => None,
            // The program fills an empty set at run time, and may put any namespace in it.
            NamespaceChoice::Only(names) => Some(names).filter(|names| !names.is_empty()),
            NamespaceChoice::Labelled(labels) => Some(namespaces_with(cluster, labels).await?),
        };
        Ok(Self {
            pipeline,
            namespaces,
        })
    }

    /// Decodes the one of an object's `views` that has the controller's version.
    fn try_views(&self, operator: &Operator, views: &[Snapshot], report: &mut UpgradeCheck) {
        let kind = self.pipeline.kind();
        let has_version =
            |view: &&Snapshot| view.target().kind().api_version() == kind.api_version();
        let Some(object) = views.iter().find(has_version) else {
            return;
        };
        let place = self.namespaces.as_ref().zip(object.key().namespace());
        let selector = operator.settings.selector.as_ref();
        if place.is_some_and(|(watched, namespace)| !watched.contains(namespace))
            || selector.is_some_and(|selector| !selector.matches(object))
        {
            return;
        }
        if let Err(error) = self.pipeline.try_decode(object) {
            let name = self.pipeline.name();
            let cause = format!("controller {name} could not reconcile some objects of {kind:?}");
            let message = error.to_string();
            let repeated = format!("cannot decode {}: ", object.target());
            let detail = message.strip_prefix(&repeated).unwrap_or(&message);
            report.add_object(Severity::Failure, cause, object.target(), detail);
        }
    }
}
