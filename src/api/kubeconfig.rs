//! Loads a client's configuration, with errors that never quote credentials.

use std::{
    error::Error as _,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    path::{self, Path, PathBuf},
};

use kube::{
    Config,
    config::{KubeConfigOptions, Kubeconfig, KubeconfigError},
};

use crate::error::{Error, ErrorKind, error_chain};

/// The key in `Config::auth_info.other` under which [`note_ca_file`] keeps its note.
const CA_FILE_NOTE: &str = "lapstrake-certificate-authority";

/// Loads the configuration from `KUBECONFIG`, `~/.kube/config` or the pod's service account. Fails
/// with [`ErrorKind::Config`] if none of them is usable.
pub(crate) async fn infer_config() -> Result<Config, Error> {
    let mut config = Config::infer().await.map_err(|error| {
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
    })?;
    // A pod's configuration already names its CA file.
    if config.root_cert_file.is_none()
        && let Ok(kubeconfig) = Kubeconfig::read()
    {
        note_ca_file(&mut config, &kubeconfig);
    }
    Ok(config)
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
    let options = KubeConfigOptions::default();
    let mut config = Config::from_custom_kubeconfig(kubeconfig.clone(), &options).await?;
    note_ca_file(&mut config, &kubeconfig);
    Ok(config)
}

/// Notes in `config` which file its CA certificates came from, because kube keeps only their bytes.
///
/// Setting `Config::root_cert_file` instead would override the certificates of a program that
/// replaces `Config::root_cert` afterwards. The note has a hash, by which that is noticed.
fn note_ca_file(config: &mut Config, kubeconfig: &Kubeconfig) {
    if let Some(file) = current_ca_file(kubeconfig) {
        let note = serde_json::json!([file.to_string_lossy(), hash_of_roots(config)]);
        config.auth_info.other.insert(CA_FILE_NOTE.into(), note);
    }
}

/// Returns the file that the CA certificates in `config` were read from, if that is known.
pub(super) fn noted_ca_file(config: &Config) -> Option<PathBuf> {
    let note = config.auth_info.other.get(CA_FILE_NOTE)?;
    let (file, hash): (PathBuf, u64) = serde_json::from_value(note.clone()).ok()?;
    (hash == hash_of_roots(config)).then_some(file)
}

fn hash_of_roots(config: &Config) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(&config.root_cert)
}

/// Returns the CA file of the current context's cluster, unless inline certificates override it.
fn current_ca_file(kubeconfig: &Kubeconfig) -> Option<PathBuf> {
    let name = kubeconfig.current_context.as_ref()?;
    let context = kubeconfig.contexts.iter().find(|it| it.name == *name)?;
    let name = &context.context.as_ref()?.cluster;
    let cluster = kubeconfig.clusters.iter().find(|it| it.name == *name)?;
    let cluster = cluster.cluster.as_ref()?;
    if cluster.certificate_authority_data.is_some() {
        return None;
    }
    path::absolute(cluster.certificate_authority.as_ref()?).ok()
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
