//! Checks a bundle's objects against the cluster, and sorts them into batches, before any write.

use std::collections::BTreeMap;

use lapstrake::{Error, Key, Kind, Object};

use super::{
    super::{group_kind::GroupKind, spec::Namespaces, work::Job},
    manifest::{Manifest, Member, check_unique},
    refusal,
    stage::Step,
    views::{Catalog, Finder, View},
};

/// The objects of one step that have the same kind, and that are all retained or all not.
pub(super) struct Batch<'a, K> {
    pub(super) step: Step,
    pub(super) stated_kind: &'a Kind,
    pub(super) served: Served<K>,
    /// Each object, with the name and the namespace that it is written under.
    pub(super) members: Vec<(&'a Member, Key)>,
}

/// Whether the API server serves the kind of a batch.
pub(super) enum Served<K> {
    /// It does, and the kind is being watched.
    Yes(Box<View<K>>),
    /// It will, once one of the bundle's CRDs has taken effect.
    Soon,
    No,
}

/// Returns the batches in the order in which they are written, and reserves their objects so that no
/// node deletes them in this run.
pub(super) async fn plan<'a, K: Object>(
    job: Job<'_, K>,
    catalog: &Catalog,
    manifest: &'a Manifest,
) -> Result<Vec<Batch<'a, K>>, Error> {
    let mut groups = BTreeMap::<_, Vec<&Member>>::new();
    for member in &manifest.members {
        let kind = &member.stated_kind;
        let group = (
            member.step,
            kind.name(),
            kind.api_version(),
            member.is_retained,
        );
        groups.entry(group).or_default().push(member);
    }
    let mut finder = Finder::new(job, catalog);
    let mut batches = Vec::new();
    for members in groups.values() {
        if let Some(first) = members.first() {
            batches.push(plan_batch(job, &mut finder, manifest, first, members).await?);
        }
    }
    // Two objects can turn out to be the same once the default namespace has been filled in.
    let members = batches.iter().flat_map(|batch| &batch.members);
    check_unique(members.map(|(member, key)| (*member, key))).map_err(refusal)?;
    Ok(batches)
}

async fn plan_batch<'a, K: Object>(
    job: Job<'_, K>,
    finder: &mut Finder<'_, K>,
    manifest: &Manifest,
    first: &'a Member,
    members: &[&'a Member],
) -> Result<Batch<'a, K>, Error> {
    let stated_kind = &first.stated_kind;
    let wanted = GroupKind::of(stated_kind);
    let api_version = stated_kind.api_version();
    let view = finder
        .watch(&wanted, Some(api_version), first.is_retained)
        .await?;

    let mut keys: Vec<Key> = members.iter().map(|it| it.stated_key.clone()).collect();
    let served = if let Some(view) = view {
        keys = reserve(view.job(job), members)?;
        Served::Yes(Box::new(view))
    } else if let Some(kind) = manifest.defined_kind(first) {
        let mut view = View::new(job.node, kind, first.is_retained);
        // Which namespaces a cluster-scoped primary reaches shows only once the kind is watched.
        if view.spec.namespaces == Namespaces::OfPrimary
            && !job.cx().primary().kind().is_namespaced()
        {
            view.spec.namespaces = Namespaces::All;
        }
        keys = reserve(view.job(job), members)?;
        Served::Soon
    } else if let Some(other) = finder.lookalike(&wanted) {
        // The objects may exist as that kind, and must not be taken for unwanted.
        let place = first.place;
        let cause = format!("{place}: the API server has {other:?}, not {stated_kind:?}");
        return Err(refusal(cause));
    } else {
        Served::No
    };
    Ok(Batch {
        step: first.step,
        stated_kind,
        served,
        members: members.iter().copied().zip(keys).collect(),
    })
}

/// Checks that the node may write each of `members`, reserves them, and returns their keys.
fn reserve<K: Object>(job: Job<'_, K>, members: &[&Member]) -> Result<Vec<Key>, Error> {
    let kind = job.kind()?;
    let reserve_one = |member: &Member| {
        let stated = &member.stated_key;
        let key = job.validated_key(kind, stated.namespace(), stated.name())?;
        job.want(kind, &key)?;
        Ok(key)
    };
    let locate = |member: &Member, error: Error| refusal(format!("{}: {error}", member.place));
    members
        .iter()
        .map(|member| reserve_one(member).map_err(|error| locate(member, error)))
        .collect()
}
