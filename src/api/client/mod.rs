//! Builds a kube `Client` that outlasts dead connections, sick servers and rotated credentials.
//!
//! | Module | Its job |
//! |---|---|
//! | `purpose` | Tells watches, lists and writes apart |
//! | `user_agent`, `gzip` | Add headers to a request, and decompress its response |
//! | `credentials`, `certificate` | Authorize a request, and read the credentials again |
//! | `pool` | Picks a connection, and resends what the server has not processed |
//! | `connector`, `link`, `http2`, `pace` | Open one connection, and send requests on it |
//! | `monitor` | Checks that a connection's server can still reach etcd |
//! | `body`, `timeouts` | End a response that is late, or whose connection is given up |

mod body;
pub(super) mod certificate;
mod connector;
mod credentials;
mod gzip;
mod http2;
mod link;
mod monitor;
mod pace;
mod pool;
mod purpose;
mod timeouts;
mod user_agent;

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use kube::{Client, Config, client::Body};
use tower::BoxError;

use self::{pool::Pool, purpose::Purpose, user_agent::UserAgent};
use super::infer_config;
use crate::{
    error::{Error, ErrorKind, Result, error_chain},
    util::install_crypto_provider,
};

/// A request with its whole body, which can therefore be sent again.
type Request = http::Request<Bytes>;
type Response = http::Response<UnsyncBoxBody<Bytes, BoxError>>;

/// A request extension that asks the client for its configuration, from which a second client can
/// be built. Only a client from [`client_for`] answers.
#[derive(Clone, Default)]
pub(crate) struct ConfigRequest(pub(crate) Arc<OnceLock<Arc<Config>>>);

/// Creates a client for the cluster that `KUBECONFIG`, `~/.kube/config` or the pod's service
/// account points to.
///
/// The client differs from kube's default client in these ways, also through a proxy:
///
/// - It detects a dead connection. It uses HTTP/2, sends a ping every 15 s and waits 10 s for the
///   reply. It also stops waiting for a response once the API server would have timed out.
/// - It leaves an API server that has lost etcd. It asks for `/readyz` on each connection that has
///   open requests and has had no successful write for 15 s.
/// - It resends only a request that the server has certainly not processed. Each write therefore
///   takes effect at most once, and your layers decide whether to retry.
/// - It reads its token, client certificate and CA file again, or runs its credential plugin again,
///   after a 401 Unauthorized response or a failed TLS handshake, and before its certificate
///   expires.
/// - It asks for compressed lists, unless the server is on loopback or the kubeconfig has
///   `disable-compression`. Setting `LAPSTRAKE_COMPRESSION` to `true` or `false` overrides both.
/// - It sends the program's name and lapstrake's version as its `User-Agent`.
///
/// TLS uses the rustls provider that the program has installed, or ring if there is none.
///
/// # Errors
///
/// Returns [`ErrorKind::Config`] if there is neither a valid kubeconfig nor a service account, if
/// the certificates, credentials or proxy in the configuration are unusable, or if
/// `LAPSTRAKE_COMPRESSION` is invalid. This function does not contact the cluster.
pub async fn client() -> Result<Client, Error> {
    client_for(infer_config().await?)
}

/// Creates a client for `config`, with the behaviour that [`client`] describes. Call this function
/// inside a tokio runtime.
///
/// The connect, read and write timeouts of `config` apply if they differ from kube's defaults. A
/// watch may be silent for longer than the read timeout. To compress lists on loopback too, put
/// `Accept-Encoding: gzip` in `config.headers`.
///
/// # Errors
///
/// Returns [`ErrorKind::Config`] if the certificates, credentials or proxy in `config` are
/// unusable, or if `LAPSTRAKE_COMPRESSION` is invalid. This function does not contact the cluster.
pub fn client_for(config: Config) -> Result<Client, Error> {
    install_crypto_provider();
    let compresses_lists = gzip::is_wanted(&config)?;
    let pool = Pool::new(&config).map_err(|error| {
        Error::cannot(
            ErrorKind::Config,
            "make a client for",
            &config.cluster_url,
            error_chain(&*error),
        )
        .remedy("check the certificates, credentials and proxy in the kubeconfig")
    })?;
    let pool = Arc::new(pool);
    let user_agent = UserAgent::new(&config);
    let namespace = config.default_namespace.clone();
    let config = Arc::new(config);

    let service = tower::service_fn(move |mut request: http::Request<Body>| {
        if let Some(ConfigRequest(answer)) = request.extensions().get() {
            _ = answer.set(config.clone());
        }
        let purpose = Purpose::of(&request);
        user_agent.add_to(&mut request);
        let decompresses = compresses_lists && purpose == Purpose::List && gzip::ask(&mut request);
        let pool = pool.clone();
        async move {
            let mut response = pool.send(request, purpose).await?;
            if decompresses {
                response = gzip::decompress(response);
            }
            Ok::<_, BoxError>(response)
        }
    });
    Ok(Client::new(service, namespace))
}
