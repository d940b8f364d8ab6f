//! The client that notices a dead connection, and its credentials.

mod connections;
mod http2;
mod pace;

use std::{error::Error as _, path::Path, sync::Arc, time::Duration};

use connections::{Connections, READ_LIMIT, Response};
use kube::{
    Client, Config,
    client::{Body, ClientBuilder, ConfigExt},
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};
use parking_lot::Mutex;
use tokio::time::Instant;
use tower::{BoxError, ServiceBuilder, ServiceExt, timeout::TimeoutLayer, util::BoxCloneService};

use crate::{
    error::{Error, ErrorKind, Result, error_chain},
    util::choose_cryptography,
};

const RENEWAL_PAUSE: Duration = Duration::from_secs(2);

/// A client for the cluster that `KUBECONFIG`, `~/.kube/config` or the pod's service account points to.
///
/// Unlike kube's default client it notices a dead connection: it speaks HTTP/2, pings every 15 s and waits 10 s
/// for the reply, and gives up on an answer when the server would have. It resends nothing by itself, so that a write
/// is sent once and retries are the stack's to decide.
///
/// After a 401 it reads its token file and certificate, or runs its plugin, again.
///
/// TLS uses the rustls provider that the program has installed, or else ring.
///
/// Through a proxy it speaks HTTP/1.1, and so has the time limit but no pings. Calls that upgrade the connection
/// (`exec`, `attach`, `portforward`) need a client of kube's own.
pub async fn client() -> Result<Client, Error> {
    client_for(infer_config().await?)
}

pub(crate) async fn infer_config() -> Result<Config, Error> {
    Config::infer().await.map_err(|error| {
        let cause = error
            .source()
            .and_then(|source| source.downcast_ref())
            .map_or_else(|| error_chain(&error), describe);
        Error::cannot(
            ErrorKind::Config,
            "find",
            "a cluster",
            format!("this is not a pod with a service account, and {cause}"),
        )
        .remedy("point KUBECONFIG at a valid kubeconfig")
    })
}

/// Reads the current context of a kubeconfig file, for [`client_for`].
pub async fn read_kubeconfig(path: impl AsRef<Path>) -> Result<Config, Error> {
    let path = path.as_ref();
    let read = async {
        Config::from_custom_kubeconfig(Kubeconfig::read_from(path)?, &KubeConfigOptions::default())
            .await
    };
    read.await.map_err(|error| {
        Error::cannot(ErrorKind::Config, "use", path.display(), describe(&error))
            .remedy("give the path of a valid kubeconfig")
    })
}

/// `config` as a service account, in its namespace.
pub(crate) fn impersonating(mut config: Config, namespace: &str, account: &str) -> Config {
    config.default_namespace = namespace.into();
    config.auth_info.impersonate = Some(format!("system:serviceaccount:{namespace}:{account}"));
    config.auth_info.impersonate_groups = None;
    config
}

fn describe(error: &KubeconfigError) -> String {
    match error {
        // The parser's own message quotes the lines around the fault, which may hold a token.
        KubeconfigError::Parse(error) => {
            let place = error
                .location()
                .map(|at| format!(" at line {}, column {}", at.line(), at.column()));
            format!("the kubeconfig is malformed{}", place.unwrap_or_default())
        }
        KubeconfigError::ReadConfig(error, path) => {
            format!("the kubeconfig {} is unreadable: {error}", path.display())
        }
        other => format!("the kubeconfig is incomplete: {}", error_chain(other)),
    }
}

/// The same client as [`client`], for a configuration of your own. Call it inside a tokio runtime.
pub fn client_for(config: Config) -> Result<Client, Error> {
    choose_cryptography();
    let url = config.cluster_url.clone();
    let client = if config.proxy_url.is_some() {
        through_proxy(config)
    } else {
        renewing(config)
    };
    client.map_err(|error| {
        Error::cannot(
            ErrorKind::Config,
            "make a client for",
            url,
            error_chain(&*error),
        )
        .remedy("check the certificates, credentials and proxy in the kubeconfig")
    })
}

fn through_proxy(mut config: Config) -> Result<Client> {
    config.default_retry = false;
    Ok(ClientBuilder::try_from(config)?
        .with_layer(&TimeoutLayer::new(READ_LIMIT))
        .build())
}

/// kube reads a token file once a minute, and a certificate never again.
fn renewing(config: Config) -> Result<Client> {
    let current = Arc::new(Mutex::new((direct(&config)?, None::<Instant>)));
    let (namespace, config) = (config.default_namespace.clone(), Arc::new(config));
    let service = tower::service_fn(move |request| {
        let (current, config) = (current.clone(), config.clone());
        let answer = current.lock().0.clone().oneshot(request);
        async move {
            let response = answer.await?;
            let is_due = || {
                let renewed = &mut current.lock().1;
                renewed
                    .is_none_or(|at| at.elapsed() >= RENEWAL_PAUSE)
                    .then(|| *renewed = Some(Instant::now()))
                    .is_some()
            };
            if response.status() == http::StatusCode::UNAUTHORIZED && is_due() {
                match tokio::task::spawn_blocking(move || direct(&config)).await? {
                    Ok(renewed) => current.lock().0 = renewed,
                    Err(error) => tracing::warn!(
                        error = error_chain(&*error),
                        "cannot read the credentials again"
                    ),
                }
            }
            Ok::<_, BoxError>(response)
        }
    });
    Ok(Client::new(service, namespace))
}

fn direct(config: &Config) -> Result<BoxCloneService<http::Request<Body>, Response, BoxError>> {
    let connections = Arc::new(Connections::new(config)?);
    let service = ServiceBuilder::new()
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .service_fn(move |mut request: http::Request<Body>| {
            // For the requests that users make themselves.
            if !request.headers().contains_key("traceparent") {
                crate::telemetry::propagate(request.headers_mut());
            }
            connections.clone().send(request)
        });
    Ok(BoxCloneService::new(service))
}
