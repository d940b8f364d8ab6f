//! The reference for the time of a fan-out: a Widget operator on plain kube.
//!
//! It does the least that the job needs. It reads Secrets from memory, and sends one apply for each
//! Widget. Like lapstrake, it runs 16 reconciles at once, and has the API server send it the events
//! of its ConfigMaps. It ignores those events, because they are all echoes.

use std::{collections::HashMap, future::ready, sync::Arc, time::Duration};

use futures::StreamExt;
use k8s_openapi::api::core::v1::{ConfigMap, Secret};
use kube::{
    Api, Client, Resource, ResourceExt,
    api::{Patch, PatchParams},
    runtime::{Config, Controller, controller::Action, reflector::ObjectRef},
};
use parking_lot::Mutex;

use crate::widget::{MANAGER, Widget};

struct Context {
    config_maps: Api<ConfigMap>,
    secrets: Mutex<HashMap<String, Secret>>,
}

async fn reconcile(widget: Arc<Widget>, cx: Arc<Context>) -> kube::Result<Action> {
    let name = widget.spec.secret.as_deref();
    let secret = name.and_then(|name| cx.secrets.lock().get(name).cloned());
    let mut child = widget.config_map(secret.as_ref());
    child.metadata.owner_references = widget.controller_owner_ref(&()).map(|owner| vec![owner]);
    let params = PatchParams::apply(MANAGER).force();
    cx.config_maps
        .patch(&widget.name_any(), &params, &Patch::Apply(child))
        .await?;
    Ok(Action::await_change())
}

/// Reconciles the Widgets in the client's namespace until the process is ended.
pub(crate) async fn run() -> lapstrake::Result<()> {
    let client = Client::try_default().await?;
    let context = Arc::new(Context {
        config_maps: Api::default_namespaced(client.clone()),
        secrets: Mutex::default(),
    });
    let secrets = Api::<Secret>::default_namespaced(client.clone());
    let config_maps = context.config_maps.clone();
    let controller = Controller::<Widget>::new(Api::default_namespaced(client), Default::default());

    let widgets = controller.store();
    let cx = context.clone();
    let store_and_find_referrers = move |secret: Secret| {
        let mut referrers = widgets.state();
        referrers.retain(|widget| widget.spec.secret == secret.metadata.name);
        cx.secrets.lock().insert(secret.name_any(), secret);
        referrers
            .into_iter()
            .map(|widget| ObjectRef::from_obj(&*widget))
    };
    let retry = |_, _: &_, _| Action::requeue(Duration::from_secs(5));
    controller
        .watches(secrets, Default::default(), store_and_find_referrers)
        .watches(config_maps, Default::default(), |_| None)
        .with_config(Config::default().concurrency(16))
        .run(reconcile, retry, context)
        .for_each(|_| ready(()))
        .await;
    Ok(())
}
