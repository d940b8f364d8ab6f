//! Loads a client's configuration, with errors that never quote credentials.

use std::{error::Error as _, path::Path};

use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

use crate::error::{Error, ErrorKind, error_chain};

/// Loads the configuration from `KUBECONFIG`, `~/.kube/config` or the pod's service account. Fails
/// with [`ErrorKind::Config`] if none of them is usable.
pub(crate) async fn infer_config() -> Result<Config, Error> {
    Config::infer().await.map_err(|error| {
        let cause = match error.source().and_then(|source| source.downcast_ref()) {
            Some(kubeconfig_error) => describe(kubeconfig_error),
            None => error_chain(&error),
        };
        Error::cannot(
            ErrorKind::Config,
            "find",
            "a cluster",
            format!("this is not a pod with a service account, and {cause}"),
        )
        .remedy("point KUBECONFIG at a valid kubeconfig")
    })
}

/// Reads the configuration of the current context in a kubeconfig file. Pass the result to
/// [`client_for`](crate::client_for) to get a client.
///
/// # Errors
///
/// Returns [`ErrorKind::Config`] if the file is unreadable, malformed or incomplete.
pub async fn read_kubeconfig(path: impl AsRef<Path>) -> Result<Config, Error> {
    let path = path.as_ref();
    read_current_context(path).await.map_err(|error| {
        Error::cannot(ErrorKind::Config, "use", path.display(), describe(&error))
            .remedy("give the path of a valid kubeconfig")
    })
}

async fn read_current_context(path: &Path) -> Result<Config, KubeconfigError> {
    let kubeconfig = Kubeconfig::read_from(path)?;
    Config::from_custom_kubeconfig(kubeconfig, &KubeConfigOptions::default()).await
}

/// Returns `config` changed to impersonate the service account `account` in `namespace`, which also
/// becomes the default namespace.
pub(crate) fn impersonating(mut config: Config, namespace: &str, account: &str) -> Config {
    config.default_namespace = namespace.into();
    config.auth_info.impersonate = Some(format!("system:serviceaccount:{namespace}:{account}"));
    config.auth_info.impersonate_groups = None;
    config
}

/// Says what is wrong with a kubeconfig, without quoting the lines of the file.
fn describe(error: &KubeconfigError) -> String {
    match error {
        // The parser's own message quotes the lines around the mistake, which may contain a token.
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
