//! Three releases of one operator: before, during and after the move from `v1alpha1` to `v1`.

use k8s_openapi::api::core::v1::ConfigMap;
use kube::CustomResourceExt;
use lapstrake::{
    Pipeline,
    prelude::*,
    read::CacheReader,
    webhook::{Conversion, Mutation, Mutator, Review, Validator, Verdict},
};

use super::api::{from_v1, to_v1, v1, v1alpha1};

/// The first release knows only `v1alpha1`.
pub(crate) fn first(client: Client) -> Result<Operator> {
    let pipeline = controller(client, |site: &v1alpha1::Site| site.spec.host.clone())?;
    Ok(pipeline.into_operator().crd(v1alpha1::Site::crd()))
}

/// The second release serves both versions, and migrates the stored objects to `v1`.
pub(crate) fn second(client: Client) -> Result<Operator> {
    let operator = third(client)?.crd(v1alpha1::Site::crd());
    Ok(operator.conversion(versions()))
}

pub(crate) fn versions() -> Conversion<v1::Site> {
    Conversion::new().version(to_v1, from_v1)
}

/// The third release has dropped `v1alpha1`.
pub(crate) fn third(client: Client) -> Result<Operator> {
    let pipeline = controller(client, |site: &v1::Site| site.spec.hostname.clone())?;
    let sites = pipeline.reader();
    let unique = Validator::new("unique", move |review| check_unique(review, sites.clone()));
    Ok(pipeline
        .into_operator()
        .crd(v1::Site::crd())
        .mutator(Mutator::new("contact", fill_in_contact))
        .validator(unique))
}

/// Builds the controller, which keeps a ConfigMap with each site's name for a web server to read.
fn controller<K: Object>(client: Client, hostname: fn(&K) -> Option<String>) -> Result<Pipeline> {
    let reconcile = move |site: Arc<K>, cx: Context| async move {
        let data = hostname(&site).map(|name| [("server_name".into(), name)].into());
        let settings = ConfigMap {
            data,
            ..ConfigMap::default()
        };
        cx.apply_owned(settings).await?;
        Result::<_>::Ok(Action::Done)
    };
    let stack = ServiceBuilder::new()
        .layer(ReadAfterWriteLayer::new())
        .layer(OwnEventsLayer::new())
        .layer(RetryLayer::new());
    let controller = Controller::<K>::new("sites", client).strict();
    Ok(controller.owns::<ConfigMap>().build(stack, reconcile)?)
}

/// A schema cannot give this default, because it depends on the user.
async fn fill_in_contact(review: Review<v1::Site>) -> Result<Mutation<v1::Site>> {
    let mut site = review.object().clone();
    // A migration or a controller that updates an old site does not become its contact.
    let earlier = review.old().map(|old| old.spec.contact.clone());
    let default = earlier.unwrap_or_else(|| review.user().username.clone());
    site.spec.contact = site.spec.contact.or(default);
    Ok(Mutation::to(site))
}

/// A CEL rule cannot check this, because it sees only one object. Two writes at the same moment can
/// still both pass, so this catches mistakes and is no guarantee.
async fn check_unique(review: Review<v1::Site>, sites: CacheReader) -> Result<Verdict> {
    let site = review.object();
    let is_unchanged = review
        .old()
        .is_some_and(|old| old.spec.hostname == site.spec.hostname);
    if site.spec.hostname.is_none() || is_unchanged {
        return Ok(Verdict::allow());
    }
    for other in sites.list::<v1::Site>().await? {
        if other.spec.hostname == site.spec.hostname && other.uid() != site.uid() {
            let message = format!("is taken by site {}", other.name_any());
            return Ok(Verdict::allow().deny("spec.hostname", message));
        }
    }
    Ok(Verdict::allow())
}
